"""The one matrix product of the E-step, at full precision whatever the global settings."""

import torch
from torch import Tensor


def rounds_products(device: torch.device) -> bool:
    """Whether the program lets float32 products run in TF32 or bfloat16, which would be off by whole nats."""
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return backend.fp32_precision not in ("none", "ieee")


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """a @ b, where `b` is a matrix or a stack of them, and `a` is one matrix or as many.

    Only a float64 product is differentiable.
    """
    if a.dtype != torch.float64:
        # Autocast leaves an operation with `out` alone.
        out = a.new_empty(*b.shape[:-2], a.shape[-2], b.shape[-1]) if out is None else out
        if rounds_products(a.device):
            # All threads share that setting, so it cannot be switched off for one product. float64 ignores it.
            return out.copy_(product(a.double(), b.double()))
    return torch.bmm(a.expand(len(b), -1, -1), b, out=out) if b.ndim == 3 else torch.mm(a, b, out=out)
