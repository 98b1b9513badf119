"""What is derived from a module's tensors, kept for as long as they stay the same."""

import torch
from torch import Tensor

from torchgmm.nn.measures import Measures, constant_offset
from torchgmm.nn.state import MixtureState
from torchgmm.passes.scoring import Scorer
from torchgmm.passes.tiles import tile_cells

FEW_ROWS = 256


def held_tensors(state: MixtureState) -> tuple[list[Tensor], list[Tensor]]:
    """Buffers and steps, without the generators of `nn.Module`, which take longer than scoring a row."""
    parts = [part for part in state._modules.values() if part is not None]
    return (
        [buffer for part in parts for buffer in part._buffers.values() if buffer is not None],
        [step for part in parts for step in part._parameters.values() if step is not None],
    )


def _versions(buffers: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in buffers]


class Snapshot:
    def __init__(self, state: MixtureState) -> None:
        self.buffers, steps = held_tensors(state)  # holding the buffers keeps their ids from being reused
        self.versions = _versions(self.buffers)
        with torch.inference_mode(False), torch.no_grad():
            self.steps = [step.clone() for step in steps]
            self.parameters, self.transform = state.working_parameters(), state.transform
        self._latest: dict[tuple[torch.dtype, int], tuple[Measures, int]] = {}

    def matches(self, state: MixtureState) -> bool:
        buffers, steps = held_tensors(state)
        # Steps are compared by value: writes through `.data` and fused optimisers leave the version as it was.
        return _versions(buffers) == self.versions and all(map(torch.equal, steps, self.steps))

    def fast(self, dtype: torch.dtype, rows: int) -> tuple[Measures, int]:
        """Measures by the fast routes, and their chunk size.

        The route depends on the input alone, never on earlier calls, so equal input gives equal bits.
        """
        key = dtype, max(1 << rows.bit_length(), FEW_ROWS)
        if (found := self._latest.get(key)) is None:
            p, transform = self.parameters, self.transform
            scorer = Scorer(p, *key)
            size = min(scorer.rows, max(tile_cells(p.mean.device) // transform.width, FEW_ROWS))
            found = Measures(p, transform, dtype, constant_offset(transform), scorer.complete), size
            self._latest = {key: found}
        return found
