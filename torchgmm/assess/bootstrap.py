"""Refitting a mixture to resamples of its rows: one batch of fits that differ only in their row weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.fitted import Fitted, weight_type_of
from torchgmm.assess.rows import generator, refuse_without_covariates, with_covariates
from torchgmm.assess.stand_ins import stand_ins
from torchgmm.assess.trainable import (
    AnyParameters,
    Mixture,
    as_trainable,
    copies,
    family_for,
    joint_parameters,
    mixing_for,
    refitted,
    scorer_of,
    transform_of,
)
from torchgmm.core.memory import working_budget
from torchgmm.core.tensors import take
from torchgmm.data.arrays import as_tensor
from torchgmm.data.distinct import distinct_rows
from torchgmm.data.prepare import source_for
from torchgmm.data.source import Source
from torchgmm.data.streams import is_stream
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.em.loop import Settings, run_em
from torchgmm.em.stopping import HARD_TOLERANCE
from torchgmm.mixing.covariates import WithCovariates
from torchgmm.request import one_of
from torchgmm.result import Result
from torchgmm.search.partitions import filled_rows, kmeans
from torchgmm.search.starts import from_partitions

Kept = TypeVar("Kept")

_TOLERANCE = 1e-3  # nats of log-likelihood, which is small beside the half nat that a refit gains for each parameter
_PARTS = 2**16  # into which a unit of weight is cut, to count in whole numbers
_COPIES = 8  # of a slice's row weights and parameters that are alive at once


class Refits(NamedTuple):
    """The refits that did not collapse, with their components in the original's order."""

    parameters: AnyParameters  # each refit's weights leave out its share of noise
    weights: Tensor  # (refits, rows) what each resample multiplies the rows' own weights by
    jaccard: np.ndarray  # (refits, K); NaN where a resample has no row of the cluster


def _resamples(source: Source, stands_for: np.ndarray, count: int, at_once: int, seed: int) -> Iterator[Tensor]:
    """Slices (F, rows) of what each resample multiplies the rows' own weights by."""
    own = source.row_weights().cpu().numpy()
    rng, n, counted = generator(seed), len(own), own > 0
    # Under sampling weights the row is what was sampled, and a heavy row is no likelier to be drawn again.
    if source.weight_type == "sampling":
        own = counted * stands_for
    for start in range(0, count, at_once):
        factors = np.zeros((min(at_once, count - start), n))
        if (own[counted] == 1).all():
            shape = len(factors), int(counted.sum())
            drawn = rng.integers(shape[1], size=shape) + shape[1] * np.arange(len(factors))[:, None]
            factors[:, counted] = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(shape)
        else:
            times = rng.multinomial(round(own.sum()), own[counted] / own.sum(), len(factors))
            factors[:, counted] = times / own[counted]
        yield torch.as_tensor(factors, device=source.device)


def _challenged(source: Source, fits: FitBatch, settings: Settings, rng: np.random.Generator) -> FitBatch:
    """Each refit, or one from a fresh k-means++ start where that is sound and fits its resample better."""
    fit, count = fits.layout.specs[0], len(fits)
    sample, ks = source.sample(max(1024, 50 * fit.k)), [fit.k] * count
    rivals = from_partitions(sample, settings.family, [fit], kmeans(*filled_rows(sample), ks, rng), ks)
    rivals.weights = fits.weights
    rivals = run_em(source, rivals, settings)
    better = (rivals.merit > fits.merit) & (settings.family.handicaps(source, rivals) == 0)
    return concatenate([fits, rivals]).select(np.arange(count) + count * better)


def _matched(p: AnyParameters, weights: Tensor, shared: np.ndarray) -> Refits:
    """With each refit's components in the order that best matches the original clusters, by their `shared` rows."""
    from scipy.optimize import linear_sum_assignment

    (count, k, _), sizes = shared.shape, shared.sum(2, keepdims=True)
    similarity = shared / np.maximum(sizes + shared.sum(1, keepdims=True) - shared, 1)
    best, preferred = similarity.max(2), similarity + 1e-9 * np.eye(k)  # on a tie, a component keeps its place
    order = np.stack([linear_sum_assignment(own, maximize=True)[1] for own in preferred])
    order += k * np.arange(count)[:, None]
    ordered = take(p, torch.as_tensor(order.ravel(), device=p.weight.device))
    return Refits(ordered, weights, np.where(sizes[:, :, 0] > 0, best, np.nan))


