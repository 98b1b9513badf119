"""Rows cut to the cache, with what several accumulators derive from them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.memory import buffer


def tile_cells(device: torch.device) -> int:
    """Numbers in one working matrix: a CPU wants them in its cache, a GPU wants few launches."""
    return hardware.TILE_CELLS["cpu" if device.type == "cpu" else "gpu"]


def slab_count(rows: int, outputs: int, inputs: int, like: Tensor) -> int:
    """How many slabs to fold `rows` into, for a product that makes `outputs` numbers from the `inputs` of each."""
    thin = like.is_cpu and outputs < inputs  # then the product is fastest from slabs that fit one core's cache
    slabs = -(
        -rows // (min(max(hardware.SLAB_CELLS // inputs, 1024), hardware.LONGEST_SUM) if thin else hardware.LONGEST_SUM)
    )
    threads = min(torch.get_num_threads(), max(rows // 64, 1)) if like.is_cpu else 1
    # Odd rows make one more tile, which a small job does not repay.
    if max(outputs, inputs) * rows * (2 if rows % threads else 4) < tile_cells(like.device):
        return slabs
    return slabs + -slabs % threads


def over_slabs(sums: Tensor) -> Tensor:
    """A matrix of sums over a tile's rows, from one for each slab if it is folded."""
    return sums if sums.ndim == 2 else sums.sum(0, dtype=torch.float64)


def _squared_lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square_().unsqueeze(-2)


def _affine(x: Tensor) -> Tensor:
    whole = buffer((*x.shape[:-1], x.shape[-1] + 2), x.dtype, x.device)
    return torch.cat([torch.ones_like(x[..., :1]), x, _squared_lengths(x).mT], -1, out=whole).mT


class Tile:
    """Consecutive rows `x` (m, d), their weights, and the offset of the first.

    A tile may be folded into equal slabs, (S, m, d), and then all that is made from it has that first axis. On a CPU,
    each thread then stays with one slab through every operation, in its own cache. On a GPU, slabs give a product
    over many rows enough blocks to fill the device.
    """

    def __init__(self, x: Tensor, weight: Tensor | None = None, start: int = 0, whole: "Tile | None" = None) -> None:
        self.x, self.weight, self.start, self.size = x, weight, start, x.shape[:-1].numel()
        self.kept = False  # between E-steps, so that its parts share its features
        self._whole = whole
        self._derived: dict[tuple[object, ...], Tensor] = {}
        self._casts: dict[torch.dtype, Tile] = {}

    def columns(self, values: Tensor, start: int = 0) -> Tensor:
        """This tile's part of `values` (k, rows), whose first column is row `start`."""
        values = values.narrow(1, self.start - start, self.size)
        return values if self.x.ndim == 2 else values.unflatten(1, self.x.shape[:2]).transpose(0, 1)

    def squared_lengths(self) -> Tensor:
        """(1, m)."""
        return self.per_row(_squared_lengths)

    def affine(self) -> Tensor:
        """(d + 2, m): 1, x and |x|², with each row's numbers side by side in memory."""
        return self.per_row(_affine)

    def per_row(self, build: Callable[..., Tensor], *arguments: bool) -> Tensor:
        """`build(x, *arguments)`, which has a column for each row. It is made once, however many ask for it."""
        if self._whole is not None:
            return self.columns(self._whole.per_row(build, *arguments), self._whole.start)
        if (key := (build, *arguments)) not in self._derived:
            self._derived[key] = build(self.x, *arguments)
        return self._derived[key]

    def to(self, dtype: torch.dtype) -> "Tile":
        if dtype == self.x.dtype:
            return self
        if dtype not in self._casts:
            cast = Tile(self.x.to(dtype), None if self.weight is None else self.weight.to(dtype), self.start)
            cast.kept, self._casts[dtype] = self.kept, cast
        return self._casts[dtype]

    def _part(self, first: int, *shape: int) -> "Tile":
        part = slice(first, first + torch.Size(shape).numel())
        weight = None if self.weight is None else self.weight[part].view(shape)
        return Tile(self.x[part].view(*shape, -1), weight, self.start + first, self if self.kept else None)

    def split(self, rows: int, slabs: int = 1) -> Iterator["Tile"]:
        """Nearly equal tiles of about `rows` at most, in `slabs` each, and then any odd rows."""
        if self.size <= rows and slabs == 1:
            yield self
            return
        step = -(-self.size // -(-self.size // rows))
        step += -step % (16 * slabs)  # whole SIMD vectors
        folded = self.size - (self.size % (16 * slabs) if self.size % slabs else 0)
        for first in range(0, folded, step):
            size = min(step, folded - first)
            yield self._part(first, size) if slabs == 1 else self._part(first, slabs, size // slabs)
        if folded < self.size:
            yield self._part(folded, self.size - folded)
