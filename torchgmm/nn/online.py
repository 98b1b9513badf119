"""Online EM (Cappé and Moulines, 2009): a running average of the E-step's statistics, and the usual M-step.

The default step is a batch's share of the rows that are remembered. That memory grows while the rows agree with the
mixture, up to where its noise no longer matters, and it shrinks when the means lag behind the rows.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import along_components, each
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.em.reseeding import EMPTY, reseeded
from torchgmm.families.base import Flooring
from torchgmm.families.gaussian import moves, reference
from torchgmm.families.gaussian.floors import Floors
from torchgmm.families.gaussian.given import with_probes
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.families.student.density import LEAST_DOF, MOST_DOF, dof_information
from torchgmm.families.student.family import StudentT
from torchgmm.mixing.base import Mixing
from torchgmm.mixing.noise import WithNoise
from torchgmm.search.variants import family_of

# Averaging over M rows costs p parameters about p / 4M nats a row. The longest memory makes that so much a column.
_NATS = 0.001
_FIRST_MEMORY, _LAG_MEMORY, _LEAST_MEMORY = 1 / 8, 1 / 16, 1 / 32  # as shares of the longest
_GROWTH = 0.25  # rows of memory gained for each row seen; under 1, so that early mistakes are forgotten
_PATIENCE = 64  # rows for each component, before one that has had none of them is starved
_OVERDUE = 20  # and the rows that its weight should have brought it by then
_LEAST_SHARE = 1e-6  # of noise, from which it can still grow back
_ROUNDING = 1e-20  # a column's variance, beside the mean variance, that stands in for 0


class Mixture(NamedTuple):
    parameters: Parameters  # with orthonormal axes
    background: Background | None


class _Averages(NamedTuple):
    """The E-step's sums, divided by the number of rows."""

    moments: Statistics  # under +t, of rows weighted by r·u
    n_k: Tensor  # Σ r, which under +noise leaves the noise's share

    def scaled(self, factor: float) -> "_Averages":
        s = self.moments
        if s.trace is not None:
            s = s._replace(scatter=s.scatter * factor**0.5, trace=s.trace * factor)
        else:
            s = s._replace(scatter=s.scatter * factor)
        return _Averages(s._replace(n_k=s.n_k * factor), self.n_k * factor)


def with_extra_axes(p: Parameters, spec: ModelSpec) -> Parameters:
    """For a subspace model, with the further axes that its M-step searches among."""
    if p.noise is None or p.axes is None:
        return p
    width = subspace_width([spec], p.mean.shape[1])
    return p if p.axes.shape[2] == width else with_probes(p, width)


def _implied(spec: ModelSpec, mixture: Mixture) -> _Averages:
    """The averages whose M-step gives this mixture."""
    p, d = with_extra_axes(mixture.parameters, spec), mixture.parameters.mean.shape[1]
    n_k = p.weight if mixture.background is None else p.weight * (1 - mixture.background.share)
    if p.noise is None or p.axes is None:
        covariance = p.variance if p.axes is None else p.covariance()
        return _Averages(Statistics(n_k, p.mean, covariance * along_components(n_k, covariance)), n_k)
    q = p.variance.shape[1]
    variance = torch.cat([p.variance, p.noise[:, None].expand(-1, p.axes.shape[2] - q)], 1)
    trace = p.variance.sum(1) + (d - q) * p.noise
    return _Averages(Statistics(n_k, p.mean, p.axes * (variance * n_k[:, None]).sqrt()[:, None], trace * n_k), n_k)


def _column_variance(p: Parameters) -> Tensor:
    """(d,) each column's variance under the whole mixture, since a batch may be too small to have one."""
    within = p.column_variance() if p.noise is None else p.noise[:, None]
    variance = p.weight @ (within + (p.mean - p.weight @ p.mean).square())
    return variance.clamp_min(_ROUNDING * variance.mean())


