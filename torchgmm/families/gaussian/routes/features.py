"""φ(x) = (1, x, products of two columns). A Gaussian's log density and its statistics are both linear in it."""

from functools import cache

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.memory import buffer
from torchgmm.em.tiles import Tile


def n_features(d: int, full: bool) -> int:
    return (d + 1) * (d + 2) // 2 if full else 2 * d + 1


@cache
def feature_index(d: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each feature's place in the flat (d + 1)² matrix [1, x][1, x]', and each place's feature."""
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
    if d >= hardware.TRANSPOSE_BELOW and not full:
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


def features(tile: Tile, full: bool) -> Tensor:
    """(P, m): 1, x, x², and if `full` the other products of two columns."""
    return tile.per_row(_features, full)
