"""Whether clusters are Gaussian, whatever their covariances, or have lumps in them: a rotation test."""

import numpy as np
import torch
from torch import Tensor

_CLUSTERS, _ROWS = 40, 400  # the largest clusters, and this many rows of each, are looked at
_ROTATIONS = 16
_STANDARD_ERRORS = 6.0


def _nearest_distances(x: Tensor) -> Tensor:
    """For each table in x (T, m, r), the sum of its rows' distances to their nearest neighbours."""
    distances = torch.cdist(x, x)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    return distances.amin(2).sum(1)


def with_rotations(x: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """(1 + count, m, r): the rows x on their principal axes, and then mixed with each other by random rotations.

    That keeps their mean and covariance. Gaussian rows are then as likely as before, and any lumps are smeared out.
    """
    left, lengths, _ = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    rank = min(len(x) - 1, x.shape[1])
    noise = x.new_tensor(rng.standard_normal((count, len(x), rank)))
    return torch.cat([left[None, :, :rank], torch.linalg.qr(noise - noise.mean(1, keepdim=True))[0]]) * lengths[:rank]


def lumpiness(z: Tensor, labels: Tensor) -> float:
    """By how many standard errors the rows z (m, r) lie nearer to their neighbours than in Gaussian clusters."""
    rng, sums, sizes = np.random.default_rng(0), z.new_zeros(1 + _ROTATIONS), labels.bincount()
    for cluster in sizes.argsort(descending=True, stable=True)[:_CLUSTERS]:
        # Copies of a row are no lump.
        x = torch.from_numpy(rng.permutation(np.unique(z[labels == cluster].numpy(), axis=0))[:_ROWS])
        if len(x) < 4:
            continue
        sums += _nearest_distances(with_rotations(x, _ROTATIONS, rng))
    return float((sums[1:].mean() - sums[0]) / (sums[1:].std() + 1e-9 * sums[0] + 1e-300))


def has_lumps(z: Tensor, labels: Tensor) -> bool:
    return lumpiness(z, labels) > _STANDARD_ERRORS
