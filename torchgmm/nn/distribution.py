"""A mixture as a torch distribution."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributions

from torchgmm.core.background import Background
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import sampling, units
from torchgmm.nn.evaluation import with_graph
from torchgmm.nn.measures import Measures

Cast = Callable[[Tensor], Tensor]  # gives a tensor the precision and the device that the distribution is to have


def as_distribution(
    p: Parameters, background: Background | None, transform: Transform, cast: Cast
) -> distributions.Distribution:
    """The axes and variances of `p` need only multiply out to the covariance."""
    if p.dof is not None or background is not None or transform.log_floor is not None:
        return SuffixedMixture(p, background, units.of_reported_rows(transform), cast)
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


class SuffixedMixture(distributions.Distribution):
    """A +t, +log or +noise mixture, for whose components torch has no classes. It has `log_prob` and `sample`."""

    arg_constraints = {}  # noqa: RUF012
    support = distributions.constraints.real_vector

    def __init__(self, p: Parameters, background: Background | None, transform: Transform, cast: Cast) -> None:
        super().__init__(event_shape=torch.Size([transform.d]), validate_args=False)
        self._p, self._background, self._transform, self._cast = p, background, transform, cast

    def log_prob(self, value: Tensor) -> Tensor:
        p, rows = self._p, value.reshape(-1, value.shape[-1])
        p = p if p.axes is None else p._replace(axes=torch.linalg.inv(p.axes).mT)  # which multiply out to the precision
        return with_graph(Measures.log_prob, p, self._background, self._transform, rows).view(value.shape[:-1])

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        seed = int(torch.randint(2**62, (), device="cpu"))  # torch's distributions follow `torch.manual_seed`
        rows, _ = sampling.draw(self._p, self._background, self._transform, torch.Size(sample_shape).numel(), seed)
        return self._cast(rows).view(*sample_shape, self._transform.d)