@torch.no_grad()
def _scored(mixture: Mixture, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cluster and log density."""
    return as_tensor(mixture.predict(x)).numpy(force=True), as_tensor(mixture.log_prob(x)).numpy(force=True)


class Bootstrap:
    """A mixture and the rows that it was fitted to.

    Attributes:
        labels: (n,) the rows' clusters.
        weight: (n,) as much of the rows' weights as belongs to the clusters, and not to noise.
        sampled: Whether `rows_per_cluster` has left only a sample of the rows. The refits then vary about its fit.
    """

    def __init__(
        self,
        gmm: Fitted,
        x: Any,
        sample_weight: Any,
        weight_type: str | None,
        method: str | None = None,
        covariates: Any = None,
        rows_per_cluster: int | None = None,
        seed: int = 0,
    ) -> None:
        weight_type = weight_type_of(gmm, weight_type)
        self.hard = (one_of("method", method, ("em", "cem")) if method else getattr(gmm, "method", None)) == "cem"
        self.floored = isinstance(gmm, Result) and bool(gmm.winner.floor)
        self.gmm = mixture = as_trainable(gmm)
        if is_stream(x):
            raise ValueError(
                "Resampling needs rows that keep their places, and x is a stream. Pass a table or a memmap."
            )
        if covariates is not None:
            matrix, sample_weight = with_covariates(mixture, x, covariates, sample_weight)
        else:
            refuse_without_covariates(mixture, "its refits need them")
        transform, self.mixing = transform_of(mixture), mixing_for(mixture)
        source = source_for(x, transform, sample_weight, transform.centre.device, weight_type)
        if source.n < 2:
            raise ValueError(f"x has {source.n:g} rows by weight, too few to resample. Pass the rows that were fitted.")
        kept: Any = slice(None)
        self.sampled, self._stands_for = False, np.ones(())
        if rows_per_cluster is not None and source.n_rows > rows_per_cluster:
            if covariates is None and (distinct := distinct_rows(source)) is not source:  # which loses nothing
                source, x = distinct, distinct.input_rows()
            elif few := stand_ins(source, *_scored(mixture, x), rows_per_cluster, seed):
                source, kept, self._stands_for = few
                x, self.sampled = source.input_rows(), True
        self.source = source
        if regression := mixture._regression:
            self.mixing = WithCovariates.of(regression.design, matrix[kept], source).over(self.mixing)
        self.labels, self.weight = torch.as_tensor(mixture.predict(x), device=source.device), source.row_weights()
        if mixture.fit_spec.model.noise:
            self.weight = self.weight * (1 - torch.as_tensor(mixture.noise_probability(x), device=source.device))

    def run(self, count: int, restarts: int, seed: int, keep: Callable[[Refits], Kept]) -> tuple[list[Kept], int]:
        """What `keep` makes of each slice of `count` refits, and the number of refits that did not collapse."""
        gmm, hard = self.gmm, self.hard
        tolerance, dtype = (HARD_TOLERANCE, torch.float64) if hard else (_TOLERANCE, self.source.dtype)
        # A rare collapse is left out and counted. If most collapse, the mixture itself needs floors, and so do they.
        for reg_covar, floor_share in [(0.0, 0.0), (None, 1.0)][self.floored :]:
            family, kept, done = family_for(gmm, reg_covar), [], 0
            settings = Settings(family, tolerance, self.mixing, dtype=dtype, hard=hard, floor_share=floor_share)
            for refits in self._slices(count, restarts, settings, seed):
                kept.append(keep(refits))
                done += len(refits.weights)
            if 2 * done > count:
                break
        if done < 2:
            raise ValueError(
                f"{count - done} of {count} refits collapsed, because a resample leaves some component too few "
                f"distinct rows for model {gmm.model}. Use fewer components, or a model with fewer parameters."
            )
        return kept, done

    def _slices(self, count: int, restarts: int, settings: Settings, seed: int) -> Iterator[Refits]:
        """The refits, as many at a time as fit the memory budget."""
        source, fit, p = self.source, self.gmm.fit_spec, joint_parameters(self.gmm)
        numbers = source.n_rows + sum(field.numel() for field in p if field is not None)
        at_once = max(working_budget(source.device) // (8 * _COPIES * numbers), 1)
        [rng] = generator(seed).spawn(1)
        start = copies(self.gmm, source, self.mixing, 1)
        if self.sampled and (own := refitted(source, start, settings)).usable.all():
            # The sample's own fit is what its refits start from, and what their clusters are compared with.
            start = replace(start, parameters=own.parameters, mixing=own.mixing)
            found = settings.family.finished(own.layout, own.parameters)
            self.labels = torch.cat([logits[0].argmax(0) for _, logits in self._logits(found, 1)])
        for weights in _resamples(source, self._stands_for, count, at_once, seed):
            starts = start.select(np.zeros(len(weights), int))
            fits = refitted(source, replace(starts, weights=weights), settings)
            for _ in range(restarts if fit.k > 1 else 0):
                fits = _challenged(source, fits, settings, rng)
            if fits.usable.any():
                fits = fits.select(np.flatnonzero(fits.usable))
                assert fits.parameters is not None and fits.weights is not None
                found = settings.family.finished(fits.layout, fits.parameters)
                yield _matched(found, fits.weights, self._shared_rows(found, fits.weights))

    def _logits(self, p: AnyParameters, count: int) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk of rows, and its logits (F, K, m) under `count` refits, which are scored as one mixture."""
        logits, size = scorer_of(self.source, p._replace(weight=p.weight / count))
        for x, _, start in self.source.chunks(size, torch.float64):
            yield slice(start, start + len(x)), logits(x).T.reshape(count, -1, len(x))

    def _shared_rows(self, p: AnyParameters, weights: Tensor) -> np.ndarray:
        """(F, K, K) the resampled rows in each original cluster (down) and refitted cluster (across)."""
        count, k = len(weights), self.gmm.n_components
        shared = weights.new_zeros(count, k * k)
        for rows, logits in self._logits(p, count):
            times = (weights[:, rows] * self.weight[rows] * _PARTS).round_()  # whole numbers add up alike in any order
            shared.scatter_add_(1, logits.max(1).indices.add_(k * self.labels[rows]), times)
        return shared.view(count, k, k).cpu().numpy()

    def expected_rows(self, refits: Refits) -> np.ndarray:
        """(F, K, K) the resampled rows that each refit expects in its components (down), by original cluster."""
        count, k = len(refits.weights), self.gmm.n_components
        expected, clusters = refits.weights.new_zeros(count, k, k), torch.arange(k, device=self.source.device)
        for rows, logits in self._logits(refits.parameters, count):
            members = (self.labels[rows, None] == clusters) * self.weight[rows, None]
            expected += (logits.softmax(1) * refits.weights[:, None, rows]) @ members
        return expected.cpu().numpy()
