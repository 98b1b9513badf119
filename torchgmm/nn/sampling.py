"""Drawing rows from a mixture, and the mixture as a torch distribution."""

from collections.abc import Callable

import torch
from torch import Tensor, distributions

from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.sampling import draw_rows, normal, uniform_source
from torchgmm.nn import units


def draw(p: Parameters, transform: Transform, n: int, seed: int | None) -> tuple[Tensor, Tensor]:
    """n rows over the kept input columns, and the component of each."""
    uniform = uniform_source(p.mean.device, seed)
    components = torch.searchsorted(p.weight.cumsum(0)[:-1], uniform(n), right=True)
    rows = draw_rows(p, components, uniform)
    if (axes := transform.projection) is not None:
        if transform.residual_variance is None:
            rows = rows @ axes.T
        else:
            residual = normal(uniform, n, len(axes)).mul_(transform.residual_variance**0.5)
            rows = residual.addmm_(rows - residual @ axes, axes.T)
    return rows.mul_(transform.scale).add_(transform.centre), components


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
