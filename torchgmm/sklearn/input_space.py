"""The components' means and covariances on the input's own columns, whatever the fit projected away or left out."""

from typing import Any

import numpy as np
import torch

from torchgmm.assess.fitted import parameters_of
from torchgmm.assess.rows import row_weights
from torchgmm.data.arrays import as_rows
from torchgmm.data.codes import blanked
from torchgmm.nn import GaussianMixture


def input_means(gmm: GaussianMixture) -> np.ndarray:
    """(K, kept) on the columns that the mixture uses, under `reduce` too."""
    transform = gmm.transform
    if transform.projection is None:
        return gmm.means.numpy(force=True)
    return (parameters_of(gmm).mean @ transform.projection.T * transform.scale + transform.centre).numpy(force=True)


def input_covariances(gmm: GaussianMixture) -> np.ndarray:
    """(K, kept, kept). Under `reduce`, every direction off the projection has the pooled residual variance."""
    transform = gmm.transform
    if (axes := transform.projection) is None:
        return gmm.covariances.numpy(force=True)
    outside = torch.ones_like(transform.scale).diag() - axes @ axes.T
    scaled = axes @ parameters_of(gmm).covariance() @ axes.T + (transform.residual_variance or 0.0) * outside
    return (scaled * transform.scale * transform.scale[:, None]).numpy(force=True)


def left_out_moments(gmm: GaussianMixture, x: Any, sample_weight: Any) -> np.ndarray:
    """(2, K, width) each cluster's mean and variance of the columns that the fit left out; NaN for the others."""
    transform = gmm.transform
    moments = np.full((2, gmm.n_components, transform.width), np.nan)
    if not len(others := np.delete(np.arange(transform.width), transform.columns.cpu().numpy())):
        return moments
    cells = blanked(as_rows(x)[:, others], transform.missing).double().numpy()
    posterior, weight = gmm.predict_proba(x).T, row_weights(gmm, x, sample_weight)
    posterior = posterior if weight is None else posterior * weight.numpy(force=True)
    n_k = posterior @ ~np.isnan(cells)
    # Offsets from one of each column's own values, so that a constant comes back exactly and squares do not cancel.
    origin = cells[np.isnan(cells).argmin(0), np.arange(len(others))]
    offsets = np.nan_to_num(cells - origin)
    with np.errstate(invalid="ignore"):  # a column may have no cell in a cluster
        mean, square = posterior @ offsets / n_k, posterior @ np.square(offsets) / n_k
    moments[:, :, others] = origin + mean, np.maximum(square - np.square(mean), 0)
    return moments
