"""Drawing rows from a mixture, and the mixture as a torch distribution."""

import torch
from torch import Tensor, distributions

from torchgmm.core.tensors import Parameters
from torchgmm.data.transform import Transform
from torchgmm.nn import units
from torchgmm.passes.tiles import tile_cells


def draw(p: Parameters, transform: Transform, n: int, seed: int | None) -> tuple[Tensor, Tensor]:
    """n rows over the kept input columns, and the component of each."""
    generator = torch.Generator(p.mean.device)
    generator.seed() if seed is None else generator.manual_seed(seed)

    def normal(*size: int) -> Tensor:
        # The inverse CDF is vectorised in float64, and normal_ is not.
        return p.mean.new_empty(size).uniform_(-1 + 2**-53, 1, generator=generator).erfinv_().mul_(2**0.5)

    uniform = p.mean.new_empty(n).uniform_(generator=generator)
    components = torch.searchsorted(p.weight.cumsum(0)[:-1], uniform, right=True)
    rows = p.mean.new_empty(n, transform.d)
    sizes = components.bincount(minlength=len(p.weight)).tolist()
    for k, members in enumerate(components.int().argsort(stable=True).split(sizes)):
        for tile in members.split(max(tile_cells(rows.device) // transform.d, 256)):
            rows.index_copy_(0, tile, _coloured(p, k, normal(len(tile), transform.d)).add_(p.mean[k]))
    if (axes := transform.projection) is not None:
        if transform.residual_variance is None:
            rows = rows @ axes.T
        else:
            residual = normal(n, len(axes)).mul_(transform.residual_variance**0.5)
            rows = residual.addmm_(rows - residual @ axes, axes.T)
    return rows.mul_(transform.scale).add_(transform.centre), components


def _coloured(p: Parameters, k: int, white: Tensor) -> Tensor:
    """Standard normal rows, given the covariance of component k."""
    sd = p.variance[k].sqrt()
    if p.axes is None:
        return white.mul_(sd)
    if p.noise is None:
        return white @ (p.axes[k] * sd).T
    noise_sd = p.noise[k].sqrt()
    inside = (white @ p.axes[k]) * (sd - noise_sd)
    return white.mul_(noise_sd).addmm_(inside, p.axes[k].T)


def as_distribution(p: Parameters, transform: Transform, dtype: torch.dtype) -> distributions.MixtureSameFamily:
    mean, unit = units.means(p, transform).to(dtype), units.column_units(transform)
    components: distributions.Distribution
    if p.axes is None:
        components = distributions.Independent(distributions.Normal(mean, (p.variance.sqrt() * unit).to(dtype)), 1)
    elif p.noise is not None and (p.variance >= p.noise[:, None]).all():
        excess = p.variance - p.noise[:, None]
        sd = excess.where(excess > 0, 1.0).sqrt() * (excess > 0)  # sqrt has no gradient at the padding's zeros
        factor, diagonal = unit[:, None] * p.axes * sd[:, None], p.noise[:, None] * unit.square()
        components = distributions.LowRankMultivariateNormal(mean, factor.to(dtype), diagonal.to(dtype))
    else:
        factor = torch.linalg.cholesky(units.covariances(p, transform))
        components = distributions.MultivariateNormal(mean, scale_tril=factor.to(dtype))
    return distributions.MixtureSameFamily(distributions.Categorical(p.weight.to(dtype)), components)
