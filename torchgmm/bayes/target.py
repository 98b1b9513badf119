"""The log joint density of a batch of fits. Its likelihood, and the likelihood's gradient, come from EM's pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.chart import Chart, Point, family
from torchgmm.bayes.density import log_prior
from torchgmm.bayes.prior import Prior
from torchgmm.bayes.scale import correlated_shape, covariance_scale, mean_spread
from torchgmm.bayes.symmetry import log_symmetry
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import variances_along
from torchgmm.core.memory import working_budget
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import join
from torchgmm.data.source import Source
from torchgmm.em.e_step import EStepResult, e_step
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.degeneracy import tie_floor
from torchgmm.families.gaussian.floors import working_ridge
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes.accumulator import EStepInput

_BYTES = 512  # that a step holds for each number in a covariance
_PASS_ROWS = 256  # the pass holds at least this many densities per component


@dataclass(frozen=True, eq=False)
class Target:
    """What every fit of one job has in common."""

    source: Source
    prior: Prior
    spread: Tensor  # (d,) what scales the prior on means
    scale: Tensor  # (d,) what scales the prior on covariances
    correlated: Tensor | None  # (d, d) a second shape for that prior, which the triangular family needs
    equal_weights: bool
    labels: Tensor | None = None  # (rows,), where the groups are known
    statistics: Statistics | None = None  # or those groups' statistics, which stand for complete rows
    reg_covar: float | None = None
    tied: dict[ModelSpec, str] = field(default_factory=dict)  # the fits that need a floor for tied values, and why

    @classmethod
    def of(cls, source: Source, prior: Prior, fits: Sequence[ModelSpec], equal_weights: bool = False) -> "Target":
        spread = mean_spread(source)
        scale, triangular = covariance_scale(source), any(family(fit.model) == "triangular" for fit in fits)
        return cls(source, prior, spread, scale, correlated_shape(source, scale) if triangular else None, equal_weights)

    def log_prior(self, chart: Chart, point: Point) -> Tensor:
        """(F,), with a penalty for variances that are below their floor."""
        density = log_prior(self.prior, self.scale, self.correlated, chart, point)
        if not (self.reg_covar or self.tied):
            return density
        if (floor := self.floor(chart.layout, chart.anchor.mean, chart.anchor.column_variance())) is None:
            return density
        precision = (-point.log_variance).exp()
        if point.axes is not None:
            precision = torch.bmm(point.axes.square(), precision[:, :, None])[:, :, 0]
        if self.reg_covar:  # as if each component's rows had that much more scatter
            penalty = chart.anchor.weight * (floor * precision).sum(1)
        else:  # a wall, which even a component with all the rows pushes no further than to 1.2 times the floor
            penalty = (2 * floor * precision).clamp_min(1).log().square().sum(1)
        return density - chart.layout.total(penalty) * (self.source.n / 2)

    def floor(self, layout: Layout, mean: Tensor, variance: Tensor) -> Tensor | None:
        """(C, d) the floors of components with these means and variances."""
        if self.reg_covar:
            return working_ridge(self.source, self.reg_covar).expand_as(mean).clone()
        tied = np.array([fit in self.tied for fit in layout.specs])
        if not tied.any() or (floor := tie_floor(self.source, mean, variance)) is None:
            return None
        return floor * layout.tensor(tied[layout.owner, None])

    def chart(self, fits: Sequence[ModelSpec], anchors: Sequence[Parameters]) -> Chart:
        return Chart(Layout(fits, self.source.device), join(anchors), self.source.n, self.spread, self.equal_weights)

    def load(self, fit: ModelSpec) -> float:
        """The share of the memory budget that one draw of `fit` takes."""
        numbers = self.source.d * (4 if fit.model.kind == "diagonal" else self.source.d)
        return fit.k * (numbers + _PASS_ROWS) * _BYTES / working_budget(self.source.device)

    def batches(self, fits: Sequence[ModelSpec], copies: int | np.ndarray = 1) -> Iterator[list[int]]:
        """The places of `fits` in batches of one family, sorted by K, with room for `copies` draws of each."""
        loads = np.array([self.load(fit) for fit in fits]) * copies
        for name in dict.fromkeys(family(fit.model) for fit in fits):
            places = np.array(
                sorted((f for f, fit in enumerate(fits) if family(fit.model) == name), key=lambda f: fits[f].k)
            )
            slices = (loads[places].cumsum() - loads[places]).astype(int)
            yield from (part.tolist() for part in np.split(places, np.flatnonzero(np.diff(slices)) + 1))

    def totals(
        self, layout: Layout, p: Parameters, statistics: bool, dtype: torch.dtype = torch.float64
    ) -> EStepResult:
        if self.statistics is not None:
            return _known_totals(p, self.statistics)
        labels = None if self.labels is None else self.labels.expand(len(layout), -1)
        with torch.inference_mode():
            return e_step(self.source, [EStepInput(layout, p, dtype, statistics, labels=labels)])[0]

    def terms(self, chart: Chart, z: Tensor, integrate: bool, dtype: torch.dtype = torch.float64) -> dict[str, Tensor]:
        """(F,) each, in working coordinates. With `integrate`, their sum is a density over z."""
        point = chart(z)
        terms = {"likelihood": self.log_likelihood(chart.layout, point, dtype), "prior": self.log_prior(chart, point)}
        if integrate:
            terms |= {"jacobian": point.log_jacobian, "symmetry": log_symmetry(chart, point)}
        return terms

    def at_anchor(self, chart: Chart, integrate: bool) -> Tensor:
        """(F,) the sum of the terms at z = 0."""
        return torch.stack(list(self.terms(chart, torch.zeros_like(chart.unit), integrate).values())).sum(0)

    def log_likelihood(self, layout: Layout, point: Point, dtype: torch.dtype = torch.float64) -> Tensor:
        with torch.no_grad():
            p = point.parameters()
        totals = self.totals(layout, p, point.mean.requires_grad, dtype)
        return _Fisher.apply(layout, p, totals, *point[:4])


def _known_totals(p: Parameters, s: Statistics) -> EStepResult:
    """What a pass would give for one fit whose groups have the statistics `s`."""
    within = s.scatter if p.axes is None else variances_along(p.axes, s.scatter)
    between = reference.squared_lengths(p, (s.mean - p.mean)[:, None])[0]
    log_likelihood = s.n_k @ (reference.log_normaliser(p) - between / 2) - (within / p.variance).sum() / 2
    return EStepResult(log_likelihood.expand(2, 1), s, np.zeros(1))


class _Fisher(torch.autograd.Function):
    """By Fisher's identity, the gradient of log L is that of EM's objective, which the statistics give."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, p: Parameters, totals: EStepResult, *inputs: Tensor | None) -> Tensor:
        ctx.found = layout, p, totals.statistics
        return totals.log_likelihood.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        layout, p, s = ctx.found
        scale = layout.spread(upstream)[:, None]
        n_k, gap, precision = s.n_k[:, None], s.mean - p.mean, scale / p.variance
        if p.axes is None:
            mean, along, axes = n_k * gap * precision, (s.scatter + n_k * gap.square()) * precision, None
        else:
            pull = n_k * (gap[:, :, None] * p.axes).sum(1)
            axes = -torch.addcmul(s.scatter @ p.axes, gap[:, :, None], pull[:, None]) * precision[:, None]
            mean, along = (p.axes * (pull * precision)[:, None]).sum(2), -(axes * p.axes).sum(1)
        return None, None, None, (scale * n_k)[:, 0], mean, (along - scale * n_k) / 2, axes
