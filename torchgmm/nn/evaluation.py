"""Running a measure over the user's rows: in chunks, and with a graph only where a gradient can be asked for."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchgmm.core.tensors import Parameters
from torchgmm.data.arrays import as_rows, as_table, as_tensor, batches, is_stream, like_input
from torchgmm.data.transform import Transform
from torchgmm.nn.deferred import Deferred
from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.snapshot import FEW_ROWS, Snapshot, held_tensors
from torchgmm.nn.state import MixtureState
from torchgmm.passes.missing.conditional import cells_per_row
from torchgmm.passes.tiles import tile_cells

Measure = Callable[[Measures, Tensor], Tensor]

_GRAPH_TILES = 4  # a larger graph is recomputed chunk by chunk in the backward pass
_FEW_INCOMPLETE_ROWS = 16


class ScoringState(MixtureState):
    _snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in nn.Module.__getstate__(self).items() if name != "_snapshot"}

    def _current(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.matches(self):
            snapshot = self._snapshot = Snapshot(self)
        return snapshot

    def _learning(self) -> bool:
        return torch.is_grad_enabled() and any(step.requires_grad for step in held_tensors(self)[1])

    def _evaluate(self, measure: Measure, x: Any, trains: bool | None) -> Any:
        """`trains`: whether the parameters alone call for a graph; None if nothing does."""
        step = self.mean_part.step
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return _with_graph(measure, self.working_parameters(), self.transform, x, step, traced=True)
        if not isinstance(x, Tensor):
            return like_input(_any_input(self._current(), measure, x, step), x)
        if trains is None or not (torch.is_grad_enabled() and (x.requires_grad or (trains and self._learning()))):
            return _without_graph(self._current(), measure, x, step)
        if not self._learning():
            snapshot = self._current()
            return _with_graph(measure, snapshot.parameters, snapshot.transform, x, step)
        if self.training or x.requires_grad or x.is_inference():
            return _with_graph(measure, self.working_parameters(), self.transform, x, step)
        return self._deferred(measure, x, step)

    def _deferred(self, measure: Measure, x: Tensor, step: Tensor) -> Tensor:
        """A fitted module called outside `no_grad` will seldom see a backward pass, so it does not prepare for one."""
        snapshot = self._current()
        parts = [part for part in self._modules.values() if part is not None and part._parameters]
        buffers = [part._buffers.copy() for part in parts]  # as they are now, which matters under functional_call

        def differentiable(x: Tensor, *steps: Tensor) -> Tensor:
            held: dict[nn.Module, Any] = {
                part: own | {"step": value} for part, own, value in zip(parts, buffers, steps, strict=True)
            }
            p = self._assemble(lambda part, *inputs: torch.func.functional_call(part, held[part], inputs))
            return _with_graph(measure, p, snapshot.transform, x, step)

        fast = partial(_without_graph, snapshot, measure, x, step)
        return Deferred.apply(fast, differentiable, x, *(part._parameters["step"] for part in parts))


def _with_graph(
    measure: Measure, p: Parameters, transform: Transform, x: Tensor, step: Tensor, traced: bool = False
) -> Tensor:
    rows = as_rows(x, None, transform.width).to(step.device)
    measures = Measures(p, transform, _precision(rows, step), constant_offset(transform), checked=not traced)
    with torch.autocast(step.device.type, enabled=False):
        if traced or len(rows) <= (size := _graph_rows(p, rows)):
            return _like_tensor(measure(measures, rows), x)
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return _like_tensor(torch.cat([checkpoint(measure, measures, part, **options) for part in rows.split(size)]), x)


def _graph_rows(p: Parameters, rows: Tensor) -> int:
    cells = _GRAPH_TILES * tile_cells(rows.device)
    if len(rows) > _FEW_INCOMPLETE_ROWS and rows.detach().sum().isnan():
        return max(cells // cells_per_row(p, int(rows.isnan().sum(1).max())), _FEW_INCOMPLETE_ROWS)
    return max(cells // p.mean.numel(), FEW_ROWS)


def _any_input(snapshot: Snapshot, measure: Measure, x: Any, step: Tensor) -> Tensor:
    if not is_stream(x):
        return _without_graph(snapshot, measure, x, step)
    stream = batches(x, snapshot.transform.names, snapshot.transform.width)
    if not (values := [_chunked(snapshot, measure, batch, step) for batch in stream]):
        raise ValueError("x gave no batches. Check that it has rows, and that it was not used up.")
    return torch.cat(values)


def _without_graph(snapshot: Snapshot, measure: Measure, x: Any, step: Tensor) -> Tensor:
    values = _chunked(snapshot, measure, as_table(x, snapshot.transform.names, snapshot.transform.width), step)
    return _like_tensor(values, x) if isinstance(x, Tensor) else values


def _chunked(snapshot: Snapshot, measure: Measure, table: Any, step: Tensor) -> Tensor:
    device, n = step.device, table.shape[0]
    dtype = torch.float64 if step.dtype == torch.float64 else _precision(as_tensor(table[:1]))
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):  # autocast leaves float64 alone
        with torch.autocast(device.type, enabled=False):
            return _chunked(snapshot, measure, table, step)
    measures, size = snapshot.fast(dtype, n)

    def measured(rows: Any) -> Tensor:
        return measure(measures, as_tensor(rows).detach().to(device))

    if n <= size:
        return measured(table).contiguous()
    home = table.device if isinstance(table, Tensor) else torch.device("cpu")
    return _joined((measured(table[start : start + size]) for start in range(0, n, size)), n, home)


def _joined(chunks: Iterator[Tensor], n: int, device: torch.device) -> Tensor:
    """Like `torch.cat`, without holding the result twice."""
    first = next(chunks)
    joined, start = first.new_empty(n, *first.shape[1:], device=device), len(first)
    joined[:start] = first
    for chunk in chunks:
        joined[start : start + len(chunk)] = chunk
        start += len(chunk)
    return joined


def _precision(*tensors: Tensor) -> torch.dtype:
    """float32 if all the tensors are floats of that size or less, else float64."""
    narrow = all(tensor.is_floating_point() and tensor.dtype != torch.float64 for tensor in tensors)
    return torch.float32 if narrow else torch.float64


def _like_tensor(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.device, _precision(x) if values.is_floating_point() else values.dtype)
