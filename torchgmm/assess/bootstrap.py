"""Refitting a mixture to resamples of its rows: one batch of fits that differ only in their row weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.rows import generator
from torchgmm.core.layout import Layout
from torchgmm.core.memory import working_budget
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, take
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.em.e_step import e_step
from torchgmm.em.loop import Settings, run_em
from torchgmm.families.gaussian.given import with_probes
from torchgmm.families.gaussian.m_step import orthonormalise
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.scoring import Scorer
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.search.partitions import filled_rows, kmeans
from torchgmm.search.starts import from_partitions

_PARTS = 2**16  # into which a unit of weight is cut, to count in whole numbers
_COPIES = 8  # of a slice's row weights and parameters that are alive at once


class Refits(NamedTuple):
    """The refits that did not collapse, with their components in the original's order."""

    parameters: Parameters
    jaccard: np.ndarray  # (refits, K); NaN where a resample has no row of the cluster


def _resamples(source: Source, count: int, at_once: int, seed: int) -> Iterator[Tensor]:
    """Slices (F, rows) of what each resample multiplies the rows' own weights by."""
    chunks = source.chunks(2**16, torch.float64)
    own = torch.cat([x.new_ones(len(x)) if weight is None else weight for x, weight, _ in chunks]).cpu().numpy()
    rng, n, counted = generator(seed), len(own), own > 0
    for start in range(0, count, at_once):
        factors = np.zeros((min(at_once, count - start), n))
        # Under sampling weights the row is what was sampled, and a heavy row is no likelier to be drawn again.
        if source.weight_type == "sampling" or (own == 1).all():
            shape = len(factors), int(counted.sum())
            drawn = rng.integers(shape[1], size=shape) + shape[1] * np.arange(len(factors))[:, None]
            factors[:, counted] = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(shape)
        else:
            times = rng.multinomial(round(source.n), own[counted] / own.sum(), len(factors))
            factors[:, counted] = times / own[counted]
        yield torch.as_tensor(factors, device=source.device)


def _refitted(source: Source, fit: ModelSpec, p: Parameters, weights: Tensor, settings: Settings) -> FitBatch:
    layout = Layout([fit] * len(weights), source.device)
    start = each(lambda field: field.repeat(len(weights), *[1] * (field.ndim - 1)), p)
    [result] = e_step(
        source, settings.family, [EStepInput(layout, start, settings.dtype, hard=settings.hard, weights=weights)]
    )
    fits = FitBatch.start(layout, result.statistics, start)
    fits.weights = weights
    return run_em(source, fits, settings)


def _challenged(source: Source, fits: FitBatch, settings: Settings, rng: np.random.Generator) -> FitBatch:
    """Each refit, or one from a fresh k-means++ start where that is sound and fits its resample better."""
    fit, count = fits.layout.specs[0], len(fits)
    sample, ks = source.sample(max(1024, 50 * fit.k)), [fit.k] * count
    rivals = from_partitions(sample, settings.family, [fit], kmeans(*filled_rows(sample), ks, rng), ks)
    rivals.weights = fits.weights
    rivals = run_em(source, rivals, settings)
    better = (rivals.merit > fits.merit) & (settings.family.handicaps(source, rivals) == 0)
    return concatenate([fits, rivals]).select(np.arange(count) + count * better)


def _shared_rows(source: Source, p: Parameters, weights: Tensor, labels: Tensor) -> np.ndarray:
    """(F, K, K) the resampled rows in each original cluster (down) and refitted cluster (across)."""
    count, k = len(weights), len(p.weight) // len(weights)
    scorer = Scorer(p._replace(weight=p.weight / count), torch.float64, source.n_rows)  # all refits as one mixture
    shared = weights.new_zeros(count, k * k)
    for x, own, start in source.chunks(scorer.rows, torch.float64):
        rows = slice(start, start + len(x))
        found = scorer(x).T.reshape(count, k, -1).max(1).indices
        # Whole numbers add up to the same in any order.
        times = weights[:, rows] if own is None else (weights[:, rows] * own * _PARTS).round_()
        shared.scatter_add_(1, found.add_(k * labels[rows]), times)
    return shared.view(count, k, k).cpu().numpy()


def _matched(p: Parameters, shared: np.ndarray) -> Refits:
    (count, k, _), sizes = shared.shape, shared.sum(2, keepdims=True)
    similarity = shared / np.maximum(sizes + shared.sum(1, keepdims=True) - shared, 1)
    best, order = similarity.max(2), np.arange(count * k).reshape(count, k)
    for refit in np.flatnonzero((similarity.diagonal(0, 1, 2) < best).any(1)):
        from scipy.optimize import linear_sum_assignment

        order[refit] = order[refit, linear_sum_assignment(similarity[refit] + 1e-9 * np.eye(k), maximize=True)[1]]
    ordered = take(p, torch.as_tensor(order.ravel(), device=p.mean.device))
    return Refits(ordered, np.where(sizes[:, :, 0] > 0, best, np.nan))


def bootstrap(
    source: Source,
    fit: ModelSpec,
    p: Parameters,
    labels: Tensor,
    count: int,
    restarts: int,
    settings: Settings,
    seed: int,
) -> Iterator[Refits]:
    """`count` refits from `p`, in slices that fit the memory budget. `labels` are the rows' clusters under `p`."""
    if width := subspace_width([fit], source.d):
        p = with_probes(p, width)
    numbers = source.n_rows + sum(field.numel() for field in p if field is not None)
    at_once = max(working_budget(source.device) // (8 * _COPIES * numbers), 1)
    [rng] = generator(seed).spawn(1)
    for weights in _resamples(source, count, at_once, seed):
        fits = _refitted(source, fit, p, weights, settings)
        for _ in range(restarts if fit.k > 1 else 0):
            fits = _challenged(source, fits, settings, rng)
        if fits.usable.any():
            fits = fits.select(np.flatnonzero(fits.usable))
            assert fits.parameters is not None and fits.weights is not None
            found = orthonormalise(fits.layout, fits.parameters)
            yield _matched(found, _shared_rows(source, found, fits.weights, labels))
