"""Densities and moments of full covariances without φ(x), for many columns or few components."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.products import product
from torchgmm.em.tiles import Tile, over_slabs, slab_count, tile_cells
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.densities import HALF, LOG2_E, affine_root
from torchgmm.families.gaussian.routes.moments import ListedMoments, non_negligible


def whitening(p: Parameters, triangular: bool) -> Tensor:
    """(C, d + 1, d): [1, x] times this has the squared length that x takes off the base-2 log density."""
    assert p.axes is not None
    root = p.axes * (HALF / p.variance).sqrt()[:, None]
    if triangular and root.tril(-1).any():
        root = torch.linalg.qr(root.mT.flip(2), mode="r")[1].mT.flip(1, 2)
    return affine_root(p, root)


def _band_width(d: int, device: torch.device) -> int:
    """Narrow bands skip more zeros, and wide ones make for faster products."""
    on_cpu = 32 if d > 192 else 16 if d > 80 else 8
    widest = on_cpu if device.type == "cpu" else 128
    return -(-d // -(-d // widest))


def affine_parts(tile: Tile, outputs: int) -> Iterator[tuple[Tile, Tensor]]:
    """Parts of a tile, for which `outputs` numbers a row fit in the cache, each with its rows as columns [1, x]."""
    x, d = tile.x, tile.x.shape[1]
    rows = min(max(tile_cells(x.device) * 8 // x.itemsize // max(outputs, d // 4), 256), tile.size)
    for part in tile.split(rows, slab_count(rows, outputs, d, x)):
        z = x.new_empty(*part.x.shape[:-2], d + 1, part.x.shape[-2])
        z[..., 0, :], z[..., 1:, :] = 1, part.x.mT
        yield part, z


class WhitenedDensity:
    """One product for each band of the factors' columns, which leaves out the zeros below that band."""

    def __init__(self, p: Parameters, dtype: torch.dtype, n_rows: int) -> None:
        d = p.mean.shape[1]
        width = _band_width(d, p.mean.device) if n_rows >= 16 * d else d
        root = whitening(p, triangular=width < d)
        self.bands = [
            root[:, : 1 + j + width, j : j + width].mT.to(dtype, copy=True, memory_format=torch.contiguous_format)
            for j in range(0, d, width)
        ]
        self.peak = (reference.log_normaliser(p) * LOG2_E).to(dtype)[:, None]

    def __call__(self, tile: Tile, out: Tensor) -> None:
        c, width, _ = self.bands[0].shape
        for part, z in affine_parts(tile, c * width):
            products = (
                product(band.flatten(0, 1), z[..., : band.shape[2], :]).unflatten(-2, (c, -1)) for band in self.bands
            )
            squares = next(products).square_()
            for y in products:
                squares[..., : y.shape[-2], :].addcmul_(y, y)
            torch.sub(self.peak, squares.sum(-2), out=part.columns(out, tile.start))


class WhitenedMoments(ListedMoments):
    """Scatters from lists of rows, or from products over all rows where clusters overlap or columns are few."""

    def __init__(self, origin: Tensor, dtype: torch.dtype, full: bool = True) -> None:
        super().__init__(origin, full, dtype=dtype)

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        d = tile.x.shape[1]
        if (
            d > hardware.LISTS_FROM
            and (listed := non_negligible(r, weight)).count_nonzero() < min(d / 60, 0.4) * r.numel()
        ):
            self._add_listed(tile.x, r, listed)
            return
        first, second = self._over_all_rows(tile, r)
        self.sums += torch.cat([r.sum(1, keepdim=True, dtype=torch.float64), first, second.flatten(1)], 1)

    def _over_all_rows(self, tile: Tile, r: Tensor) -> tuple[Tensor, Tensor]:
        """Centring one side of the product loses half the digits, as whitening does."""
        origin = self.rounded
        (c, d), width = origin.shape, _band_width(origin.shape[1], r.device)
        lower = self.sums.new_zeros(c, d, d + 1)
        for part, z in affine_parts(tile, c * width):
            share = part.columns(r, tile.start).unsqueeze(-2)
            for j in range(0, d, width):
                band = slice(j, j + width)
                left = torch.sub(z[..., None, 1:, :][..., band, :], origin[:, band, None]).mul_(share)
                sums = product(left.flatten(-3, -2), z[..., : 1 + j + width, :].mT)
                lower[:, band, : 1 + j + width] += over_slabs(sums).unflatten(0, (c, -1))
        first = lower[:, :, 0]
        second = torch.addcmul(lower[:, :, 1:], first[:, :, None], self.origin[:, None], value=-1).tril_()
        return first, second + second.tril(-1).mT
