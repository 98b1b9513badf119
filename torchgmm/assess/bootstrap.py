"""Refitting a mixture to resamples of its rows: one batch of fits that differ only in their row weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.memory import working_budget
from torchgmm.core.models import Fit
from torchgmm.core.tensors import Parameters, each, take
from torchgmm.data.source import Source
from torchgmm.em.fits import Fits
from torchgmm.em.m_step import orthonormalise
from torchgmm.em.resize import with_probes
from torchgmm.em.starts import subspace_width
from torchgmm.em.trainer import Settings, train
from torchgmm.passes.lane import Job
from torchgmm.passes.run import run_pass

_COPIES = 8  # of a slice's row weights and parameters that are alive at once


class Refits(NamedTuple):
    """The refits that did not collapse, with their components in the original's order."""

    parameters: Parameters
    jaccard: np.ndarray  # (refits, K); NaN where a resample has no row of the cluster


def _resamples(source: Source, count: int, at_once: int, seed: int) -> Iterator[Tensor]:
    """Slices (F, rows) of what each resample multiplies the rows' own weights by."""
    chunks = source.chunks(2**16, torch.float64)
    own = torch.cat([x.new_ones(len(x)) if weight is None else weight for x, weight, _ in chunks]).cpu().numpy()
    counted = own > 0
    rng, chance = np.random.default_rng(seed), own[counted] / own.sum()
    for start in range(0, count, at_once):
        factors = np.zeros((min(at_once, count - start), len(own)))
        factors[:, counted] = rng.multinomial(round(source.n), chance, len(factors)) / own[counted]
        yield torch.as_tensor(factors, device=source.device)


def _refitted(source: Source, fit: Fit, p: Parameters, weights: Tensor, settings: Settings) -> Fits:
    layout = Layout([fit] * len(weights), source.device)
    start = each(lambda field: field.repeat(len(weights), *[1] * (field.ndim - 1)), p)
    [totals] = run_pass(source, [Job(layout, start, settings.dtype, hard=settings.hard, weights=weights)])
    assert totals.statistics is not None
    fits = Fits.start(layout, totals.statistics, start)
    fits.weights = weights
    return train(source, fits, settings)


def _shared_rows(source: Source, fits: Fits, labels: Tensor, k: int) -> np.ndarray:
    """(F, K, K) the resampled rows in each original cluster (down) and refitted cluster (across)."""
    assert fits.parameters is not None and fits.weights is not None
    masses = []
    for cluster in range(k):
        job = Job(fits.layout, fits.parameters, source.dtype, hard=True, weights=fits.weights * (labels == cluster))
        statistics = run_pass(source, [job])[0].statistics
        assert statistics is not None
        masses.append(statistics.mass.view(-1, k))
    return torch.stack(masses, 1).cpu().numpy()


def _matched(fits: Fits, shared: np.ndarray) -> Refits:
    assert fits.parameters is not None
    k, sizes = shared.shape[1], shared.sum(2, keepdims=True)
    similarity = shared / np.maximum(sizes + shared.sum(1, keepdims=True) - shared, 1e-300)
    order = np.tile(np.arange(k), (len(fits), 1))
    best = similarity.max(2)
    for refit in np.flatnonzero((similarity.diagonal(0, 1, 2) < best).any(1)):
        from scipy.optimize import linear_sum_assignment

        order[refit] = linear_sum_assignment(similarity[refit] + 1e-9 * np.eye(k), maximize=True)[1]
    components = fits.layout.tensor((order + fits.layout.bounds[:-1, None]).ravel())
    parameters = take(orthonormalise(fits.layout, fits.parameters), components)
    return Refits(parameters, np.where(sizes[:, :, 0] > 0, best, np.nan))


def bootstrap(
    source: Source, fit: Fit, p: Parameters, labels: Tensor, count: int, settings: Settings, seed: int
) -> Iterator[Refits]:
    """`count` refits from `p`, in slices that fit the memory budget. `labels` are the rows' clusters under `p`."""
    if width := subspace_width([fit], source.d):
        p = with_probes(p, width)
    numbers = source.n_rows + sum(field.numel() for field in p if field is not None)
    at_once = max(working_budget(source.device) // (8 * _COPIES * numbers), 1)
    for weights in _resamples(source, count, at_once, seed):
        fits = _refitted(source, fit, p, weights, settings)
        if fits.usable.any():
            fits = fits.select(np.flatnonzero(fits.usable))
            yield _matched(fits, _shared_rows(source, fits, labels, fit.k))
