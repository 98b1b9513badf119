"""The parametric bootstrap test of K components against K - 1. The replicates are one batch of data sets."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchgmm import request
from torchgmm.assess.trainable import as_trainable, family_for, joint_parameters, transform_of
from torchgmm.core.counts import whole_number
from torchgmm.core.criteria import OVERWHELMING
from torchgmm.core.layout import Layout
from torchgmm.core.memory import working_budget
from torchgmm.core.models import FAMILIES, WIDE
from torchgmm.core.tensors import take
from torchgmm.data.prepare import source_for
from torchgmm.data.source import Source
from torchgmm.data.typed import TypedTransform
from torchgmm.em.batch import FitBatch
from torchgmm.em.softmax import first_largest
from torchgmm.families.base import Family, OwnModel
from torchgmm.families.discrete.models import TRAIT, plain_model
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.many import partitions
from torchgmm.many.cells import Cells, SetStandings
from torchgmm.many.data_sets import DataSets, feature_count
from torchgmm.mixing.base import Mixing
from torchgmm.result import Result
from torchgmm.search.config import STEADY, ShortRun
from torchgmm.search.options import Options
from torchgmm.selection import fit_select

if TYPE_CHECKING:
    import pandas as pd

_TOLERANCE = 0.01  # nats
_RACE = ShortRun(tolerance=0.1, gap_share=0.1)
_SPLITS = 6  # about so many starts cut one of the K - 1 clusters, across its longest axes
_COPIES = 24  # of a batch's features that are alive at once
_NOT_TAKEN = {"method", "criterion", "init", "labels", "covariates", "reg_covar", "tol", "max_iter", "process_group"}


class _Sides(SetStandings):
    """All that matters of a replicate is on which side of the data's its statistic falls, so a far one stays rough."""

    observed: float | None = None

    def statistics(self) -> np.ndarray:
        """(B,). A model with K components holds the one with K - 1, so none is below 0."""
        with np.errstate(invalid="ignore"):
            return np.fmax(2 * np.diff(self.best.reshape(self.shape))[:, 0], 0.0)

    def behind(self, best: np.ndarray) -> np.ndarray:
        if self.observed is None:
            return np.zeros(self.shape)
        distance = abs(np.diff(best.reshape(self.shape)) - self.observed / 2)
        return np.nan_to_num(distance - OVERWHELMING / 2, posinf=0.0).clip(0).repeat(2, 1)


