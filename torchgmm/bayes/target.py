"""The target density of MAP and VI: the log joint density of the data and the parameters, for a batch of fits.

The likelihood and its gradient both come from one E-step, so autograd never sees the rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchgmm.bayes.density import log_prior
from torchgmm.bayes.parameterisation import Parameterisation, Point, axes_form
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.scale import correlated_shape, covariance_scale, scale_of_means
from torchgmm.bayes.symmetry import log_symmetry
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import variances_along
from torchgmm.core.memory import working_budget
from torchgmm.core.models import ModelSpec
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.e_step import EStepResult, e_step
from torchgmm.families.base import Family
from torchgmm.families.discrete.models import ItemModel
from torchgmm.families.discrete.product import AnyParameters, parts_of, table_family
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.degeneracy import tie_floor
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.floors import working_ridge
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.student.family import StudentT
from torchgmm.mixing.base import Mixing

_BYTES = 512  # that a step holds for each number in a covariance
_E_STEP_ROWS = 256  # an E-step holds at least this many densities per component


@dataclass(frozen=True, eq=False)
class Target:
    """The data and the prior, which all fits of one call have in common. So do their models' suffixes."""

    source: Source
    prior: Prior
    mean_scale: Tensor  # (d,) the variances that scale the prior on means
    scale: Tensor  # (d,) the diagonal of S, which scales the prior on covariances
    correlated: Tensor | None  # (d, d) S with the columns' correlations, for models with triangular axes
    mixing: Mixing
    labels: Tensor | None = None  # (rows,), where the groups are known
    statistics: Statistics | None = None  # or, if no cell is missing, just those groups' sufficient statistics
    reg_covar: float | None = None
    tied: dict[ModelSpec, str] = field(default_factory=dict)  # the fits that need a floor for tied values, and why

    @classmethod
    def of(cls, source: Source, prior: Prior, specs: Sequence[ModelSpec], mixing: Mixing | None = None) -> "Target":
        if not (part := continuous_part(source)).d:
            return cls(source, prior, part.variance, part.variance, None, mixing or Mixing())
        mean_scale, scale = scale_of_means(part), covariance_scale(part)
        triangular = any(axes_form(spec.model) == "triangular" for spec in specs)
        correlated = correlated_shape(part, scale) if triangular else None
        return cls(source, prior, mean_scale, scale, correlated, mixing or Mixing())

    @property
    def equal_weights(self) -> bool:
        return self.mixing.equal

    @property
    def measured(self) -> Source:
        """The continuous columns, of which there may be none."""
        return continuous_part(self.source)

    def family(self, continuous: Gaussian | None = None) -> Family:
        return table_family(continuous or Gaussian(), self.source.transform)

    def log_prior(self, parameterisation: Parameterisation, point: Point) -> Tensor:
        """(F,), with a penalty for variances that are below their floor."""
        density = log_prior(self.prior, self.scale, self.correlated, parameterisation, point)
        if not (self.reg_covar or self.tied):
            return density
        layout, origin = parameterisation.layout, parameterisation.origin
        if (floor := self.floor(layout, origin.mean, origin.column_variance())) is None:
            return density
        precision = (-point.log_variance).exp()
        if point.axes is not None:
            precision = torch.bmm(point.axes.square(), precision[:, :, None])[:, :, 0]
        if self.reg_covar:  # as if each component's rows had that much more scatter
            penalty = origin.weight * (floor * precision).sum(1)
        else:  # a barrier, steep enough that even a component with all the rows stays above about 1.2 times the floor
            penalty = (2 * floor * precision).clamp_min(1).log().square().sum(1)
        return density - layout.total(penalty) * (self.source.n / 2)

    def floor(self, layout: Layout, mean: Tensor, variance: Tensor) -> Tensor | None:
        """(C, d) the floors of components with these means and variances."""
        if self.reg_covar:
            return working_ridge(self.measured, self.reg_covar).expand_as(mean).clone()
        tied = np.array([spec in self.tied for spec in layout.specs])
        if not tied.any() or (floor := tie_floor(self.measured, mean, variance)) is None:
            return None
        return floor * layout.tensor(tied[layout.owner, None])

    def around(self, layout: Layout, origin: AnyParameters) -> Parameterisation:
        return Parameterisation(layout, origin, self.source.n, self.mean_scale, self.equal_weights)

    def memory_share(self, spec: ModelSpec) -> float:
        """The share of the memory budget that one draw for `spec` takes."""
        d = len(self.scale)
        numbers = d * (4 if spec.model.kind == "diagonal" else d)
        numbers += len(spec.model.table.items.owner) if isinstance(spec.model, ItemModel) else 0
        return spec.k * (numbers + _E_STEP_ROWS) * _BYTES / working_budget(self.source.device)

    def batches(self, specs: Sequence[ModelSpec], copies: int | np.ndarray = 1) -> Iterator[list[int]]:
        """Indices into `specs`, in batches of one `axes_form`, sorted by K, with room for `copies` draws of each."""
        loads = np.array([self.memory_share(spec) for spec in specs]) * copies
        forms = np.array([axes_form(spec.model) for spec in specs])
        by_k = np.argsort([spec.k for spec in specs], kind="stable")
        for form in dict.fromkeys(forms):
            places = by_k[forms[by_k] == form]
            slices = (loads[places].cumsum() - loads[places]).astype(int)
            yield from (part.tolist() for part in np.split(places, np.flatnonzero(np.diff(slices)) + 1))

    def e_step(
        self,
        layout: Layout,
        p: AnyParameters,
        statistics: bool,
        dtype: torch.dtype = torch.float64,
        gradient: bool = False,
    ) -> EStepResult:
        """The fits' log-likelihoods, and if asked their statistics: for a step of EM, or for the `gradient`."""
        if self.statistics is not None:
            return _known_groups_e_step(parts_of(p)[0], self.statistics)
        labels = None if self.labels is None else self.labels.expand(len(layout), -1)
        family = self.family(None if parts_of(p)[0].dof is None else StudentT(gradient=gradient))
        request = EStepInput(layout, p, dtype, statistics, labels=labels, mixing=self.mixing)
        with torch.inference_mode():
            return e_step(self.source, family, [request])[0]

    def terms(
        self, parameterisation: Parameterisation, z: Tensor, integrate: bool, dtype: torch.dtype = torch.float64
    ) -> dict[str, Tensor]:
        """The log density's terms, (F,) each. With `integrate` their sum is a density over z, as an ELBO needs."""
        point = parameterisation(z)
        likelihood = self.log_likelihood(parameterisation.layout, point, dtype)
        terms = {"likelihood": likelihood, "prior": self.log_prior(parameterisation, point)}
        if integrate:
            terms |= {"jacobian": point.log_jacobian, "symmetry": log_symmetry(parameterisation, point)}
        return terms

    def at_origin(self, parameterisation: Parameterisation, integrate: bool) -> Tensor:
        """(F,) the sum of the terms at z = 0."""
        terms = self.terms(parameterisation, torch.zeros_like(parameterisation.unit), integrate)
        return torch.stack(list(terms.values())).sum(0)

    def log_likelihood(self, layout: Layout, point: Point, dtype: torch.dtype = torch.float64) -> Tensor:
        with torch.no_grad():
            p = point.parameters()
        expected = self.e_step(layout, p, point.log_weight.requires_grad, dtype, gradient=True)
        log_noise = None if point.noise_log_odds is None else logsigmoid(point.noise_log_odds)
        return _Fisher.apply(layout, parts_of(p)[0], expected, *point[:4], point.dof, log_noise, point.log_probability)


