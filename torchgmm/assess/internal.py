"""Measures that need only the mixture and its rows."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchgmm.assess.fitted import Fitted, as_mixture, weight_type_of
from torchgmm.assess.rows import (
    Scores,
    covariates_at,
    imputed_rows,
    is_noise,
    refuse_without_covariates,
    sample_rows,
    with_covariates,
)
from torchgmm.core.counts import whole_number
from torchgmm.core.criteria import penalty
from torchgmm.core.models import WIDE
from torchgmm.data.variables import named_columns
from torchgmm.data.weights import WeightSums
from torchgmm.nn import GaussianMixture


class FitIndices(NamedTuple):
    """How well a mixture fits some rows. Lower is better for `deviance`, `aic`, `bic` and `icl`.

    Attributes:
        n: The number of rows, the sum of their frequencies, or the effective size under sampling weights.
        n_parameters: p, the number of free parameters.
        log_likelihood: log L, in the data's units.
        deviance: -2 log L.
        aic: -2 log L + 2p.
        bic: -2 log L + p log n.
        icl: BIC - 2 Σ log of each row's largest posterior probability, which may be that of noise.
        entropy: Normalised: 1 when every row is certain of its cluster, and 0 when no row favours any. Rows
            count as far as they are no noise.
    """

    n: float
    n_parameters: int
    log_likelihood: float
    deviance: float
    aic: float
    bic: float
    icl: float
    entropy: float


@torch.no_grad()
def fit_indices(
    gmm: Fitted, x: Any, *, sample_weight: Any = None, weight_type: str | None = None, covariates: Any = None
) -> FitIndices:
    """The log-likelihood, information criteria and entropy of a mixture on x.

    It takes no row's class as known, so after a fit with `labels=` the likelihood is not the one in `result.table`.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores.
        sample_weight: (n,) row weights, as in `fit_select`.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        covariates: The rows' own, which a mixture that was fitted with covariates needs.

    Returns:
        A named tuple of `n`, `n_parameters`, `log_likelihood`, `deviance`, `aic`, `bic`, `icl` and `entropy`.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> round(torchgmm.metrics.fit_indices(result, x).bic, 1)
        562.6
    """
    scores = Scores(gmm, x, sample_weight, weight_type, covariates)
    if covariates is None:
        refuse_without_covariates(scores.gmm, "its likelihood is conditional on them")
    return indices_of(scores)


@torch.no_grad()
def indices_of(scores: Scores) -> FitIndices:
    sums = []
    for block in scores:
        log_density, log_posterior, noise, weight, _ = block
        largest = torch.maximum(log_posterior.amax(0) + (-noise).log1p(), noise.log())
        row_entropy = block.entropy * (1 - noise)
        sums.append(torch.stack([torch.ones_like(weight), 1 - noise, log_density, largest, row_entropy]) @ weight)
    n, clustered, log_likelihood, log_largest, entropy = (scores.scale * torch.stack(sums).sum(0)).tolist()
    size = scores.gmm.n_parameters
    aic, bic = (2 * (penalty(name, size, n) - log_likelihood) for name in ("aic", "bic"))
    normalised = 1 - entropy / clustered if clustered else 1.0
    return FitIndices(n, size, log_likelihood, -2 * log_likelihood, aic, bic, bic - 2 * log_largest, normalised)


class Silhouette(NamedTuple):
    """Silhouette widths, from -1 to 1. They are NaN for a cluster without rows, and when one cluster has all rows.

    Attributes:
        mean: The weighted mean width.
        by_cluster: (K,) the same within each cluster.
        values: (m,) the width of each row that was measured.
        labels: (m,) those rows' clusters.
        rows: (m,) their positions in x.
        weights: (m,) their weights.
    """

    mean: float
    by_cluster: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    rows: np.ndarray
    weights: np.ndarray


def _widths(points: np.ndarray, labels: np.ndarray, weight: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Each row's width. `own` is the part of its weight that is the row itself, and so no neighbour."""
    from sklearn.metrics import pairwise_distances_chunked

    members = (labels[:, None] == np.unique(labels)) * weight[:, None]
    inside, n_k = members > 0, members.sum(0)
    sums = np.concatenate(list(pairwise_distances_chunked(points, reduce_func=lambda block, _: block @ members)))
    others = inside @ n_k - own
    with np.errstate(divide="ignore", invalid="ignore"):
        near, far = sums[inside] / others, np.where(inside, np.inf, sums / n_k).min(1)
        # A row alone in its cluster has width 0.
        return np.where(others > 0, np.nan_to_num((far - near) / np.maximum(near, far)), 0.0)


