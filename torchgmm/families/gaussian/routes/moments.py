"""Two ways to add up an E-step's moments from responsibilities r (C, m)."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchgmm.core import hardware
from torchgmm.core.layout import Segments
from torchgmm.core.linalg import low_rank_factor
from torchgmm.core.products import product
from torchgmm.em.tiles import Tile, over_slabs, tile_cells
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.families.gaussian.routes.features import feature_index, features, n_features

_NEGLIGIBLE = {torch.float32: 1e-8, torch.float64: 1e-13}
_EMPTY = 1e-300  # keeps the mean of an empty component finite


class Moments(Protocol):
    sums: Tensor  # float64, additive over tiles and ranks

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        """`r` already includes the rows' `weight`."""

    def statistics(self) -> Statistics: ...


def non_negligible(r: Tensor, weight: Tensor | None) -> Tensor:
    """Where a responsibility, which includes its row's weight, is not negligible."""
    return r > _NEGLIGIBLE[r.dtype] * (1 if weight is None else weight.unsqueeze(-2))


def centred(n_k: Tensor, first: Tensor, second: Tensor) -> Statistics:
    mean = first / n_k.clamp_min(_EMPTY)[:, None]
    if second.ndim == 2:
        return Statistics(n_k, mean, torch.addcmul(second, mean, first, value=-1))
    return Statistics(n_k, mean, torch.addcmul(second, mean[:, :, None], first[:, None], value=-1))


def _listed_product(phi: Tensor, r: Tensor, cells: Tensor) -> Tensor:
    """phi r' from the listed `cells` of r alone."""
    c, m = r.shape[-2:]
    starts = torch.searchsorted(cells, torch.arange(0, r.numel(), m, device=r.device))
    rows = cells // (c * m) * m + cells % m
    sums = embedding_bag(rows, phi.mT.flatten(0, -2), starts, mode="sum", per_sample_weights=r.take(cells))
    return sums.view(*r.shape[:-1], -1).mT


class WeightedSums:
    """phi r' for the tiles of one E-step, by the quickest product."""

    def __init__(self, origin: Tensor, may_list: bool) -> None:
        # Among many components in many columns, a row mostly belongs to few. This holds until a tile shows otherwise.
        self.sparse = may_list and origin.shape[1] >= hardware.TRANSPOSE_BELOW and len(origin) >= 48 and origin.is_cpu

    def __call__(self, phi: Tensor, r: Tensor, weight: Tensor | None) -> Tensor:
        if self.sparse:
            cells = _places(non_negligible(r, weight))
            self.sparse = 24 * len(cells) < r.numel()
        if self.sparse:
            return over_slabs(_listed_product(phi, r, cells))
        # MKL is up to twice as quick with the shorter matrix first.
        return over_slabs(product(phi, r.mT) if phi.shape[-2] < r.shape[-2] else product(r, phi.mT).mT)


class FeatureMoments:
    """Σ r φ(x): one matrix product for the whole grid."""

    def __init__(self, origin: Tensor, full: bool) -> None:
        self.d, self.full = origin.shape[1], full
        self.sums = origin.new_zeros(n_features(self.d, full), len(origin))
        self.weighted = WeightedSums(origin, may_list=not full)

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        self.sums += self.weighted(features(tile, self.full), r, weight)

    def statistics(self) -> Statistics:
        d, sums = self.d, self.sums
        n_k, first = sums[0], sums[1 : d + 1]
        mean = first / n_k.clamp_min(_EMPTY)
        if self.full:
            second = sums.index_select(0, feature_index(d, sums.device)[1]).view(d + 1, d + 1, -1)[1:, 1:]
            scatter = second.addcmul_(mean[:, None], first, value=-1).permute(2, 0, 1)
        else:
            scatter = torch.addcmul(sums[d + 1 :], mean, first, value=-1).T
        return Statistics(n_k, mean.T.contiguous(), scatter.contiguous())


