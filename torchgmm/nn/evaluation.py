"""Scoring the user's rows in chunks: by the fast routes, or by the plain formula where a gradient is needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchgmm.core.background import Background
from torchgmm.data.arrays import as_rows, as_table, as_tensor, like_input
from torchgmm.data.devices import CPU, returned, working_device
from torchgmm.data.streams import batches, is_stream
from torchgmm.data.transform import Transform
from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian import differentiable
from torchgmm.families.gaussian.missing.conditional import cells_per_row
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import deferred
from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.snapshot import FEW_ROWS, Snapshot
from torchgmm.nn.state import MixtureState

Measure = Callable[[Measures, Tensor], Tensor]

# The size of one autograd graph, in multiples of `tile_cells`. More rows are recomputed chunk by chunk in the backward
# pass. On a CPU a chunk's tensors must exceed 32 MiB: glibc keeps smaller blocks when they are freed, so memory would
# grow with the rows after all.
_GRAPH_TILES_CPU, _GRAPH_TILES_GPU = 9, 2
_FEW_INCOMPLETE_ROWS = 16


class ScoringState(MixtureState):
    """A mixture's parameters, and the choice of how to compute a score from them."""

    _snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in nn.Module.__getstate__(self).items() if name != "_snapshot"}

    def _current(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.matches(self):
            snapshot = self._snapshot = Snapshot(self)
        return snapshot

    def _learning(self) -> bool:
        """Whether autograd is on and some parameter requires a gradient."""
        steps = (step for part in filter(None, self._modules.values()) for step in part._parameters.values())
        return torch.is_grad_enabled() and any(step is not None and step.requires_grad for step in steps)

    def _evaluate(self, measure: Measure, x: Any, trains: bool | None) -> Any:
        """Apply `measure` to the rows x.

        The result is differentiable if x requires a gradient, or if `trains` is true and the parameters do. With
        `trains=None`, as for labels, it never is.
        """
        rows, leading = flattened(x)
        if leading:
            values = self._evaluate(measure, rows, trains)
            return values.reshape(*leading, *values.shape[1:])
        if is_traced():
            return _of_module(measure, self, x, traced=True)
        if not isinstance(x, Tensor):
            return like_input(_without_graph(self._current(), measure, x), x)
        if trains is not None and torch.is_grad_enabled() and x.requires_grad:
            if self._learning():
                return _of_module(measure, self, x)
            snapshot = self._current()
            dtype = _precision(self.mean_part.coordinates)
            return with_graph(measure, snapshot.parameters, snapshot.background, snapshot.transform, x, dtype)
        needs_graph = trains and self._learning()
        if needs_graph and (self.training or not deferred.can_defer(self, x)):
            return _of_module(measure, self, x)
        values = _like_tensor(_without_graph(self._current(), measure, x), x)
        if not needs_graph:
            return values
        formula = partial(_of_module, measure, x=x.clone())  # the caller may reuse x
        return deferred.with_gradient(values, self, formula)


def is_traced() -> bool:
    """Whether code cannot branch on values. torch has no public test for being inside torch.func."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def flattened(x: Any) -> tuple[Any, tuple[int, ...]]:
    """Rows (..., d) as a table, and their leading dimensions. Any other input stays as it is, and has none."""
    if not isinstance(x, Tensor | np.ndarray) or x.ndim <= 2:
        return x, ()
    return x.reshape(-1, x.shape[-1]), tuple(x.shape[:-1])


def _of_module(measure: Measure, state: MixtureState, x: Tensor, traced: bool = False) -> Tensor:
    p, dtype = state._scoring_parameters(), _precision(state.mean_part.coordinates)
    return with_graph(measure, p, state.working_background(), state.transform, x, dtype, traced)


def with_graph(
    measure: Measure,
    p: Parameters,
    background: Background | None,
    transform: Transform,
    x: Tensor,
    dtype: torch.dtype = torch.float64,
    traced: bool = False,
) -> Tensor:
    """`measure` by a plain formula under autograd."""
    rows = as_rows(x, None, transform.width).to(p.mean.device)
    dtype = _precision(rows) if dtype == torch.float32 else torch.float64
    formula = differentiable.centred(p) if traced else differentiable.fastest(p, dtype, len(rows))
    offset = constant_offset(transform)
    measures = Measures(p, background, transform, formula.dtype, offset, None, formula.squared_distances, traced)
    if traced or len(rows) <= (size := _graph_rows(p, formula, rows)):
        return _like_tensor(measure(measures, rows), x)
    rows = rows.clone() if rows.is_inference() else rows  # which autograd could not keep
    recomputed = partial(checkpoint, measure, use_reentrant=False, preserve_rng_state=False, determinism_check="none")
    return torch.cat([_like_tensor(recomputed(measures, part), x) for part in rows.split(size)])


def _graph_rows(p: Parameters, formula: differentiable.Formula, rows: Tensor) -> int:
    """The most rows that one graph may hold."""
    cells = (_GRAPH_TILES_CPU if rows.is_cpu else _GRAPH_TILES_GPU) * tile_cells(rows.device)
    if len(rows) > _FEW_INCOMPLETE_ROWS and rows.detach().sum().isnan():
        return max(cells // cells_per_row(p, int(rows.isnan().sum(1).max())), _FEW_INCOMPLETE_ROWS)
    return max(cells * (8 // formula.dtype.itemsize) // formula.cells_per_row, FEW_ROWS)


def _without_graph(snapshot: Snapshot, measure: Measure, x: Any) -> Tensor:
    names, width = snapshot.transform.names, snapshot.transform.width
    if not is_stream(x):
        return _fast(snapshot, measure, as_table(x, names, width))
    if not (values := [_fast(snapshot, measure, batch).cpu() for batch in batches(x, names, width)]):
        raise ValueError("x gave no batches. Check that it has rows, and that it was not used up.")
    return torch.cat(values)


def _fast(snapshot: Snapshot, measure: Measure, table: Any) -> Tensor:
    device = snapshot.device
    dtype = torch.float64 if snapshot.dtype == torch.float64 else _precision(as_tensor(table[:1]))
    measures, size = snapshot.fast(dtype)
    values = _in_chunks(lambda rows: measure(measures, as_tensor(rows).detach().to(device)), table, size)
    return values.to(dtype) if values.dtype == torch.float64 != dtype else values


def _in_chunks(measured: Callable[[Any], Tensor], table: Any, size: int) -> Tensor:
    """The results for `size` rows at a time, joined without holding them twice."""
    n = table.shape[0]
    if n <= size:
        return measured(table).contiguous()
    first = measured(table[:size])
    device = working_device(table.device) if isinstance(table, Tensor) else CPU
    joined = first.new_empty(n, *first.shape[1:], device=device)
    joined[:size] = first
    for start in range(size, n, size):
        joined[start : start + size] = measured(table[start : start + size])
    return joined


def _precision(x: Tensor) -> torch.dtype:
    """float32 for floats of that size or less, else float64."""
    return torch.float32 if x.is_floating_point() and x.dtype != torch.float64 else torch.float64


def _like_tensor(values: Tensor, x: Tensor) -> Tensor:
    return returned(values.to(_precision(x)) if values.is_floating_point() else values, x.device)
