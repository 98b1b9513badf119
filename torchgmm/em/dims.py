"""Choosing the size of each subspace. This happens between runs: during one, the likelihood could fall."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchgmm.core.models import Model, SubspaceModel, subspace_dims
from torchgmm.core.tensors import Statistics
from torchgmm.data.source import Source
from torchgmm.em.starts import partition_statistics
from torchgmm.em.subspace_step import SPARE_AXES, factor_spectrum

Dims = int | Sequence[int] | str

DEFAULT_DIMS = 5
LARGEST_CHOSEN = 40
_SCREE_THRESHOLD = 0.2


def is_rule(dims: Dims) -> bool:
    if isinstance(dims, str) and dims not in ("scree", "bic"):
        raise ValueError(f'Unknown dims={dims!r}. Give a whole number, one per component, "scree" or "bic".')
    return isinstance(dims, str)


def probe_width(d: int) -> int:
    return min(LARGEST_CHOSEN + SPARE_AXES, d)


def choose_dims(model: Model, s: Statistics, rule: str) -> tuple[int, ...]:
    """For one fit, from statistics that carry `probe_width` axes."""
    assert isinstance(model, SubspaceModel) and s.trace is not None
    d = s.mean.shape[1]
    mass, trace = s.mass.cpu().numpy()[:, None], s.trace.cpu().numpy()[:, None]
    values = factor_spectrum(s.scatter)[0].cpu().numpy()[:, : LARGEST_CHOSEN + 1]
    sizes = np.arange(1, values.shape[1])
    allowed = (values[:, 1:] > 1e-9 * values[:, :1]) & (sizes + 2 < mass)
    if not model.own_dims:
        allowed = allowed.all(0, keepdims=True)
    if rule == "scree":  # Cattell: the last gap in the spectrum that is a fair share of the largest
        gaps = -np.diff(values if model.own_dims else values.sum(0, keepdims=True))
        merit = np.where(gaps > _SCREE_THRESHOLD * gaps.max(1, keepdims=True), sizes, 0.0)
    else:
        with np.errstate(all="ignore"):
            kept = values[:, :-1].cumsum(1)
            inside = np.log(values[:, :-1]).cumsum(1) if model.per_axis else sizes * np.log(kept / sizes)
            misfit = mass * (inside + (d - sizes) * np.log((trace - kept) / (d - sizes)))
            spent = sizes * (d - (sizes + 1) / 2 + model.per_axis) / (1 if model.orientation == "V" else len(mass))
            merit = -misfit - spent * np.log(mass.sum())
        merit = merit if model.own_dims else merit.sum(0, keepdims=True)
    return tuple(np.broadcast_to(sizes[np.where(allowed, merit, -np.inf).argmax(1)], len(mass)).tolist())


def dims_of_partition(source: Source, labels: Tensor, model: Model, k: int, dims: Dims) -> tuple[int, ...]:
    if model.kind != "subspace":
        return ()
    if not isinstance(dims, str):
        return subspace_dims(model, k, source.d, dims)
    is_rule(dims)
    return choose_dims(model, partition_statistics(source, labels[None], [k], False, probe_width(source.d)), dims)
