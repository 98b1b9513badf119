"""`chart.rotate` and its gradient for a training step, where a QR decomposition would cost more than the densities.

The axes are rows here. Gram-Schmidt factors the transposed frame as C V, with C lower triangular and V orthonormal,
in matrix products over a block of rows at a time.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

_BLOCK = 32
_TOLERANCE = {torch.float32: 1e-8, torch.float64: 1e-12}  # on orthonormality


@lru_cache(8)
def _blank(d: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The identity, and each coordinate's place in the flattened transpose of `chart.unit_lower`."""
    rows, columns = torch.tril_indices(d, d, -1, device=device)
    return torch.eye(d, dtype=torch.float64, device=device), columns * d + rows


def factors(step: Tensor, d: int, dtype: torch.dtype) -> list[Tensor] | None:
    """V, then each block of C's rows as its inverted diagonal part and the part before that, if there is one.

    They are found in float64. None if the frame is so oblique that V falls short of `dtype`'s precision.
    """
    (eye, places), blocks = _blank(d, step.device), []
    turn = eye.view(-1).expand(len(step), -1).index_copy(1, places, step.double()).view(-1, d, d)
    for start in range(0, d, _BLOCK):
        size = min(_BLOCK, d - start)
        rest = rows = turn.narrow(1, start, size)
        if start:
            done = turn[:, :start]
            blocks.append(torch.bmm(rows[..., start:], done[..., start:].mT))
            rest = torch.baddbmm(rows, blocks[-1], done, alpha=-1)
        diagonal = torch.linalg.cholesky_ex(torch.bmm(rest, rest.mT))[0]
        blocks.append(torch.linalg.solve_triangular(diagonal, _blank(size, step.device)[0], upper=False))
        rows.copy_(torch.bmm(blocks[-1], rest))
    # Rows that are not orthonormal leave columns that are not of unit length.
    shortest, longest = (turn * turn).sum(1).aminmax()
    if not (1 - shortest.item() < _TOLERANCE[dtype] > longest.item() - 1):
        return None
    return [factor.to(dtype) for factor in (turn, *blocks)]


def step_gradient(factored: Sequence[Tensor], torque: Tensor) -> Tensor:
    """The transposed frame's gradient is C'⁻¹ triu(torque) V, of which the step has the upper triangle."""
    (turn, *blocks), d = factored, torque.shape[1]
    frame = torque.triu_()
    for start in reversed(range(0, d, _BLOCK)):
        rows = frame[:, start : start + _BLOCK, start:]
        solved = torch.bmm(blocks.pop().mT, rows)
        rows.copy_(torch.bmm(solved, turn[:, start:, start:]))
        if start:
            frame[:, :start, start:].sub_(torch.bmm(blocks.pop().mT, solved))
    return frame.flatten(1).gather(1, _blank(d, frame.device)[1].expand(len(frame), -1))
