"""Drawing rows from a mixture, and the mixture as a torch distribution."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, distributions

from torchgmm.data.transform import Transform
from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import units


def _uniform_source(device: torch.device, seed: int | None) -> Callable[..., Tensor]:
    """A function from a shape to float64 draws in [0, 1). On a CPU, NumPy's generators are much the quicker."""
    if device.type == "cpu":
        rng = np.random.Generator(np.random.SFC64(seed))
        return lambda *size: torch.from_numpy(rng.random(size))
    generator = torch.Generator(device)
    generator.seed() if seed is None else generator.manual_seed(seed)
    return lambda *size: torch.rand(size, generator=generator, dtype=torch.float64, device=device)


def draw(p: Parameters, transform: Transform, n: int, seed: int | None) -> tuple[Tensor, Tensor]:
    """n rows over the kept input columns, and the component of each."""
    uniform = _uniform_source(p.mean.device, seed)

    def normal(*size: int) -> Tensor:
        # The inverse CDF is vectorised in float64, and normal_ is not.
        return uniform(*size).mul_(2).sub_(1 - 2**-53).erfinv_().mul_(2**0.5)

    components = torch.searchsorted(p.weight.cumsum(0)[:-1], uniform(n), right=True)
    rows, sd = p.mean.new_empty(n, transform.d), p.variance.sqrt()
    size = max(tile_cells(rows.device) // (4 * transform.d), 256)
    if p.axes is None:
        for tile, own in zip(rows.split(size), components.split(size), strict=True):
            torch.addcmul(p.mean.index_select(0, own), normal(*tile.shape), sd.index_select(0, own), out=tile)
    else:
        counts = components.bincount(minlength=len(p.weight)).tolist()
        for k, members in enumerate(components.int().argsort(stable=True).split(counts)):
            for tile in members.split(4 * size):
                white = normal(len(tile), transform.d)
                offsets = _with_covariance(white, p.axes[k], sd[k], None if p.noise is None else p.noise[k].sqrt())
                rows.index_copy_(0, tile, offsets.add_(p.mean[k]))
    if (axes := transform.projection) is not None:
        if transform.residual_variance is None:
            rows = rows @ axes.T
        else:
            residual = normal(n, len(axes)).mul_(transform.residual_variance**0.5)
            rows = residual.addmm_(rows - residual @ axes, axes.T)
    return rows.mul_(transform.scale).add_(transform.centre), components


def _with_covariance(white: Tensor, axes: Tensor, sd: Tensor, noise_sd: Tensor | None) -> Tensor:
    """Standard normal rows, given one component's covariance."""
    if noise_sd is None:
        return white @ (axes * sd).T
    inside = (white @ axes) * (sd - noise_sd)
    return white.mul_(noise_sd).addmm_(inside, axes.T)


def as_distribution(
    p: Parameters, transform: Transform, cast: Callable[[Tensor], Tensor]
) -> distributions.MixtureSameFamily:
    """`cast` gives a tensor the precision and the device that the distribution is to have."""
    mean, unit = cast(units.means(p, transform)), units.column_units(transform)
    components: distributions.Distribution
    if p.axes is None:
        components = distributions.Independent(distributions.Normal(mean, cast(p.variance.sqrt() * unit)), 1)
    elif p.noise is not None and (p.variance >= p.noise[:, None]).all():
        excess = p.variance - p.noise[:, None]
        sd = excess.where(excess > 0, 1.0).sqrt() * (excess > 0)  # sqrt has no gradient at the padding's zeros
        factor, diagonal = unit[:, None] * p.axes * sd[:, None], p.noise[:, None] * unit.square()
        components = distributions.LowRankMultivariateNormal(mean, cast(factor), cast(diagonal))
    else:
        factor = torch.linalg.cholesky(units.covariances(p, transform))
        components = distributions.MultivariateNormal(mean, scale_tril=cast(factor))
    return distributions.MixtureSameFamily(distributions.Categorical(cast(p.weight)), components)
