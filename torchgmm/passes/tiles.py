"""Rows cut to the cache, with the feature matrices that the routes share."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor


def tile_cells(device: torch.device) -> int:
    """Numbers in one working matrix: a CPU wants them in its cache, a GPU wants few launches."""
    return 2**19 if device.type == "cpu" else 2**27


def n_features(d: int, cross: bool) -> int:
    return (d + 1) * (d + 2) // 2 if cross else 2 * d + 1


@cache
def feature_index(d: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each cross feature's place in the flat (d + 1)² matrix [1, x][1, x]', and each place's feature."""
    i, j = torch.triu_indices(d + 1, d + 1, device=device)
    feature = torch.empty(d + 1, d + 1, dtype=torch.long, device=device)
    feature[i, j] = feature[j, i] = torch.arange(len(i), device=device)
    return i * (d + 1) + j, feature.flatten()


def _features(x: Tensor, cross: bool) -> Tensor:
    m, d = x.shape
    phi = x.new_empty(n_features(d, cross), m)
    phi[0] = 1
    linear = phi[1 : d + 1].copy_(x.T)
    if not cross:
        torch.mul(linear, linear, out=phi[d + 1 :])
        return phi
    for j, products in enumerate(phi[d + 1 :].split(list(range(d, 0, -1)))):
        torch.mul(linear[j:], linear[j], out=products)
    return phi


class Tile:
    """Consecutive rows `x` (m, d), their weights, and the offset of the first."""

    def __init__(self, x: Tensor, weight: Tensor | None = None, start: int = 0, whole: "Tile | None" = None) -> None:
        self.x, self.weight, self.start, self.size = x, weight, start, x.shape[0]
        self._whole = whole
        self._features: dict[bool, Tensor] = {}
        self._casts: dict[torch.dtype, Tile] = {}

    def features(self, cross: bool) -> Tensor:
        """φ (P, m): 1, x, then the upper triangle of xx' if `cross`, or else x²."""
        if self._whole is not None:
            return self._whole.features(cross).narrow(1, self.start - self._whole.start, self.size)
        if cross not in self._features:
            self._features[cross] = _features(self.x, cross)
        return self._features[cross]

    def to(self, dtype: torch.dtype) -> "Tile":
        if dtype == self.x.dtype:
            return self
        if dtype not in self._casts:
            self._casts[dtype] = Tile(
                self.x.to(dtype), None if self.weight is None else self.weight.to(dtype), self.start
            )
        return self._casts[dtype]

    def split(self, rows: int) -> Iterator["Tile"]:
        """Nearly equal tiles of about `rows` at most, which share this one's features."""
        if self.size <= rows:
            yield self
            return
        step = -(-self.size // -(-self.size // rows))
        step += -step % 16  # whole SIMD vectors
        for first in range(0, self.size, step):
            part = slice(first, first + step)
            yield Tile(self.x[part], None if self.weight is None else self.weight[part], self.start + first, self)
