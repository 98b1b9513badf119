"""Operations that ONNX lacks, which an export spells out in those that it has."""

import math

import torch
from torch import Tensor

from torchgmm.core.rotations import positive_qr

_SHIFT = 10  # from which Stirling's series is exact to 1e-12


def exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def orthonormal(frame: Tensor) -> Tensor:
    """The Gram-Schmidt axes (..., d, q) of a frame's columns."""
    if not exporting():
        return positive_qr(frame)[0]
    axes = []
    for _ in range(int(frame.shape[-1])):
        first, frame = frame[..., :1], frame[..., 1:]
        axes.append(axis := first / (first * first).sum(-2, keepdim=True).sqrt())
        frame = frame - axis * (axis * frame).sum(-2, keepdim=True)
    return torch.cat(axes, -1)


def log_gamma(z: Tensor) -> Tensor:
    """For z above 0."""
    if not exporting():
        return z.lgamma()
    steps = (z[..., None] + torch.arange(_SHIFT, dtype=z.dtype, device=z.device)).log().sum(-1)
    z = z + _SHIFT
    series = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * z**2)) / z**2) / z**2) / z
    return (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - steps
