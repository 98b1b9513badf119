"""The rows that a fit explains worst: where a rare cluster would be."""

from typing import Any

import torch
from torch import Tensor

from torchgmm.data.source import Source
from torchgmm.families.base import Family
from torchgmm.search.config import LEAST_LIKELY_ROWS, WILD_NATS


def _worst_rows(source: Source, family: Family, p: Any) -> tuple[Tensor, Tensor]:
    """The log densities and the rows, least likely first."""
    worst = source.variance.new_empty(0, 1 + source.d)
    for tile, density in family.likeliest_density(source, p):
        x, weight = tile.x, tile.weight
        if weight is not None:
            density = density.masked_fill(weight == 0, torch.inf)
        values, rows = density.topk(min(LEAST_LIKELY_ROWS, len(x)), largest=False)
        worst = torch.cat([worst, torch.cat([values[:, None], x[rows]], 1)])
        worst = worst[worst[:, 0].argsort(stable=True)[:LEAST_LIKELY_ROWS]]
    worst = source.gather(worst)
    worst = worst[worst[:, 0].argsort(stable=True)[:LEAST_LIKELY_ROWS]]
    return worst[:, 0], worst[:, 1:].nan_to_num()


def _spread_out(rows: Tensor, count: int, source: Source) -> Tensor:
    """The first row, and then each time the farthest from those chosen."""
    z = rows / source.variance.sqrt().clamp_min(1e-300)
    distances, chosen = torch.cdist(z, z), [0]
    for _ in range(min(count, len(rows)) - 1):
        chosen.append(int(distances[chosen].amin(0).argmax()))
    return rows[chosen[: len(rows)]]


def seed_rows(source: Source, family: Family, p: Any, count: int) -> Tensor:
    """Up to `count` of the least likely rows."""
    return _spread_out(_worst_rows(source, family, p)[1][: count + source.n_rows // 100], count, source)


def wild_rows(source: Source, sample: Source, family: Family, p: Any, count: int) -> Tensor:
    """Up to `count` rows that are far less likely than any in the sample to which `p` was fitted."""
    density, rows = _worst_rows(source, family, p)
    return _spread_out(rows[density < _worst_rows(sample, family, p)[0][0] - WILD_NATS - source.d], count, source)
