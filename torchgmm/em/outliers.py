"""The rows that a fit explains worst: where a rare cluster would be."""

import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters
from torchgmm.data.source import Source
from torchgmm.passes.scoring import Scorer

_WORST = 64


def seed_rows(source: Source, p: Parameters, count: int) -> Tensor:
    """Up to `count` of the least likely rows: the worst, and then each time the farthest from those chosen."""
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
    rows = worst[worst[:, 0].argsort(stable=True)[: int(min(_WORST, count + source.n_rows / 100))], 1:].nan_to_num()
    z = rows / source.variance.sqrt().clamp_min(1e-300)
    distances, chosen = torch.cdist(z, z), [0]
    for _ in range(min(count, len(rows)) - 1):
        chosen.append(int(distances[chosen].amin(0).argmax()))
    return rows[chosen]
