"""Rows cut to the cache, with the feature matrices that the routes share."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from torchgmm.core.memory import buffer

LONGEST_SUM = 2**13  # rows that one product adds up before float64 takes over
CELLS = {"cpu": 2**19, "gpu": 2**25}
_SLAB_CELLS = 160_000
WIDE = 24  # columns from which transposing the rows costs more than it saves


def tile_cells(device: torch.device) -> int:
    """Numbers in one working matrix: a CPU wants them in its cache, a GPU wants few launches."""
    return CELLS["cpu" if device.type == "cpu" else "gpu"]


def slab_count(rows: int, outputs: int, inputs: int, like: Tensor) -> int:
    """How many slabs to fold `rows` into, for a product that makes `outputs` numbers from the `inputs` of each."""
    thin = like.is_cpu and outputs < inputs  # then the product is fastest from slabs that fit one core's cache
    slabs = -(-rows // (min(max(_SLAB_CELLS // inputs, 1024), LONGEST_SUM) if thin else LONGEST_SUM))
    threads = min(torch.get_num_threads(), max(rows // 64, 1)) if like.is_cpu else 1
    # Odd rows make one more tile, which a small job does not repay.
    if max(outputs, inputs) * rows * (2 if rows % threads else 4) < tile_cells(like.device):
        return slabs
    return slabs + -slabs % threads


def over_slabs(sums: Tensor) -> Tensor:
    """A matrix of sums over a tile's rows, from one for each slab if it is folded."""
    return sums if sums.ndim == 2 else sums.sum(0, dtype=torch.float64)


def n_features(d: int, full: bool) -> int:
    return (d + 1) * (d + 2) // 2 if full else 2 * d + 1


@cache
def feature_index(d: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each full feature's place in the flat (d + 1)² matrix [1, x][1, x]', and each place's feature."""
    with torch.inference_mode(False):
        pair, linear = torch.arange(d * (d + 1) // 2, device=device), torch.arange(d + 1, device=device)
        i = torch.cat([torch.zeros_like(linear), 1 + pair % d])
        j = torch.cat([linear, 1 + (pair + pair // d) % d])
        feature = torch.empty(d + 1, d + 1, dtype=torch.long, device=device)
        feature[i, j] = feature[j, i] = torch.arange(len(i), device=device)
        return i * (d + 1) + j, feature.flatten()


def _features(x: Tensor, full: bool) -> Tensor:
    *slabs, m, d = x.shape
    width = n_features(d, full)
    phi = buffer((*slabs, width, m), x.dtype, x.device)
    if d >= WIDE and not full:
        phi = phi.view(*slabs, m, width).mT
    whole = (d + 1) // 2
    one, linear, products = phi.split([1, d, width - d - 1], -2)
    one.fill_(1)
    linear[None].copy_(x.mT[None])  # a plain matrix would be transposed on one thread
    if not full:
        torch.mul(linear, linear, out=products)
        return phi
    # Each column times its next few, cyclically, gives every pair once in two operations.
    shifted = torch.cat([linear, linear[..., : whole - 1, :]], -2).unfold(-2, d, 1).mT
    torch.mul(linear[..., None, :, :], shifted, out=products[..., : whole * d, :].unflatten(-2, (whole, d)))
    if d % 2 == 0:
        torch.mul(*linear.chunk(2, -2), out=products[..., whole * d :, :])
    return phi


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
        self.kept = False  # between passes, so that its parts share its features
        self._whole = whole
        self._derived: dict[tuple[object, ...], Tensor] = {}
        self._casts: dict[torch.dtype, Tile] = {}

    def columns(self, values: Tensor, start: int = 0) -> Tensor:
        """This tile's part of `values` (k, rows), whose first column is row `start`."""
        values = values.narrow(1, self.start - start, self.size)
        return values if self.x.ndim == 2 else values.unflatten(1, self.x.shape[:2]).transpose(0, 1)

    def features(self, full: bool) -> Tensor:
        """φ (P, m): 1, x, x², and if `full` the other products of two columns."""
        return self._per_row(_features, full)

    def squared_lengths(self) -> Tensor:
        """(1, m)."""
        return self._per_row(_squared_lengths)

    def affine(self) -> Tensor:
        """(d + 2, m): 1, x and |x|², with each row's numbers side by side in memory."""
        return self._per_row(_affine)

    def _per_row(self, build: Callable[..., Tensor], *arguments: bool) -> Tensor:
        if self._whole is not None:
            return self.columns(self._whole._per_row(build, *arguments), self._whole.start)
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
