"""The floor: what the arithmetic of EM would cost at the hardware's measured speed."""

from typing import NamedTuple

from benchmarks.workers import timed


class Limits(NamedTuple):
    flops: float  # per second, in a large matrix product
    bandwidth: float  # bytes read per second


def describe() -> tuple[str, bool]:
    import torch

    cuda = torch.cuda.is_available()
    gpu = torch.cuda.get_device_properties(0).name if cuda else "no GPU"
    return f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads, {gpu}", cuda


def measure(dtype: str, device: str) -> Limits:
    import torch

    side, cells = (1024, 2**25) if device == "cpu" else (8192, 2**29)
    square = torch.ones(side, side, dtype=getattr(torch, dtype), device=device)
    long = square.new_ones(cells)
    product, _ = timed(lambda: (square @ square)[0, 0].item(), budget=3, most=8)
    reading, _ = timed(lambda: long.sum().item(), budget=3)
    return Limits(2 * side**3 / product, long.nbytes / reading)


def iteration_flops(n: int, d: int, k: int, model: str) -> float:
    """Two products of the rows' monomials, one for densities and one for statistics.

    A route that skips negligible responsibilities, or shares work among components, can beat this floor.
    """
    monomials = 2 * d + 1 if model.endswith("I") else (d + 1) * (d + 2) // 2
    return 4.0 * n * k * monomials
