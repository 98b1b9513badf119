"""Two ways to add up a pass's moments from responsibilities r (C, m)."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Segments
from torchgmm.core.linalg import low_rank_factor
from torchgmm.core.tensors import Statistics
from torchgmm.passes.products import product
from torchgmm.passes.tiles import Tile, feature_index, n_features, tile_cells

_NEGLIGIBLE = {torch.float32: 1e-8, torch.float64: 1e-13}
_EMPTY = 1e-300  # keeps the mean of an empty component finite


class Moments(Protocol):
    sums: Tensor  # float64, additive over tiles and ranks

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        """`r` already includes the rows' `weight`."""

    def statistics(self) -> Statistics: ...


def _centred(mass: Tensor, first: Tensor, second: Tensor) -> Statistics:
    mean = first / mass.clamp_min(_EMPTY)[:, None]
    if second.ndim == 2:
        return Statistics(mass, mean, torch.addcmul(second, mean, first, value=-1))
    return Statistics(mass, mean, torch.addcmul(second, mean[:, :, None], first[:, None], value=-1))


class FeatureMoments:
    """Σ r φ(x): one matrix product for the whole grid."""

    def __init__(self, origin: Tensor, cross: bool) -> None:
        self.d, self.cross = origin.shape[1], cross
        self.sums = origin.new_zeros(n_features(self.d, cross), len(origin))

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        sums = product(tile.features(self.cross), r.mT)
        self.sums += sums if sums.ndim == 2 else sums.sum(0, dtype=torch.float64)

    def statistics(self) -> Statistics:
        d, sums = self.d, self.sums
        mass, first = sums[0], sums[1 : d + 1]
        mean = first / mass.clamp_min(_EMPTY)
        if self.cross:
            second = sums.index_select(0, feature_index(d, sums.device)[1]).view(d + 1, d + 1, -1)[1:, 1:]
            scatter = second.addcmul_(mean[:, None], first, value=-1).permute(2, 0, 1)
        else:
            scatter = torch.addcmul(sums[d + 1 :], mean, first, value=-1).T
        return Statistics(mass, mean.T.contiguous(), scatter.contiguous())


class ListedMoments:
    """Moments about each component's own `origin`, over only the rows where its r is not negligible.

    With `probes` (C, d, r), the scatter is known through its trace and its product with them.
    """

    def __init__(self, origin: Tensor, cross: bool, probes: Tensor | None = None) -> None:
        c, d = origin.shape
        self.origin, self.cross, self.probes = origin, cross, probes
        self.sizes = [1, d, d * probes.shape[2] + 1 if probes is not None else d * d if cross else d]
        self.sums = origin.new_zeros(c, sum(self.sizes))

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        x, d = tile.x, tile.x.shape[1]
        owners, rows, roots = _pack(r, r > _NEGLIGIBLE[r.dtype] * (1 if weight is None else weight), d)
        origin = self.origin.to(x.dtype)
        self.origin = origin.double()  # the point that was really subtracted
        step = max(2 * tile_cells(x.device) // max(rows.shape[1] * d, self.sums.shape[1]), 2)
        for first in range(0, len(owners), step):
            owner, root = owners[first : first + step], roots[first : first + step]
            runs = Segments(np.bincount(owner - owner[0]), x.device)
            span = slice(int(owner[0]), int(owner[-1]) + 1)
            z = x.index_select(0, rows[first : first + step].flatten()).view(*root.shape, d)
            z.sub_(runs.spread(origin[span])[:, None]).mul_(root[:, :, None])
            parts = [root.square().sum(1, keepdim=True), torch.bmm(root[:, None], z)[:, 0]]
            if self.probes is not None:
                along = torch.bmm(z, runs.spread(self.probes[span].to(x.dtype)))
                parts += [torch.bmm(along.mT, z).flatten(1), z.square_().sum((1, 2))[:, None]]
            else:
                parts.append(torch.bmm(z.mT, z).flatten(1) if self.cross else z.square_().sum(1))
            self.sums[span] += runs.total(torch.cat(parts, 1))

    def statistics(self) -> Statistics:
        c, d = self.origin.shape
        mass, first, second = self.sums.split(self.sizes, 1)
        mass = mass[:, 0]
        if self.probes is None:
            about = _centred(mass, first, second.view(c, d, d) if self.cross else second)
            return about._replace(mean=about.mean + self.origin)
        shift = first / mass.clamp_min(_EMPTY)[:, None]
        along = second[:, :-1].view(c, -1, d).mT - shift[:, :, None] * torch.bmm(first[:, None], self.probes)
        trace = second[:, -1] - (shift * first).sum(1)
        return Statistics(mass, self.origin + shift, low_rank_factor(along, self.probes), trace)


def _pack(r: Tensor, listed: Tensor, d: int) -> tuple[np.ndarray, Tensor, Tensor]:
    """Lay the listed cells out in equal blocks of one component each: its owner, its rows, and √r (0 as padding)."""
    c, m = r.shape
    cells = listed.flatten().nonzero()[:, 0]
    bounds = torch.searchsorted(cells, torch.arange(c + 1, device=r.device) * m).cpu().numpy()
    counts = np.diff(bounds)
    size = int(np.clip(len(cells) // (6 * c), max(16, d // 2), 1024))
    blocks = Segments(-(-counts // size), r.device)
    owner = blocks.owner
    starts = bounds[owner] + (np.arange(len(owner)) - blocks.bounds[owner]) * size
    places = blocks.tensor(starts)[:, None] + torch.arange(size, device=r.device)
    ends = blocks.tensor(bounds[owner + 1])[:, None]
    chosen = cells.take(torch.minimum(places, ends - 1))
    return owner, chosen - blocks.index[:, None] * m, r.take(chosen).sqrt_().mul_(places < ends)
