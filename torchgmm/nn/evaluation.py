"""Running a measure over the user's rows: in chunks, and with a graph only where a gradient can be asked for."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchgmm.core.tensors import Parameters
from torchgmm.data.arrays import as_rows, as_table, as_tensor, batches, is_stream, like_input
from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.state import MixtureState
from torchgmm.passes.scoring import Scorer
from torchgmm.passes.tiles import tile_cells

Measure = Callable[[Measures, Tensor], Tensor]

_GRAPH_TILES = 64  # a graph larger than this many tiles is recomputed chunk by chunk in the backward pass
_FEW_ROWS = 256


class Snapshot:
    """What is derived from a module's tensors, kept for as long as they stay the same."""

    def __init__(self, state: MixtureState) -> None:
        self.buffers, steps = _tensors(state)
        self.versions = _versions(self.buffers)
        with torch.inference_mode(False), torch.no_grad():
            self.steps = [step.clone() for step in steps]
            self.parameters, self.transform = state.working_parameters(), state.transform
            self.offset = constant_offset(self.transform)
        self.scorers: dict[tuple[torch.dtype, int], Scorer] = {}

    def matches(self, state: MixtureState) -> bool:
        buffers, steps = _tensors(state)
        # Steps are compared by value: writes through `.data` and fused optimisers leave the version as it was.
        return _versions(buffers) == self.versions and all(map(torch.equal, steps, self.steps))

    def scorer(self, dtype: torch.dtype, rows: int) -> Scorer:
        """The route depends on the input alone, never on earlier calls, so equal input gives equal bits."""
        key = dtype, max(1 << rows.bit_length(), _FEW_ROWS)
        if (scorer := self.scorers.get(key)) is None:
            scorer = Scorer(self.parameters, *key)
            self.scorers = {key: scorer}
        return scorer


def _tensors(state: MixtureState) -> tuple[list[Tensor], list[Tensor]]:
    """Buffers and steps, without the generators of `nn.Module`, which take longer than scoring a row."""
    parts = [part for part in state._modules.values() if part is not None]
    return (
        [buffer for part in parts for buffer in part._buffers.values() if buffer is not None],
        [step for part in parts for step in part._parameters.values() if step is not None],
    )


def _versions(buffers: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]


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
        return torch.is_grad_enabled() and any(step.requires_grad for step in _tensors(self)[1])

    def _evaluate(self, measure: Measure, x: Any, trains: bool | None) -> Any:
        """`trains`: whether the parameters alone call for a graph; None if nothing does."""
        if torch.compiler.is_compiling():
            return self._traced(measure, x)
        graph = (
            trains is not None
            and isinstance(x, Tensor)
            and torch.is_grad_enabled()
            and (x.requires_grad or (trains and self._learning()))
        )
        step = self.mean_part.step
        if torch.is_autocast_enabled(step.device.type):
            with torch.autocast(step.device.type, enabled=False):
                return self._evaluate(measure, x, trains)
        if graph:
            return _like_tensor(self._with_graph(measure, x, step), x)
        snapshot = self._current()
        if not isinstance(x, Tensor) and is_stream(x):
            stream = batches(x, snapshot.transform.names, snapshot.transform.width)
            values = [_without_graph(snapshot, measure, batch, step) for batch in stream]
            if not values:
                raise ValueError("x gave no batches. Check that it has rows, and that it was not used up.")
            return like_input(torch.cat(values), x)
        result = _without_graph(snapshot, measure, x, step)
        return _like_tensor(result, x) if isinstance(x, Tensor) else like_input(result, x)

    def _traced(self, measure: Measure, x: Tensor) -> Tensor:
        transform = self.transform
        rows = x[:, None] if x.ndim == 1 else x
        if rows.ndim != 2 or rows.shape[1] != transform.width:
            raise ValueError(f"x has the wrong shape for this mixture. Give (n, {transform.width}) rows.")
        with torch.autocast(x.device.type, enabled=False):
            dtype = _precision(x, self.mean_part.step)
            measures = Measures(self.working_parameters(), transform, dtype, constant_offset(transform))
            return _like_tensor(measure(measures, rows), x)

    def _with_graph(self, measure: Measure, x: Tensor, step: Tensor) -> Tensor:
        p = self.working_parameters() if self._learning() else self._current().parameters
        transform = self.transform
        rows = as_rows(x, transform.names, transform.width).to(step.device)
        measures = Measures(p, transform, _precision(rows, step), constant_offset(transform))
        size = _rows_within(_GRAPH_TILES, p)
        if len(rows) <= size:
            return measure(measures, rows)
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([checkpoint(measure, measures, chunk, **options) for chunk in rows.split(size)])


def _without_graph(snapshot: Snapshot, measure: Measure, x: Any, step: Tensor) -> Tensor:
    p, transform = snapshot.parameters, snapshot.transform
    table, device = as_table(x, transform.names, transform.width), step.device
    n, dtype = table.shape[0], torch.float64
    if step.dtype != torch.float64:
        dtype = _precision(as_tensor(table[:1]))
    if measure is Measures.distances:
        scorer, size = None, _rows_within(4, p)
    else:
        scorer = snapshot.scorer(dtype, n)
        size = scorer.rows
    measures = Measures(p, transform, dtype, snapshot.offset, scorer)
    size = min(size, max(tile_cells(device) // transform.width, _FEW_ROWS))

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


def _rows_within(tiles: int, p: Parameters) -> int:
    """How many rows keep the reference's (K, rows, d) offsets within so many tiles."""
    return max(tiles * tile_cells(p.mean.device) // p.mean.numel(), _FEW_ROWS)


def _precision(*tensors: Tensor) -> torch.dtype:
    """float32 if all the tensors are floats of that size or less, else float64."""
    narrow = all(tensor.is_floating_point() and tensor.dtype != torch.float64 for tensor in tensors)
    return torch.float32 if narrow else torch.float64


def _like_tensor(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.device, _precision(x) if values.is_floating_point() else values.dtype)
