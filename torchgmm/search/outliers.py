"""The rows that a fit explains worst: where a rare cluster would be."""

import torch
from torch import Tensor

from torchgmm.data.source import Source
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.scoring import Scorer

_WORST = 64
_WILD = 25.0  # nats, and one more for each column, below the least likely row of a sample


def _worst_rows(source: Source, p: Parameters) -> tuple[Tensor, Tensor]:
    """The log densities and the rows, least likely first."""
    scorer = Scorer(p, source.dtype, source.local_rows)
    worst = source.variance.new_empty(0, 1 + source.d)
    for x, weight, _ in source.chunks(scorer.rows, source.dtype):
        density = scorer(x).amax(1)
        if weight is not None:
            density = density.masked_fill(weight == 0, torch.inf)
        values, rows = density.topk(min(_WORST, len(x)), largest=False)
        worst = torch.cat([worst, torch.cat([values[:, None], x[rows]], 1)])
        worst = worst[worst[:, 0].argsort(stable=True)[:_WORST]]
    worst = source.gather(worst)
    worst = worst[worst[:, 0].argsort(stable=True)[:_WORST]]
    return worst[:, 0], worst[:, 1:].nan_to_num()


def _spread_out(rows: Tensor, count: int, source: Source) -> Tensor:
    """The first row, and then each time the farthest from those chosen."""
    z = rows / source.variance.sqrt().clamp_min(1e-300)
    distances, chosen = torch.cdist(z, z), [0]
    for _ in range(min(count, len(rows)) - 1):
        chosen.append(int(distances[chosen].amin(0).argmax()))
    return rows[chosen[: len(rows)]]


def seed_rows(source: Source, p: Parameters, count: int) -> Tensor:
    """Up to `count` of the least likely rows."""
    return _spread_out(_worst_rows(source, p)[1][: count + source.n_rows // 100], count, source)


def wild_rows(source: Source, sample: Source, p: Parameters, count: int) -> Tensor:
    """Up to `count` rows that are far less likely than any in the sample to which `p` was fitted."""
    density, rows = _worst_rows(source, p)
    return _spread_out(rows[density < _worst_rows(sample, p)[0][0] - _WILD - source.d], count, source)
