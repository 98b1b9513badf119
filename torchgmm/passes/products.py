"""The one matrix product of the pass: at full precision whatever the global settings, by the quickest library."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# MKL leaves half of an AMD processor's AVX-512 unused. oneDNN does not, but has only float32.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_WORK = 2**21  # multiplications; it compiles a kernel for each new shape, which small products never repay


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """TF32 or bfloat16, which a program may have allowed for its networks, would be off by whole nats."""
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    allowed = backend.fp32_precision
    if allowed in ("none", "ieee"):
        yield
        return
    backend.fp32_precision = "none"
    inherited = backend.fp32_precision == allowed
    backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        backend.fp32_precision = "none" if inherited else allowed


def prefers_onednn(rows: int, inner: int, columns: int, dtype: torch.dtype, device: torch.device) -> bool:
    large = rows * inner * columns >= _ONEDNN_WORK and min(inner, columns) >= 32
    return large and _ONEDNN and dtype == torch.float32 and device.type == "cpu"


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    # Strides that are neither row- nor column-major would send it to its slow reference code.
    weight = b.T if b.T.is_contiguous() else b.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, where `b` is a matrix or a stack of them, and `a` is one matrix or as many."""
    stacked = b.ndim == 3
    multiply = torch.bmm if stacked else torch.mm
    if stacked:
        a = a.expand(len(b), -1, -1)
    if a.dtype == torch.float64:
        return multiply(a, b, out=out)
    with _full_precision(a.device):
        onednn = prefers_onednn(a.shape[-2], a.shape[-1], b.shape[-1], a.dtype, a.device)
        if onednn and not stacked:
            return _onednn(a, b) if out is None else out.copy_(_onednn(a, b))
        if onednn:
            return torch.stack([_onednn(*pair) for pair in zip(a, b, strict=True)], out=out)
        # Autocast leaves an operation with `out` alone.
        return multiply(a, b, out=a.new_empty(*a.shape[:-1], b.shape[-1]) if out is None else out)
