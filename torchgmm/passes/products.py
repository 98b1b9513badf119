"""The one matrix product of the pass: at full precision whatever the global settings, by the quickest library."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

_THIN = 30  # a thinner product gains more from slabs, which it cannot take
_ONEDNN_WORK = 2**24  # multiplications; it compiles a kernel for each new shape, which small products never repay


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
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


@cache
def _onednn_serves() -> bool:
    """MKL leaves half of an AMD processor's AVX-512 unused, and oneDNN does not.

    Its product is private to torch, so it is tried first. The public way to it, a convolution, is far slower.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    a = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return _onednn(a, a.T).tolist() == [[5, 14], [14, 50]]
    except (AttributeError, RuntimeError):
        return False


def has_onednn(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and device.type == "cpu" and _onednn_serves()


def prefers_onednn(rows: int, inner: int, columns: int, like: Tensor) -> bool:
    large = rows * inner * columns >= _ONEDNN_WORK and min(rows, inner, columns) >= _THIN
    return large and has_onednn(like.dtype, like.device)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    if a.stride(0) == 1 and a.stride(1) > 1:  # it would copy such an `a` to transpose it
        return _onednn(b.T.contiguous(), a.T).T
    # Strides with gaps would send it to its slow reference code.
    weight = b.T.contiguous() if b.stride(0) == 1 else b.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, where `b` is a matrix or a stack of them, and `a` is one matrix or as many."""
    stacked = b.ndim == 3
    multiply = torch.bmm if stacked else torch.mm
    if stacked:
        a = a.expand(len(b), -1, -1)
    if a.dtype == torch.float64:
        return multiply(a, b, out=out)
    with full_precision(a.device):
        if not stacked and prefers_onednn(len(a), len(b), b.shape[1], a):
            return _onednn(a, b) if out is None else out.copy_(_onednn(a, b))
        # Autocast leaves an operation with `out` alone.
        return multiply(a, b, out=a.new_empty(*a.shape[:-1], b.shape[-1]) if out is None else out)
