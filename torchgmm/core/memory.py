"""How much memory a job may use, and the quickest way to get it."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import psutil
import torch
from torch import Tensor

_HUGE_PAGE = 2**21


def buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but NumPy asks for huge pages: first touching small ones can cost more than the work on them."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = torch.from_numpy(np.empty(size + _HUGE_PAGE, np.uint8))
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size].view(dtype).view(shape)


@cache
def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def working_budget(device: torch.device) -> int:
    """Bytes for one slice of a grid. It is fixed, so that every rank slices alike, whatever its load."""
    return 2**30 if device.type == "cpu" else 2**32


def require_memory(needed: int, device: torch.device, d: int, remedy: str) -> None:
    """Refuse, before it starts, a job that cannot fit."""
    if needed > (available := total_memory(device)):
        raise ValueError(
            f"These models need about {needed / 1e9:,.0f} GB on {d:,} columns, and {device} has "
            f"{available / 1e9:,.0f} GB. Use {remedy}, fewer components, or reduce= to fewer columns."
        )
