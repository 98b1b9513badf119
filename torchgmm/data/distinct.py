"""A table as its distinct rows and their counts."""

from dataclasses import replace

import numpy as np
import torch

from torchgmm.data.sampling import Pool
from torchgmm.data.source import Source

_MOST = 4000  # distinct rows; more would be searched on a sample, which could miss the heaviest
_PROBES = 512  # if a table has at most _MOST distinct rows, a sample of this size all but surely has a repeat


def _groups(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of one row in each group of equal rows, and each row's group. Missing cells count as equal."""
    packed = np.ascontiguousarray(rows + 0.0).view(np.dtype((np.void, rows.shape[1] * rows.itemsize)))[:, 0]
    return np.unique(packed, return_index=True, return_inverse=True)[1:]


def distinct_rows(source: Source) -> Source:
    """The same likelihood on fewer rows, in sorted order; or `source` itself, if no row repeats or many differ.

    A weighted table and its repeated rows are then one problem, so random starts treat them alike.
    """
    pool = source.pool

    def used(x: torch.Tensor) -> np.ndarray:
        return source.transform.to(x.device).select(x).cpu().double().numpy()

    if not source.resident or source.n_rows > source.sample_limit or source.weight_type == "sampling":
        return source
    if len(pool.keys) > _MOST and len(_groups(used(pool.draw(_PROBES)[0]))[0]) == _PROBES:
        return source
    x, weight = pool.draw(len(pool.keys))
    rows = used(x)
    first, groups = _groups(rows)
    if len(first) > _MOST or (len(first) == source.n_rows and (weight is None or bool((weight == 1).all()))):
        return source
    order = np.lexsort(rows[first].T[::-1])
    counts = np.bincount(groups, None if weight is None else weight.cpu().numpy())[order].astype(float)
    block = x[torch.from_numpy(first[order]).to(x.device)], torch.from_numpy(counts)
    keys = np.random.default_rng(0).permutation(len(first))
    distinct = Pool.of(block, keys)
    return replace(source, reader=distinct.table, pool=distinct, n_rows=len(first), empty_rows=0, streamed=False)
