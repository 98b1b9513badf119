"""A cache of a module's Gaussian parameters and scorers, which holds until one of its tensors changes.

Deriving them can take a decomposition for each component, which costs far more than scoring a few rows.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.scoring import Scorer
from torchgmm.nn import moments
from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.state import MixtureState

FEW_ROWS = 256  # no chunk is smaller

Watcher = Callable[[Tensor], bool]  # whether a tensor is still the one that was watched, as it was then


def _buffer_watcher(buffer: Tensor) -> Watcher:
    if buffer.is_inference():
        return lambda now: now is buffer
    version = buffer._version
    return lambda now: now is buffer and buffer._version == version


def _step_watcher(step: Tensor) -> Watcher:
    """Parameters are compared by value, since `.data` and fused optimisers do not raise torch's version counter."""
    if not (step.is_cpu and step.is_contiguous() and step.numel()):
        copy = step.clone()
        return lambda now: now.device == copy.device and torch.equal(now, copy)
    address, raw = step.data_ptr(), step.detach().flatten().view(torch.uint8)
    memory = np.from_dlpack(raw).data  # comparing bytes is several times as quick as torch.equal
    saved = bytearray(memory)
    return lambda now: now.data_ptr() == address and saved == memory


class Snapshot:
    def __init__(self, state: MixtureState) -> None:
        self.parts = state._modules.copy()
        with torch.inference_mode(False), torch.no_grad():
            # Straight from the modules' dicts: the generators of `nn.Module` take longer than scoring a row.
            self.watched: list[tuple[Mapping[str, Any], str, Watcher]] = [
                (held, name, watcher(tensor))
                for part in filter(None, self.parts.values())
                for held, watcher in ((part._buffers, _buffer_watcher), (part._parameters, _step_watcher))
                for name, tensor in held.items()
                if tensor is not None
            ]
            self.parameters, self.transform = state.working_parameters(), state.transform
            self.background = state.working_background()
            self.offset = constant_offset(self.transform)
        self.device, self.dtype = self.parameters.mean.device, state.mean_part.coordinates.dtype
        self._scorer = cache(partial(Scorer, self.parameters, rows=sys.maxsize))  # it will see many rows

    @cached_property
    def overall(self) -> Parameters:
        with torch.inference_mode(False):
            return moments.overall(self.parameters)

    def matches(self, state: MixtureState) -> bool:
        for held, name, unchanged in self.watched:
            if name not in held or not unchanged(held[name]):
                return False
        return state._modules == self.parts

    def fast(self, dtype: torch.dtype) -> tuple[Measures, int]:
        """Measures by the fast routes, and their chunk size. One row takes the same route as many."""
        size = min(self._scorer(dtype).rows, max(tile_cells(self.device) // self.transform.width, FEW_ROWS))
        return Measures(self.parameters, self.background, self.transform, dtype, self.offset, self._scorer), size
