"""Measures that need only the mixture and its rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from torchgmm.assess.rows import as_mixture, completed, logits, thinned
from torchgmm.core.counts import whole_number
from torchgmm.core.criteria import penalty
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
def fit_indices(gmm: GaussianMixture, x: Any, *, sample_weight: Any = None) -> FitIndices:
    """The usual indices of fit on x, in one pass."""
    gmm = as_mixture(gmm)
    sums = []
    for joint, weight in logits(gmm, x, sample_weight):
        density = joint.logsumexp(0)
        log_posterior = (joint - density).clamp_(min=-700)
        doubt = -(log_posterior.exp() * log_posterior).sum(0)
        sums.append(torch.stack([torch.ones_like(weight), density, log_posterior.amax(0), doubt]) @ weight)
    n, log_likelihood, certainty, entropy = torch.stack(sums).sum(0).tolist()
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
    rows: np.ndarray  # and their positions in x


@torch.no_grad()
def silhouette(gmm: GaussianMixture, x: Any, *, max_rows: int = 10_000, seed: int = 0) -> Silhouette:
    """Silhouette widths by Euclidean distance, after the mixture's own `standardize` and `reduce`.

    The cost is quadratic, so more than `max_rows` rows are sampled. Missing cells take their conditional means.
    """
    from sklearn.metrics import silhouette_samples

    gmm = as_mixture(gmm)
    sample = thinned(gmm, x, whole_number("max_rows", max_rows, 2), whole_number("seed", seed, 0))
    labels = gmm.predict(sample.rows).numpy(force=True)
    counts = np.bincount(labels, minlength=gmm.n_components)
    if counts.max() == len(labels):
        values = np.full(len(labels), np.nan)
    elif counts.max() == 1:  # a row alone in its cluster has width 0
        values = np.zeros(len(labels))
    else:
        values = silhouette_samples(completed(gmm, sample.rows).numpy(force=True), labels)
    by_cluster = np.bincount(labels, values, len(counts)) / np.where(counts, counts, np.nan)
    return Silhouette(float(values.mean()), by_cluster, values, labels, sample.positions)
