"""The whitened route for diagonal covariances, which need only to scale each column."""

import torch
from torch import Tensor

from torchgmm.core.products import product
from torchgmm.em.tiles import Tile, over_slabs
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.densities import HALF, LOG2_E
from torchgmm.families.gaussian.routes.whitened import WhitenedMoments, affine_parts


class ScaledDensity:
    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        scale = (HALF / p.variance).sqrt()
        self.root = torch.stack([-p.mean * scale, scale], 2).transpose(0, 1).to(dtype).contiguous()
        self.peak = (reference.log_normaliser(p) * LOG2_E).to(dtype)[:, None]

    def __call__(self, tile: Tile, out: Tensor) -> None:
        for part, z in affine_parts(tile, 2 * len(out)):
            joint, y, total = part.columns(out, tile.start), None, self.peak
            for j, root in enumerate(self.root):
                y = product(root, _pair(z, j), y)
                total = torch.addcmul(total, y, y, value=-1, out=joint)


class ScaledMoments(WhitenedMoments):
    def __init__(self, origin: Tensor, dtype: torch.dtype) -> None:
        super().__init__(origin, dtype, full=False)

    def _over_all_rows(self, tile: Tile, r: Tensor) -> tuple[Tensor, Tensor]:
        c, d = self.origin.shape
        sums = self.sums.new_zeros(d, 2, c)
        for part, z in affine_parts(tile, 2 * c):
            share, left = part.columns(r, tile.start), None
            for j, origin in enumerate(self.rounded.T):
                left = torch.sub(z[..., j + 1, None, :], origin[:, None], out=left).mul_(share)
                sums[j] += over_slabs(product(_pair(z, j), left.mT))
        first, mixed = sums.permute(1, 2, 0)
        return first, torch.addcmul(mixed, first, self.origin, value=-1)


def _pair(z: Tensor, j: int) -> Tensor:
    """1 and column j, from [1, x]."""
    return z[..., : j + 2 : j + 1, :]