def _has_one_unit(gmm: GaussianMixture) -> bool:
    """Whether the fit itself compares many columns by their size, as it does for pixels and embeddings.

    z-scores would then blow up the columns that hold only noise.
    """
    model, transform = gmm.fit_spec.model, gmm.transform
    return transform.projection is not None or (transform.d > WIDE and (model.kind == "subspace" or model.shape == "I"))


def _z_scores(points: np.ndarray, weight: np.ndarray) -> np.ndarray:
    offsets = points - points[0]  # so that a constant column is exactly 0
    offsets -= np.average(offsets, 0, weight)
    sd = np.sqrt(np.average(np.square(offsets), 0, weight))
    return offsets / np.where(sd > 0, sd, 1.0)


@torch.no_grad()
def silhouette(
    gmm: Fitted,
    x: Any,
    *,
    standardize: bool | None = None,
    max_rows: int = 10_000,
    seed: int = 0,
    sample_weight: Any = None,
    weight_type: str | None = None,
    covariates: Any = None,
) -> Silhouette:
    """Silhouette widths by Euclidean distance between z-scores, so that the columns' units do not matter.

    Under +log they are z-scores of the logs, and under +noise the rows that are likely noise are left out.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: Rows (n, n_features), in any form that the mixture scores. Missing cells take their conditional means.
        standardize: False measures the columns as the mixture has them, after its own `standardize` and `reduce`. That
            is the default for embeddings and pixels: under `reduce`, and for spherical and subspace models on more
            than 50 columns.
        max_rows: The cost is quadratic, so more rows than this are sampled.
        seed: The same seed gives the same sample.
        sample_weight: (n,) row weights, as in `fit_select`. Mean distances and mean widths are weighted.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        covariates: Those that the mixture was fitted with, if any. Without them, x alone decides each row's cluster.

    Returns:
        A named tuple with the widths as `values`, and their means as `mean` and `by_cluster`.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> round(torchgmm.metrics.silhouette(result, x).mean, 2)
        0.37
    """
    gmm, weight_type = as_mixture(gmm), weight_type_of(gmm, weight_type)
    columns = {}
    if covariates is not None:
        sample_weight = with_covariates(gmm, x, covariates, sample_weight)[1]
        columns = named_columns(covariates, len(x), "covariates")
    sample = sample_rows(gmm, x, whole_number("max_rows", max_rows, 2), whole_number("seed", seed, 0), sample_weight)
    if (noise := is_noise(gmm, sample.rows, covariates_at(columns, sample.positions))).any() and not noise.all():
        sample = sample.only(~noise)
    labels = gmm.predict(sample.rows, covariates_at(columns, sample.positions)).numpy(force=True)
    weight = np.ones(len(labels)) if sample.weight is None else sample.weight
    if (labels == labels[0]).all():
        values = np.full(len(labels), np.nan)
    else:
        repeats = WeightSums.of(torch.from_numpy(weight)).type(weight_type) == "frequency"
        points = imputed_rows(gmm, sample.rows).numpy(force=True)
        if not _has_one_unit(gmm) if standardize is None else standardize:
            points = _z_scores(points, weight)
        values = _widths(points, labels, weight, weight.clip(max=1) if repeats else weight)
    n_k = np.bincount(labels, weight, gmm.n_components)
    by_cluster = np.bincount(labels, values * weight, len(n_k)) / np.where(n_k, n_k, np.nan)
    return Silhouette(float(np.average(values, weights=weight)), by_cluster, values, labels, sample.positions, weight)
