"""`chart.rotate` and its gradient for a training step, where a QR decomposition would cost more than the densities.

The axes are rows here. Gram-Schmidt factors the transposed frame as C V, with C lower triangular and V orthonormal,
in matrix products over a block of rows at a time.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from torchgmm.passes.products import full_precision

_BLOCK = 32
_TOLERANCE = {torch.float32: 3e-6, torch.float64: 1e-12}  # on orthonormality
_MILD = 1.0  # mean squared length of a step's rows, up to which float32 is worth trying


@lru_cache(16)
def _blank(d: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The identity, and each coordinate's place in the flattened transpose of `chart.unit_lower`."""
    rows, columns = torch.tril_indices(d, d, -1, device=device)
    return torch.eye(d, dtype=dtype, device=device), columns * d + rows


def factors(step: Tensor, d: int, dtype: torch.dtype) -> list[Tensor] | None:
    """V, then for each block of C's rows the part before the diagonal, if any, and the inverse of the part on it.

    None if the frame is so oblique that V falls short of `dtype`'s precision.
    """
    mild = dtype == torch.float32 and torch.linalg.vector_norm(step).item() ** 2 < _MILD * len(step) * d
    for trial in (torch.float32, torch.float64) if mild else (torch.float64,):
        found = _gram_schmidt(step.to(trial), d)
        # Rows that are not orthonormal leave columns that are not of unit length.
        if all(abs(end.item() - 1) < _TOLERANCE[dtype] for end in (found[0] * found[0]).sum(1).aminmax()):
            return found if trial == dtype else [factor.to(dtype) for factor in found]
    return None


def _gram_schmidt(step: Tensor, d: int) -> list[Tensor]:
    (eye, places), blocks = _blank(d, step.dtype, step.device), []
    turn = eye.view(-1).expand(len(step), -1).index_copy(1, places, step).view(-1, d, d)
    for start in range(0, d, _BLOCK):
        size = min(_BLOCK, d - start)
        rest = rows = turn.narrow(1, start, size)
        if start:
            done = turn[:, :start]
            blocks.append(torch.bmm(rows[..., start:], done[..., start:].mT))
            rest = torch.baddbmm(rows, blocks[-1], done, alpha=-1)
        diagonal = torch.linalg.cholesky_ex(torch.bmm(rest, rest.mT))[0]
        blocks.append(torch.linalg.solve_triangular(diagonal, _blank(size, step.dtype, step.device)[0], upper=False))
        rows.copy_(torch.bmm(blocks[-1], rest))
    return [turn, *blocks]


def step_gradient(factored: Sequence[Tensor], torque: Tensor) -> Tensor:
    """The upper triangle of the transposed frame's gradient, C'⁻¹ triu(torque) V. It overwrites `Sums.torque`."""
    (turn, *blocks), d = factored, torque.shape[1]
    frame = torque.triu_()
    with full_precision(frame.device):
        for start in reversed(range(0, d, _BLOCK)):
            rows = frame[:, start : start + _BLOCK, start:]
            solved = torch.bmm(blocks.pop().mT, rows)
            rows.copy_(torch.bmm(solved, turn[:, start:, start:]))
            if start:
                frame[:, :start, start:].sub_(torch.bmm(blocks.pop().mT, solved))
    return frame.flatten(1).gather(1, _blank(d, frame.dtype, frame.device)[1].expand(len(frame), -1))
