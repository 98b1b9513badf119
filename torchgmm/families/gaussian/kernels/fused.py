"""The kernels as a density, a softmax and moments. Importing this loads Triton."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from torchgmm.core.layout import Layout
from torchgmm.em.softmax import Softmax
from torchgmm.em.tiles import Tile
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.kernels import programs
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.densities import LOG2_E
from torchgmm.families.gaussian.routes.moments import ListedMoments, non_negligible
from torchgmm.families.gaussian.routes.whitened import whitening

SOFTMAX_BLOCKS: dict[str, Any] = {"BK": 8, "BN": 256}
_PROGRAMS = 2048  # enough to fill a GPU


def product_blocks(d: int, dtype: torch.dtype, rows: int) -> dict[str, Any]:
    columns = min(max(next_power_of_2(d), 16), 64)  # wider blocks would overflow the shared memory of smaller GPUs
    # Three TF32 products are as accurate as one in float32.
    precision = "ieee" if dtype == torch.float64 else "tf32x3"
    return {
        "D": d,
        "DOT": precision,
        "BN": rows,
        "BD": columns,
        "num_warps": 8 if columns == 64 else 4,
        "num_stages": 2,
    }


def distance_blocks(d: int, dtype: torch.dtype) -> dict[str, Any]:
    blocks = product_blocks(d, dtype, 512 // dtype.itemsize)
    return {**blocks, "GROUP": 32 if d <= blocks["BD"] else 1}  # components that share one load of the rows


def scatter_blocks(d: int, dtype: torch.dtype) -> dict[str, Any]:
    return product_blocks(d, dtype, 32)


class FusedDensity:
    """Whitened distances, without writing the whitened rows to memory."""

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        self.blocks = distance_blocks(p.mean.shape[1], dtype)
        self.roots = whitening(p, triangular=self.blocks["D"] > self.blocks["BD"]).to(dtype).contiguous()
        self.peaks = (reference.log_normaliser(p) * LOG2_E).to(dtype)

    def __call__(self, tile: Tile, out: Tensor) -> None:
        c, m = out.shape
        grid = (cdiv(m, self.blocks["BN"]) * cdiv(c, self.blocks["GROUP"]),)
        with torch.cuda.device_of(out):
            programs.distances[grid](
                tile.x.contiguous(), self.roots, self.peaks, out, m, c, out.stride(0), **self.blocks
            )


class FusedSoftmax(Softmax):
    """EM's responsibilities in one launch, whatever the numbers of components."""

    def __init__(self, layout: Layout, m: int, dtype: torch.dtype, slabs: tuple[int, ...], memory: Tensor) -> None:
        super().__init__(layout, m, dtype, slabs, memory)
        self.bounds = layout.offsets

    def assign(self, weight: Tensor | None, hard: bool, labels: Tensor | None, normalise: bool) -> Tensor:
        if hard or labels is not None:
            return super().assign(weight, hard, labels, normalise)
        (c, m), fits = self.joint.shape[-2:], len(self.bounds) - 1
        slabs = self.joint.numel() // (c * m)
        logs = self.joint.new_empty(slabs, fits, cdiv(m, SOFTMAX_BLOCKS["BN"]), 2, dtype=torch.float64)
        scale = self.joint if weight is None else weight.contiguous().expand(slabs, fits, m)
        with torch.cuda.device_of(logs):
            programs.softmax[(logs.numel() // 2,)](
                *(self.joint, self.bounds, scale, logs, m, c, fits, *scale.stride()[:2]),
                WEIGHTED=weight is not None,
                NORMALISE=normalise,
                **SOFTMAX_BLOCKS,
            )
        return logs.sum((0, 2)).T


class FusedMoments(ListedMoments):
    """Scatter matrices, from rows that are gathered straight into the products."""

    def __init__(self, origin: Tensor, dtype: torch.dtype) -> None:
        super().__init__(origin, full=True, dtype=dtype)

    def add(self, tile: Tile, r: Tensor, weight: Tensor | None) -> None:
        (c, m), blocks = r.shape, scatter_blocks(tile.x.shape[1], r.dtype)
        cells = non_negligible(r, weight).flatten().nonzero().flatten()
        bounds = torch.searchsorted(cells, torch.arange(0, (c + 1) * m, m, device=r.device))
        each_share = c * cdiv(blocks["D"], blocks["BD"]) ** 2
        shares = max(min(_PROGRAMS // each_share, len(cells) // (4 * c * blocks["BN"])), 1)
        sums = r.new_empty(c, shares, self.sums.shape[1])
        origin = self.rounded.contiguous()
        with torch.cuda.device_of(r):
            programs.scatter[(each_share * shares,)](
                tile.x.contiguous(), r, origin, cells, bounds, sums, m, shares, **blocks
            )
        self.sums += sums.sum(1, dtype=torch.float64)
