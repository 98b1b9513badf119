"""Choosing the size of each subspace. This happens between runs: during one, the likelihood could fall."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.linalg import finite
from torchgmm.core.models import Model, SubspaceModel, subspace_dims
from torchgmm.data.source import Source
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.starts import partition_statistics
from torchgmm.families.gaussian.subspace_step import SPARE_AXES, factor_spectrum

Dims = int | Sequence[int] | str

DEFAULT_DIMS = 5
LARGEST_CHOSEN = 40
_SCREE_THRESHOLD = 0.2


def rule_of(dims: Dims | None) -> str | None:
    """The rule that `dims` names, if it is not a size."""
    if not isinstance(dims, str):
        return None
    if dims not in ("scree", "bic"):
        raise ValueError(f'Unknown dims={dims!r}. Give a whole number, one per component, "scree" or "bic".')
    return dims


def probe_width(d: int) -> int:
    return min(LARGEST_CHOSEN + SPARE_AXES, d)


def size_merits(model: Model, rule: str, values: np.ndarray, trace: np.ndarray, n_k: np.ndarray, d: int) -> np.ndarray:
    """How good each size from 1 up is, for scatters with these falling eigenvalues (C, r), traces and masses (C, 1).

    There is a row for each scatter, or one for all if the model has one size. Under "bic" it is -BIC less a constant.
    """
    assert isinstance(model, SubspaceModel)
    values = values[:, : LARGEST_CHOSEN + 1]
    sizes = np.arange(1, values.shape[1])
    allowed = (values[:, 1:] > 1e-9 * values[:, :1]) & (sizes + 2 < n_k)
    if not model.own_dims:
        allowed = allowed.all(0, keepdims=True)
    if rule == "scree":  # Cattell: the last gap in the spectrum that is a fair share of the largest
        gaps = -np.diff(values if model.own_dims else values.sum(0, keepdims=True))
        merit = np.where(gaps > _SCREE_THRESHOLD * gaps.max(1, keepdims=True), sizes, 0.0)
    else:
        with np.errstate(all="ignore"):
            kept = values[:, :-1].cumsum(1)
            inside = np.log(values[:, :-1]).cumsum(1) if model.per_axis else sizes * np.log(kept / sizes)
            misfit = n_k * (inside + (d - sizes) * np.log((trace - kept) / (d - sizes)))
            merit = -misfit - sizes * (d - (sizes + 1) / 2 + model.per_axis) * np.log(n_k.sum())
        merit = merit if model.own_dims else merit.sum(0, keepdims=True)
    return np.where(allowed, merit, -np.inf)


def choose_dims(model: Model, s: Statistics, rule: str) -> tuple[int, ...]:
    """For one fit, from statistics that carry `probe_width` axes."""
    assert s.trace is not None
    k, d = s.mean.shape
    if model.orientation == "V":
        values, trace, n_k = factor_spectrum(s.scatter)[0], s.trace[:, None], s.n_k[:, None]
    else:  # a shared subspace belongs to the summed scatter
        values = torch.linalg.svdvals(finite(s.scatter.mT.reshape(1, -1, d))).square()
        trace, n_k = s.trace.sum().view(1, 1), s.n_k.sum().view(1, 1)
    merits = size_merits(model, rule, values.cpu().numpy(), trace.cpu().numpy(), n_k.cpu().numpy(), d)
    return tuple(np.broadcast_to(merits.argmax(1) + 1, k).tolist())


def dims_of_partition(source: Source, labels: Tensor, model: Model, k: int, dims: Dims) -> tuple[int, ...]:
    if model.kind != "subspace":
        return ()
    if (rule := rule_of(dims)) is None:
        return subspace_dims(model, k, source.d, dims)
    return choose_dims(model, partition_statistics(source, labels[None], [k], False, probe_width(source.d)), rule)