@dataclass(eq=False)
class OnlineEM:
    """What one update hands on to the next. Like an optimiser's state, it is no part of the mixture."""

    spec: ModelSpec
    equal_weights: bool
    longest: float  # the most rows that `memory` may come to
    memory: float  # the number of past rows that the averages stand for
    lag: Tensor  # (K, d) a short average of Σ r (x - mean) for each row
    lag_noise: float  # the variance of that average by chance, over that of one row
    # For each component, since it last had a row's worth of responsibility:
    received: np.ndarray  # responsibility
    waited: np.ndarray  # rows
    due: np.ndarray  # its weight back then
    averages: _Averages | None = None
    floors: Tensor | None = None  # (K, d) the variances that are added for tied values
    axes: Tensor | None = None  # of a subspace model, with the extra ones
    outcome: list[Tensor] = field(default_factory=list)  # the module's parameters, as the last update left them

    @classmethod
    def start(cls, spec: ModelSpec, equal_weights: bool, p: Parameters) -> "OnlineEM":
        k, d = p.mean.shape
        longest = max(spec.n_parameters(d, equal_weights) / d, k) / (4 * _NATS)
        counts = np.zeros(k), np.zeros(k), p.weight.numpy(force=True).copy()
        return cls(spec, equal_weights, longest, _FIRST_MEMORY * longest, torch.zeros_like(p.mean), 0.0, *counts)

    def forget_averages(self, p: Parameters) -> None:
        """The mixture has been changed by other means, so the next step starts from it as it is."""
        self.averages = self.axes = self.floors = None
        self.lag = self.lag.to(p.mean.device)

    def step(self, source: Source, mixture: Mixture, step: float | None) -> Mixture:
        """One E-step on the rows of `source`, which move the averages by `step`, and one M-step."""
        p, layout = mixture.parameters, Layout([self.spec], source.device)
        p = with_extra_axes(p if self.axes is None else p._replace(axes=self.axes), self.spec)
        source = replace(source, variance=_column_variance(p))
        averages = self.averages or _implied(self.spec, Mixture(p, mixture.background))
        background = mixture.background and _widened(mixture.background, source)
        batch, dof_slope = self._e_step(source, layout, Mixture(p, background))

        self._adapt_memory(p, batch, source.n)
        step = source.n / (source.n + self.memory) if step is None else step
        old, new = averages.scaled(1 - step), batch.scaled(step)
        merged = each(Tensor.nan_to_num, moves.merged(old.moments, new.moments))
        rows = source.n / step  # that the averages stand for
        averages = self._revived(source, layout, _Averages(merged, old.n_k + new.n_k), batch.n_k * source.n, rows)

        found = self._m_step(source, layout, averages.scaled(rows), p)
        if p.dof is not None:  # Fisher scoring in 1/ν, as in the trainer
            inverse = 1 / p.dof - step * dof_slope / (p.dof.square() * dof_information(p.dof, source.d))
            found = found._replace(dof=1 / inverse.clamp(1 / MOST_DOF, 1 / LEAST_DOF))
        if background is not None:
            background = background._replace(share=(1 - averages.n_k.sum()).clamp(_LEAST_SHARE, 1 - _LEAST_SHARE))
        self.averages, self.axes = averages, None if found.noise is None else found.axes
        return Mixture(found, background)

    def _e_step(self, source: Source, layout: Layout, mixture: Mixture) -> tuple[_Averages, Tensor | float]:
        """The batch's averages, and the mean derivative of its log-likelihood in ν."""
        (p, noise), mixing = mixture, Mixing()
        if noise is not None:
            p, mixing = p._replace(weight=p.weight * (1 - noise.share)), WithNoise(low=noise.low, high=noise.high)
        family = family_of(self.spec.model) if p.dof is None else StudentT(gradient=True)
        [result] = e_step(source, family, [EStepInput(layout, p, mixing=mixing)])
        sums: Any = each(Tensor.nan_to_num, result.statistics)  # a component with no row has no mean
        if p.dof is None:
            return _Averages(sums, sums.n_k).scaled(1 / source.n), 0.0
        moments = Statistics(sums.weighted_n, sums.mean, sums.scatter)
        return _Averages(moments, sums.n_k).scaled(1 / source.n), sums.dof_slope.sum() / source.n

    def _adapt_memory(self, p: Parameters, batch: _Averages, n: float) -> None:
        """Keep the memory so short that lagging behind the rows costs no more than its noise does."""
        (k, d), share = p.mean.shape, n / (n + _LAG_MEMORY * self.longest)
        self.lag = self.lag.lerp(batch.moments.n_k[:, None] * (batch.moments.mean - p.mean), share)
        self.lag_noise = (1 - share) ** 2 * self.lag_noise + share**2 / n
        squared = float(reference.squared_lengths(p, self.lag[:, None])[0] @ (1 / p.weight.clamp_min(0.1 / k)))
        by_chance = self.lag_noise * (k * d + 4 * (2 * k * d) ** 0.5)  # χ²'s mean and four deviations
        self.memory = min(self.memory + _GROWTH * n, self.longest)
        if (cost := (squared - by_chance) / 2) > 0:
            self.memory = min(self.memory, self.longest * max(_NATS * d / cost, _LEAST_MEMORY))

    def _revived(self, source: Source, layout: Layout, averages: _Averages, n_k: Tensor, rows: float) -> _Averages:
        """Each starved component takes half of the widest one. `n_k` is what the batch gave each."""
        weight = averages.n_k.numpy(force=True)
        self.received += n_k.numpy(force=True)
        self.waited += source.n
        hopeless = (self.waited * self.due > _OVERDUE) | (self.due * self.longest < 1)
        starved = (self.received < 1) & (self.waited >= _PATIENCE * self.spec.k) & hopeless
        starved |= (weight * rows < EMPTY) & (weight < EMPTY / self.longest)  # it has no statistics left to wait with
        if starved.any() and not starved.all():
            moments = reseeded(source, family_of(self.spec.model), layout, averages.moments, starved)
            averages, self.floors = _Averages(moments, moments.n_k * (averages.n_k.sum() / moments.n_k.sum())), None
        fed = starved | (self.received >= 1)
        self.received[fed], self.waited[fed], self.due[fed] = 0, 0, averages.n_k.numpy(force=True)[fed]
        return averages

    def _m_step(self, source: Source, layout: Layout, sums: _Averages, p: Parameters) -> Parameters:
        # The Gaussian M-step serves t components too, given their weighted moments.
        family = family_of(replace(self.spec.model, student=False))
        statistics = sums.moments._replace(n_k=sums.n_k.clamp_min(torch.finfo(torch.float32).tiny))
        fits = FitBatch.start(layout, statistics, p)
        if self.floors is not None:
            fits.floors = Floors.none(statistics)._replace(added=self.floors)
        weight = Mixing(self.equal_weights).m_step(layout, statistics.n_k)
        outcome = family.step(source, fits, statistics, weight, Flooring(np.ones(1, bool)))
        if outcome.degenerate[0]:  # no floor has helped, so the covariances stay until there are more rows
            return p._replace(weight=weight, mean=statistics.mean)
        self.floors = fits.floors and fits.floors.added
        return family.finished(layout, outcome.parameters)


def _widened(background: Background, source: Source) -> Background:
    box = WithNoise.around(source, False)
    return background._replace(low=background.low.minimum(box.low), high=background.high.maximum(box.high))
