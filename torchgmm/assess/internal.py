"""Measures that need only the mixture and its rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from torchgmm.assess.rows import Logits, as_mixture, completed, thinned, weight_type_of
from torchgmm.core.counts import whole_number
from torchgmm.core.criteria import penalty
from torchgmm.data.weights import WeightSums
from torchgmm.nn import GaussianMixture


class FitIndices(NamedTuple):
    """Lower is better for `deviance`, `aic`, `bic` and `icl`."""

    n: float
    n_parameters: int
    log_likelihood: float
    deviance: float
    aic: float
    bic: float
    icl: float
    entropy: float  # normalised: 1 when every row is certain of its cluster, 0 when no row favours any


@torch.no_grad()
def fit_indices(
    gmm: GaussianMixture, x: Any, *, sample_weight: Any = None, weight_type: str | None = None
) -> FitIndices:
    """The usual indices of fit on x, in one pass.

    Args:
        gmm: A mixture, or a result for its winner.
        x: The rows.
        sample_weight: As in `fit_select`.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".

    Returns:
        n, the number of parameters, the log-likelihood, the criteria and the entropy.
    """
    gmm, logits, sums = as_mixture(gmm), Logits(gmm, x, sample_weight, weight_type), []
    for joint, weight in logits:
        density = joint.logsumexp(0)
        log_posterior = (joint - density).clamp_(min=-700)
        doubt = -(log_posterior.exp() * log_posterior).sum(0)
        sums.append(torch.stack([torch.ones_like(weight), density, log_posterior.amax(0), doubt]) @ weight)
    n, log_likelihood, certainty, entropy = (logits.scale * torch.stack(sums).sum(0)).tolist()
    size, k = gmm.n_parameters, gmm.n_components
    aic, bic = (2 * (penalty(name, size, n) - log_likelihood) for name in ("aic", "bic"))
    normalised = 1 - entropy / (n * math.log(k)) if k > 1 else 1.0
    return FitIndices(n, size, log_likelihood, -2 * log_likelihood, aic, bic, bic - 2 * certainty, normalised)


class Silhouette(NamedTuple):
    """NaN stands where there is no width: for a cluster without rows, and when all rows are in one cluster."""

    mean: float
    by_cluster: np.ndarray  # (K,)
    values: np.ndarray  # one for each row measured
    labels: np.ndarray  # those rows' clusters
    rows: np.ndarray  # their positions in x
    weights: np.ndarray  # and their weights


def _widths(points: np.ndarray, labels: np.ndarray, weight: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Each row's width. `own` is the part of its weight that is the row itself, and so no neighbour."""
    from sklearn.metrics import pairwise_distances_chunked

    members = (labels[:, None] == np.unique(labels)) * weight[:, None]
    inside, mass = members > 0, members.sum(0)
    sums = np.concatenate(list(pairwise_distances_chunked(points, reduce_func=lambda block, _: block @ members)))
    others = inside @ mass - own
    with np.errstate(divide="ignore", invalid="ignore"):
        near, far = sums[inside] / others, np.where(inside, np.inf, sums / mass).min(1)
        # A row alone in its cluster has width 0.
        return np.where(others > 0, np.nan_to_num((far - near) / np.maximum(near, far)), 0.0)


@torch.no_grad()
def silhouette(
    gmm: GaussianMixture,
    x: Any,
    *,
    max_rows: int = 10_000,
    seed: int = 0,
    sample_weight: Any = None,
    weight_type: str | None = None,
) -> Silhouette:
    """Silhouette widths by Euclidean distance, after the mixture's own `standardize` and `reduce`.

    Args:
        gmm: A mixture, or a result for its winner.
        x: The rows. Missing cells take their conditional means.
        max_rows: The cost is quadratic, so more rows than this are sampled.
        seed: Of that sample.
        sample_weight: As in `fit_select`. Mean distances and mean widths are weighted.
        weight_type: As in `fit_indices`.

    Returns:
        The widths of the rows that were measured, and their means.
    """
    gmm, weight_type = as_mixture(gmm), weight_type_of(gmm, weight_type)
    sample = thinned(gmm, x, whole_number("max_rows", max_rows, 2), whole_number("seed", seed, 0), sample_weight)
    labels = gmm.predict(sample.rows).numpy(force=True)
    weight = np.ones(len(labels)) if sample.weight is None else sample.weight
    if (labels == labels[0]).all():
        values = np.full(len(labels), np.nan)
    else:
        repeats = WeightSums.of(torch.from_numpy(weight)).type(weight_type) == "frequency"
        points = completed(gmm, sample.rows).numpy(force=True)
        values = _widths(points, labels, weight, weight.clip(max=1) if repeats else weight)
    mass = np.bincount(labels, weight, gmm.n_components)
    by_cluster = np.bincount(labels, values * weight, len(mass)) / np.where(mass, mass, np.nan)
    return Silhouette(float(np.average(values, weights=weight)), by_cluster, values, labels, sample.positions, weight)