def _known_groups_e_step(p: Parameters, s: Statistics) -> EStepResult:
    """What an E-step would give for one fit whose groups have the statistics `s`."""
    within = s.scatter if p.axes is None else variances_along(p.axes, s.scatter)
    between = reference.squared_lengths(p, (s.mean - p.mean)[:, None])[0]
    log_likelihood = s.n_k @ (reference.log_normaliser(p) - between / 2) - (within / p.variance).sum() / 2
    return EStepResult(log_likelihood.expand(2, 1), s)


class _Fisher(torch.autograd.Function):
    """By Fisher's identity, the gradient of log L is that of EM's objective, which the statistics give."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, p: Parameters, expected: EStepResult, *inputs: Tensor | None) -> Tensor:
        ctx.saved = layout, p, expected.statistics, expected.unassigned
        return expected.log_likelihood.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        layout, p, s, unassigned = ctx.saved
        scale = layout.spread(upstream)[:, None]
        levels = scale * s.counts if ctx.needs_input_grad[-1] else None
        gaussians = _gaussian_gradients(p, s, scale) if p.mean.shape[1] else (None,) * 4
        noise = None if unassigned is None else upstream * unassigned
        # After the three constant arguments come log weights, those four, the noise's log share and the levels' logs.
        return None, None, None, scale[:, 0] * s.n_k, *gaussians, noise, levels


def _gaussian_gradients(p: Parameters, s: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
    """In the means, the log variances, the axes and ν, times `scale` (C, 1)."""
    gap, precision = s.mean - p.mean, scale / p.variance
    n_k = (s.n_k if p.dof is None else s.weighted_n)[:, None]  # the weight behind the moments
    if p.axes is None:
        mean, along, axes = n_k * gap * precision, (s.scatter + n_k * gap.square()) * precision, None
    else:
        pull = n_k * (gap[:, :, None] * p.axes).sum(1)
        axes = -torch.addcmul(s.scatter @ p.axes, gap[:, :, None], pull[:, None]) * precision[:, None]
        mean, along = (p.axes * (pull * precision)[:, None]).sum(2), -(axes * p.axes).sum(1)
    return mean, (along - scale * s.n_k[:, None]) / 2, axes, None if p.dof is None else scale[:, 0] * s.dof_slope