class _Null:
    """A fitted mixture with K - 1 components, and the rows that it was fitted to, in its working coordinates."""

    def __init__(self, result: Result, x: Any, name: str, k: int, sample_weight: Any, seed: int) -> None:
        gmm, cell = result[name, k], next(c for c in result.cells if (c.spec.model.name, c.spec.k) == (name, k))
        self.spec, self.box = cell.spec, cell.background
        self.p: Any = cell.parameters
        if isinstance(model := cell.spec.model, OwnModel):
            self.family, inner, transform = model.family, model.family, result.transform
        else:
            if gmm.covariates or gmm.classes is not None:
                raise ValueError("The likelihood-ratio test is for clusters alone. Fit without covariates= or labels=.")
            mixture = as_trainable(gmm)
            self.family, inner, transform = family_for(mixture, None), Gaussian(), transform_of(mixture)
            self.p = joint_parameters(mixture)
        self.options = Options(inner, mixing=Mixing(result.equal_weights), seed=seed)
        self.source = source_for(x, transform, sample_weight, transform.centre.device, result.weight_type)
        if not np.isclose(self.source.n, result.n):
            raise ValueError(
                f"The result was fitted to n = {result.n:,.10g}, and x has n = {self.source.n:,.10g}. The test needs "
                "the rows that were fitted, with their sample_weight."
            )
        self.items = transform.items if isinstance(transform, TypedTransform) else None
        self.rows = _counted_rows(self.source)

    def replicates(self, count: int, rng: np.random.Generator) -> Tensor:
        """(count, n, D), with the cells missing that the data lack."""
        weight, shape, gaps = self.p.weight, (count, *self.rows.shape), self.rows.isnan()
        chosen = torch.searchsorted(weight.cumsum(0), weight.new_tensor(rng.random(count * len(self.rows))))
        rows = self.family.sample(self.p, chosen.clamp(max=len(weight) - 1), int(rng.integers(2**31))).double()
        if self.box is not None:  # the weights leave out its share
            noise = self.box.low.lerp(self.box.high, weight.new_tensor(rng.random(rows.shape)))
            rows = torch.where(chosen[:, None] == len(weight), noise, rows)
        transform = self.source.transform
        columns, listed = transform.columns.tolist(), self.items.listed if self.items else ()
        for place, item in enumerate(listed, len(columns)):
            if item.column in columns:  # a value on a pile is a missing cell, but no gap in the data
                column = columns.index(item.column)
                if item.side:
                    limit = (float(item.levels[0]) - transform.centre[0]) / transform.scale[0]
                    rows[:, place] = item.side * (rows[:, 0] - limit) > 0
                rows[:, column].masked_fill_(rows[:, place] == 1, torch.nan)
                gaps[:, column] = gaps[:, place]
        return rows.view(shape).masked_fill(gaps, torch.nan)

    def statistics(self, x: Tensor, observed: float | None = None) -> np.ndarray:
        """(B,) of the data sets x (B, n, D). Each starts from this mixture's clusters, their splits, and k-means."""
        k, (count, n, _) = self.spec.k, x.shape
        if self.spec.dims or (self.source.transform.continuous.d > WIDE and isinstance(self.family, Gaussian)):
            return np.array([self._statistic_alone(rows) for rows in x])
        sets, every = DataSets(self.source, x, x.new_ones(count, n), np.full(count, n)), np.arange(count)
        cells = Cells(sets, [self.spec, self.spec._replace(k=k + 1)], self.options)
        cells.standings = standings = _Sides(sets, cells.specs, self.options)
        standings.observed, standings.tightest = observed, _TOLERANCE
        larger, labels = cells.ks > k, x.new_empty(count, n, dtype=torch.long)
        density, same = torch.empty_like(sets.weight), take(self.p, sets.tensor(np.tile(np.arange(k), count)))
        for own, joint in cells.family.log_joints(
            FitBatch(Layout([self.spec] * count, x.device, every), None, same, every)
        ):
            density[own], labels[own] = joint.amax(1), first_largest(joint)
        cuts = [(j, rank) for rank in range(min(max(_SPLITS // k, 1), sets.points.shape[1])) for j in range(k)]
        cells.add(every, labels, ~larger)
        cells.add(every, partitions.split(sets.points, sets.weight, labels, 0, k), larger)
        cells.run(_RACE)

        # More starts only raise a statistic, so they matter to those that are below the data's and not far below.
        reach = OVERWHELMING + np.diff([spec.n_parameters(self.source.d) for spec in cells.specs])[0] / 2
        gap = np.zeros(count) if observed is None else (observed - standings.statistics()) / 2
        if len(own := np.flatnonzero((gap > -STEADY) & (gap < reach))):
            z, weight, rng = sets.points[own], sets.weight[own], np.random.default_rng(self.options.seed)
            starts = [partitions.split(z, weight, labels[own], j, k, rank) for j, rank in cuts[1:]]
            starts += [partitions.with_stray_rows(weight, labels[own], density[own], k)]
            starts += [partitions.kmeans(view, weight, k + 1, rng, 3) for view in (z, partitions.sphered(z, weight))]
            for start in starts:
                cells.add(own, start, larger)
            cells.run(_RACE)
        cells.run_to_convergence()
        return standings.statistics()

    def _statistic_alone(self, rows: Tensor) -> float:
        """For models of wide data, whose features are too many."""
        model, k, dims = self.spec
        name, size = plain_model(model).name.replace("+log", ""), max(dims, default=None)
        found = fit_select(rows, [k, k + 1], name, dims=size, equal_weights=self.options.equal_weights, missing=())
        return max(2 * np.nan_to_num(np.diff([cell.log_likelihood - cell.handicap for cell in found.cells])[0]), 0.0)


def _counted_rows(source: Source) -> Tensor:
    """Each as often as its weight says."""
    if source.weight_type == "sampling" or not source.whole_weights:
        raise ValueError(
            "The likelihood-ratio test simulates independent rows, so it takes weights only if they are counts. "
            "Under sampling weights, compare the fits by BIC."
        )
    chunks = source.chunks(2**16, torch.float64)
    return torch.cat([x if w is None else x.repeat_interleave(w.round().long(), 0) for x, w, _ in chunks])


@torch.no_grad()
def bootstrap_test(
    result: Result, x: Any, name: str, k: int, n_replicates: int, seed: int, sample_weight: Any
) -> tuple[float, float]:
    """The statistic and the p-value of K against the fit in `result` with K - 1; NaN if it has none."""
    n_replicates, seed = whole_number("n_replicates", n_replicates, 1), request.checked_seed(seed)
    if not any(c.parameters is not None and (c.spec.model.name, c.spec.k) == (name, k - 1) for c in result.cells):
        return np.nan, np.nan
    null, rng = _Null(result, x, name, k - 1, sample_weight, seed), np.random.default_rng([seed, k])
    size = 8 * _COPIES * feature_count(null.source) * (len(null.rows) + 4 * k * k)
    at_once = max(working_budget(null.source.device) // size, 1)
    with torch.inference_mode():
        [observed] = null.statistics(null.rows[None]).tolist()
        counts = [min(at_once, n_replicates - first) for first in range(0, n_replicates, at_once)]
        simulated = np.concatenate([null.statistics(null.replicates(count, rng), observed) for count in counts])
    return observed, (1 + int((simulated >= observed).sum())) / (1 + n_replicates)


def likelihood_ratio_test(
    x: Any,
    model: str | Family,
    n_components: int | Iterable[int],
    n_replicates: int = 999,
    seed: int = 0,
    **options: Any,
) -> "pd.DataFrame":
    """Test each number of components K against K - 1, by the parametric bootstrap.

    Replicates are drawn from the best fit with K - 1, and lack the same cells as the data. The data and every replicate
    then get the same few starts, so the statistic can be below what a full search would give.

    Args:
        x: The rows, as in `fit_select`.
        model: One model, such as "VEV", "VVV+t" or "LCA", or your own `Family`.
        n_components: The K to test, or several. A 1 among them is passed over.
        n_replicates: The number of simulated tables for each K. The least p-value is 1 / (n_replicates + 1).
        seed: The same seed gives the same result.
        **options: Those of `fit_select` that say how to read x, such as `column_types`, `missing`, `standardize` or
            counts as `sample_weight`; `equal_weights`; and `device`.

    Returns:
        A DataFrame with `n_components`, `statistic` (twice the gain in log-likelihood) and `p_value`. A small p-value
        speaks for K rather than K - 1.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> test = torchgmm.metrics.likelihood_ratio_test(load_iris().data, "VEV", [2, 3], n_replicates=99)
        >>> test.round({"statistic": 0})
           n_components  statistic  p_value
        0             2      328.0     0.01
        1             3       59.0     0.01
    """
    import pandas as pd

    if not (ks := [k for k in request.checked_components(n_components) or () if k > 1]):
        raise ValueError(f"n_components={n_components!r} has no K to test against K - 1. Give 2 or more.")
    if unused := options.keys() & _NOT_TAKEN:
        raise ValueError(f"The likelihood-ratio test makes plain EM fits from its own starts. Drop {min(unused)}=.")
    if not isinstance(model, str | Family) or str(model).lower() in ("auto", TRAIT, *FAMILIES):
        raise ValueError(f'model={model!r} is not one model with any K. Name one, such as "VVV" or "LCA".')
    result = fit_select(x, [k - 1 for k in ks], model, seed=seed, **options)
    name = result.winner.spec.model.name
    tests = [(k, *bootstrap_test(result, x, name, k, n_replicates, seed, options.get("sample_weight"))) for k in ks]
    return pd.DataFrame(tests, columns=["n_components", "statistic", "p_value"])