class ListedMoments:
    """Moments about each component's own `origin`, over only the rows where its r is not negligible.

    With `probes` (C, d, r), the scatter is known through its trace and its product with them.
    """

    def __init__(
        self, origin: Tensor, full: bool, probes: Tensor | None = None, dtype: torch.dtype = torch.float64
    ) -> None:
        c, d = origin.shape
        self.rounded = origin.to(dtype)  # the point that is really subtracted from rows of that dtype
        self.origin, self.full, self.probes = self.rounded.double(), full, probes
        self.sizes = [1, d, d * probes.shape[2] + 1 if probes is not None else d * d if full else d]
        self.sums = origin.new_zeros(c, sum(self.sizes))

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        self._add_listed(tile.x, r, non_negligible(r, weight))

    def _add_listed(self, x: Tensor, r: Tensor, listed: Tensor) -> None:
        d, origin = x.shape[1], self.rounded
        probes = None if self.probes is None else self.probes.mT.to(x.dtype).contiguous()
        if 16 * r.numel() * d <= tile_cells(x.device):  # too few cells to repay a list
            root = r.where(listed, 0.0).sqrt_()
            self.sums += self._block_sums(x - origin[:, None], root, probes)
            return
        owners, rows, roots = pack(r, listed, d)
        step = max(2 * tile_cells(x.device) // max(rows.shape[1] * d, self.sums.shape[1]), 2)
        for first in range(0, len(owners), step):
            owner, root = owners[first : first + step], roots[first : first + step]
            runs = Segments(np.bincount(owner - owner[0]), x.device)
            span = slice(int(owner[0]), int(owner[-1]) + 1)
            z = x.index_select(0, rows[first : first + step].flatten()).view(*root.shape, d)
            own = None if probes is None else runs.spread(probes[span])
            self.sums[span] += runs.total(self._block_sums(z.sub_(runs.spread(origin[span])[:, None]), root, own))

    def _block_sums(self, z: Tensor, root: Tensor, probes: Tensor | None) -> Tensor:
        """From blocks of offsets z (B, L, d), which are overwritten, their √r (B, L), and their probes as rows."""
        z.mul_(root[:, :, None])
        n_k = root.square().sum(1, keepdim=True)
        if probes is not None:
            along = product(probes, z.mT)
            trace = torch.linalg.vector_norm(z, dim=2).square_().sum(1, keepdim=True)
            return torch.cat([n_k, product(torch.cat([root[:, None], along], 1), z).flatten(1), trace], 1)
        first = product(root[:, None], z)[:, 0]
        return torch.cat([n_k, first, *(_gram(z) if self.full else [z.square_().sum(1)])], 1)

    def statistics(self) -> Statistics:
        c, d = self.origin.shape
        n_k, first, second = self.sums.split(self.sizes, 1)
        n_k = n_k[:, 0]
        if self.probes is None:
            about = centred(n_k, first, second.view(c, d, d) if self.full else second)
            return about._replace(mean=about.mean + self.origin)
        shift = first / n_k.clamp_min(_EMPTY)[:, None]
        along = second[:, :-1].view(c, -1, d).mT - shift[:, :, None] * torch.bmm(first[:, None], self.probes)
        trace = second[:, -1] - (shift * first).sum(1)
        return Statistics(n_k, self.origin + shift, low_rank_factor(along, self.probes), trace)


def _places(listed: Tensor) -> Tensor:
    """The flat indices of the true cells. NumPy finds them several times faster."""
    return torch.from_numpy(np.flatnonzero(listed.numpy())) if listed.is_cpu else listed.flatten().nonzero()[:, 0]


def _gram(z: Tensor) -> list[Tensor]:
    """The rows of each z'z, flat and in stretches."""
    half = z.shape[2] // 2
    if half < 32 or not z.is_cpu:
        return [product(z.mT, z).flatten(1)]
    top, corner = product(z[..., :half].mT, z), product(z[..., half:].mT, z[..., half:])
    return [top.flatten(1), torch.cat([top[..., half:].mT, corner], 2).flatten(1)]


def pack(r: Tensor, listed: Tensor, d: int) -> tuple[np.ndarray, Tensor, Tensor]:
    """Lay the listed cells out in equal blocks of one component each: its owner, its rows, and √r (0 as padding)."""
    c, m = r.shape
    cells = _places(listed)
    bounds = torch.searchsorted(cells, torch.arange(c + 1, device=r.device) * m).cpu().numpy()
    counts = np.diff(bounds)
    size = int(np.clip((len(cells) / c * (24 + d / 2)) ** 0.5, 8, 1024))  # weighs padding against the cost of a block
    blocks = Segments(-(-counts // size), r.device)
    owner = blocks.owner
    starts = bounds[owner] + (np.arange(len(owner)) - blocks.bounds[owner]) * size
    places = blocks.tensor(starts)[:, None] + torch.arange(size, device=r.device)
    ends = blocks.tensor(bounds[owner + 1])[:, None]
    chosen = cells.take(torch.minimum(places, ends - 1))
    return owner, chosen - blocks.index[:, None] * m, r.take(chosen).sqrt_().mul_(places < ends)
