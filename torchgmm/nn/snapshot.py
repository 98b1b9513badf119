"""What is derived from a module's tensors, kept for as long as they stay the same."""

import sys
from collections.abc import Callable
from functools import cached_property
from operator import call

import numpy as np
import torch
from torch import Tensor

from torchgmm.nn.direct import DirectScorer
from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.state import MixtureState
from torchgmm.passes.scoring import Scorer
from torchgmm.passes.tiles import tile_cells

FEW_ROWS = 256
_DIRECT_CELLS = 2**13  # rows × components × columns, up to which the plain formula is the quickest


def held_tensors(state: MixtureState) -> tuple[list[Tensor], list[Tensor]]:
    """Buffers and steps, without the generators of `nn.Module`, which take longer than scoring a row."""
    parts = [part for part in state._modules.values() if part is not None]
    return (
        [buffer for part in parts for buffer in part._buffers.values() if buffer is not None],
        [step for part in parts for step in part._parameters.values() if step is not None],
    )


def _versions(buffers: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]


def _watcher(step: Tensor) -> Callable[[Tensor], bool]:
    """Tests whether a tensor is `step` as it is now. By value: `.data` and fused optimisers bump no version."""
    if not (step.is_cpu and step.is_contiguous() and step.numel()):
        copy = step.clone()
        return lambda now: now.device == copy.device and torch.equal(now, copy)
    # Comparing bytes is several times as quick as torch.equal.
    address, memory = step.data_ptr(), np.from_dlpack(step.detach().flatten().view(torch.uint8)).data
    saved = bytearray(memory)
    return lambda now: now.data_ptr() == address and saved == memory


class Snapshot:
    def __init__(self, state: MixtureState) -> None:
        self.buffers, steps = held_tensors(state)  # holding the buffers keeps their ids from being reused
        self.versions = _versions(self.buffers)
        with torch.inference_mode(False), torch.no_grad():
            self.watchers = [_watcher(step) for step in steps]
            self.parameters, self.transform = state.working_parameters(), state.transform
            self.offset = constant_offset(self.transform)
        self.device, self.dtype = state.mean_part.step.device, state.mean_part.step.dtype
        self._direct_rows = max(_DIRECT_CELLS // self.parameters.mean.numel(), 1)
        self._routed: dict[torch.dtype, tuple[Measures, int]] = {}

    def matches(self, state: MixtureState) -> bool:
        buffers, steps = held_tensors(state)
        return _versions(buffers) == self.versions and all(map(call, self.watchers, steps))

    def fast(self, dtype: torch.dtype, rows: int) -> tuple[Measures, int]:
        """Measures by the fast routes, and their chunk size.

        The route depends on the input alone, never on earlier calls, so equal input gives equal bits.
        """
        if rows <= self._direct_rows:
            return self._direct, self._direct_rows
        if dtype not in self._routed:
            scorer = Scorer(self.parameters, dtype, sys.maxsize)  # it is kept, so any preparation pays
            size = min(scorer.rows, max(tile_cells(self.device) // self.transform.width, FEW_ROWS))
            self._routed[dtype] = Measures(self.parameters, self.transform, dtype, self.offset, scorer.complete), size
        return self._routed[dtype]

    @cached_property
    def _direct(self) -> Measures:
        return Measures(self.parameters, self.transform, torch.float64, self.offset, DirectScorer(self.parameters))
