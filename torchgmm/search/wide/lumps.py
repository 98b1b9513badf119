"""Whether clusters are Gaussian, whatever their covariances, or have lumps in them."""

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


def lumpiness(z: Tensor, labels: Tensor) -> float:
    """By how many standard errors the rows z (m, r) lie nearer to their neighbours than in Gaussian clusters.

    Mixing a cluster's rows by a random rotation keeps their mean and covariance. Gaussian rows are then as likely as
    before, and any lumps are smeared out (a rotation test).
    """
    rng, sums, sizes = np.random.default_rng(0), z.new_zeros(1 + _ROTATIONS), labels.bincount()
    for cluster in sizes.argsort(descending=True, stable=True)[:_CLUSTERS]:
        # Copies of a row are no lump.
        x = torch.from_numpy(rng.permutation(np.unique(z[labels == cluster].numpy(), axis=0))[:_ROWS])
        if len(x) < 4:
            continue
        x = x - x.mean(0)
        root = torch.linalg.svd(x, full_matrices=False)
        rank = min(len(x) - 1, x.shape[1])
        noise = z.new_tensor(rng.standard_normal((_ROTATIONS, len(x), rank)))
        rotated = torch.linalg.qr(noise - noise.mean(1, keepdim=True))[0] * root.S[:rank]
        sums += _nearest_distances(torch.cat([(root.U * root.S)[None, :, :rank], rotated]))
    return float((sums[1:].mean() - sums[0]) / (sums[1:].std() + 1e-9 * sums[0] + 1e-300))


def has_lumps(z: Tensor, labels: Tensor) -> bool:
    return lumpiness(z, labels) > _STANDARD_ERRORS
