"""Running a measure over the user's rows: in chunks, and with a graph only where a gradient can be asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchgmm.core.tensors import Parameters
from torchgmm.data.arrays import as_rows, as_table, as_tensor, like_input
from torchgmm.data.streams import batches, is_stream
from torchgmm.data.transform import Transform
from torchgmm.nn.deferred import Deferred, in_chunks, recomputed
from torchgmm.nn.direct import is_scored
from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.snapshot import FEW_ROWS, Snapshot
from torchgmm.nn.state import MixtureState
from torchgmm.nn.training import TrainingStep, is_covered, make_plan
from torchgmm.passes.missing.conditional import cells_per_row
from torchgmm.passes.tiles import tile_cells

Measure = Callable[[Measures, Tensor], Tensor]

_GRAPH_TILES = 2  # a larger graph is recomputed chunk by chunk in the backward pass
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
        steps = (step for part in filter(None, self._modules.values()) for step in part._parameters.values())
        return torch.is_grad_enabled() and any(step is not None and step.requires_grad for step in steps)

    def _evaluate(self, measure: Measure, x: Any, trains: bool | None) -> Any:
        """`trains`: whether the parameters alone call for a graph; None if nothing does."""
        # torch has no public test for being inside torch.func.
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
            return _with_graph(measure, self.working_parameters(), self.transform, x, self.mean_part.step, traced=True)
        if not isinstance(x, Tensor):
            return like_input(_any_input(self._current(), measure, x), x)
        if trains is None or not (torch.is_grad_enabled() and (x.requires_grad or (trains and self._learning()))):
            return _without_graph(self._current(), measure, x)
        step = self.mean_part.step
        if not self._learning():
            snapshot = self._current()
            return _with_graph(measure, snapshot.parameters, snapshot.transform, x, step)
        if not (self.training or x.requires_grad or x.is_inference()):
            return self._deferred(measure, x)
        if trains and (values := self._training_step(measure, x, step)) is not None:
            return values
        return _with_graph(measure, self.working_parameters(), self.transform, x, step)

    def _replayable(self, measure: Measure, transform: Transform) -> tuple[dict[str, Tensor], Callable[..., Tensor]]:
        """Each part's step, and the measure as a function of the rows and those steps, for a later backward pass."""
        parts: dict[str, Any] = {n: part for n, part in self._modules.items() if part and "step" in part._parameters}
        steps = {name: part._parameters["step"] for name, part in parts.items()}
        buffers = {part: part._buffers.copy() for part in parts.values()}  # as they are now, under functional_call

        def plain(x: Tensor, *values: Tensor) -> Tensor:
            held = {part: own | {"step": value} for (part, own), value in zip(buffers.items(), values, strict=True)}
            p = self._assemble(lambda part, *inputs: torch.func.functional_call(part, held[part], inputs))
            return _with_graph(measure, p, transform, x, steps["mean_part"])

        return steps, plain

    def _deferred(self, measure: Measure, x: Tensor) -> Tensor:
        """A fitted module called outside `no_grad` will seldom see a backward pass, so it does not prepare for one."""
        snapshot = self._current()
        steps, plain = self._replayable(measure, snapshot.transform)
        return Deferred.apply(partial(_without_graph, snapshot, measure, x), plain, None, x, *steps.values())

    def _training_step(self, measure: Measure, x: Tensor, step: Tensor) -> Tensor | None:
        """Logits or log densities with written-out gradients. None for what those do not cover."""
        if torch.is_autocast_enabled(step.device.type):
            with torch.autocast(step.device.type, enabled=False):
                return self._training_step(measure, x, step)
        if not is_covered(self):
            return None
        transform = self.transform
        rows, dtype = as_rows(x, None, transform.width).to(step.device), _precision(x, step)
        if (plan := make_plan(self, transform, dtype)) is None:
            return None
        steps, plain = self._replayable(measure, transform)

        def quick(rows: Tensor, *values: Tensor) -> Tensor:
            # A copy is kept for the backward pass, so the caller may write to x.
            return TrainingStep.apply(plan, plain, list(steps), measure is Measures.log_prob, rows.clone(), *values)

        size, held = _complete_rows(self.mean_part.base), list(steps.values())
        if len(rows) > size:  # chunks keep the steps, which an optimiser may move first, and sum their gradients
            held = [step.to(torch.float64, copy=True) for step in held]
        values = _like_tensor(recomputed(quick, size, rows, *held), x)
        return values if is_scored(values.detach()) else None


def _with_graph(
    measure: Measure, p: Parameters, transform: Transform, x: Tensor, step: Tensor, traced: bool = False
) -> Tensor:
    rows = as_rows(x, None, transform.width).to(step.device)
    measures = Measures(p, transform, _precision(rows, step), constant_offset(transform), checked=not traced)

    def differentiable(rows: Tensor, *fields: Any) -> Tensor:
        with torch.autocast(step.device.type, enabled=False):
            return measure(measures._replace(parameters=Parameters(*fields)), rows)

    values = differentiable(rows, *p) if traced else recomputed(differentiable, _graph_rows(p, rows), rows, *p)
    return _like_tensor(values, x)


def _graph_rows(p: Parameters, rows: Tensor) -> int:
    if len(rows) > _FEW_INCOMPLETE_ROWS and rows.detach().sum().isnan():
        cells = _GRAPH_TILES * tile_cells(rows.device)
        return max(cells // cells_per_row(p, int(rows.isnan().sum(1).max())), _FEW_INCOMPLETE_ROWS)
    return _complete_rows(p.mean)


def _complete_rows(means: Tensor) -> int:
    return max(_GRAPH_TILES * tile_cells(means.device) // means.numel(), FEW_ROWS)


def _any_input(snapshot: Snapshot, measure: Measure, x: Any) -> Tensor:
    if not is_stream(x):
        return _without_graph(snapshot, measure, x)
    stream = batches(x, snapshot.transform.names, snapshot.transform.width)
    if not (values := [_fast(snapshot, measure, batch) for batch in stream]):
        raise ValueError("x gave no batches. Check that it has rows, and that it was not used up.")
    return torch.cat(values)


def _without_graph(snapshot: Snapshot, measure: Measure, x: Any) -> Tensor:
    values = _fast(snapshot, measure, as_table(x, snapshot.transform.names, snapshot.transform.width))
    return _like_tensor(values, x) if isinstance(x, Tensor) else values


def _fast(snapshot: Snapshot, measure: Measure, table: Any) -> Tensor:
    device = snapshot.device
    dtype = torch.float64 if snapshot.dtype == torch.float64 else _precision(as_tensor(table[:1]))
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):  # autocast leaves float64 alone
        with torch.autocast(device.type, enabled=False):
            return _fast(snapshot, measure, table)
    measures, size = snapshot.fast(dtype, table.shape[0])
    values = in_chunks(lambda rows: measure(measures, as_tensor(rows).detach().to(device)), table, size)
    return values.to(dtype) if values.dtype == torch.float64 != dtype else values


def _precision(*tensors: Tensor) -> torch.dtype:
    """float32 if all the tensors are floats of that size or less, else float64."""
    narrow = all(tensor.is_floating_point() and tensor.dtype != torch.float64 for tensor in tensors)
    return torch.float32 if narrow else torch.float64


def _like_tensor(values: Tensor, x: Tensor) -> Tensor:
    if values.dtype == x.dtype == torch.float64 and values.device == x.device:
        return values
    return values.to(x.device, _precision(x) if values.is_floating_point() else values.dtype)
