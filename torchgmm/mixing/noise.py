"""Weights that leave a share of the rows to a uniform background.

While EM runs, a fit's weights sum to less than 1, and what is left over is that share.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.layout import Layout
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch, concatenate
from torchgmm.em.softmax import Softmax
from torchgmm.mixing.base import Mixing, Rows

# Odds of noise at which fits start. The higher they are, the more of the least likely rows go to it at first.
_FIRST_ODDS = (0.05, 2.0, 100.0)
_LEAST_SHARE = 1e-12  # which 1 - Σ weights still resolves


@dataclass(frozen=True, eq=False, kw_only=True)
class WithNoise(Mixing):
    low: Tensor  # (d,) the box, in working coordinates
    high: Tensor
    leaves_rows = True

    @classmethod
    def around(cls, source: Source, equal: bool) -> "WithNoise":
        """Uniform on the smallest box that holds the rows of positive weight."""
        ends = source.variance.new_full((2 * source.d,), -torch.inf)
        for x, weight, _ in source.chunks(max(2**18 // source.d, 256), torch.float64):
            both = torch.cat([-x, x], 1).nan_to_num_(-torch.inf)
            both = both if weight is None else both.masked_fill_(weight[:, None] == 0, -torch.inf)
            ends = torch.maximum(ends, both.amax(0))
        below, high = source.gather(ends[None]).amax(0).chunk(2)
        return cls(equal, low=-below, high=high)

    def m_step(self, layout: Layout, n_k: Tensor, fits: FitBatch | None = None) -> Tensor:
        assert fits is not None
        before, now = layout.pool(fits.statistics.n_k), layout.pool(n_k)
        noise = before * layout.tensor(np.nan_to_num(fits.records["noise_odds"], nan=_FIRST_ODDS[0])[layout.owner])
        noise = torch.maximum(noise + before - now, noise / 10).clamp_min(now * _LEAST_SHARE)
        return super().m_step(layout, n_k) * (now / (now + noise))

    def assign(
        self, softmax: Softmax, layout: Layout, weight: Tensor, rows: Rows, hard: bool, normalise: bool
    ) -> tuple[Tensor, Tensor | None]:
        log_width = (self.high - self.low).log2()
        noise = ((1 - layout.total(weight)).log2() - log_width.sum())[:, None].to(softmax.top.dtype)
        if rows.missing is not None:
            noise = noise.repeat(1, softmax.top.shape[-1])
            noise[:, noise.shape[1] - len(rows.missing) :] += (rows.missing * log_width).sum(1)
        if hard or rows.labels is not None:
            softmax.harden(None, rows.labels)
        else:
            softmax.soften(None, normalise)
        clusters, likeliest = softmax.top + softmax.total, torch.maximum(softmax.top, noise)
        whole = likeliest if hard else torch.logaddexp2(clusters, noise)
        # Each share comes from its own log, so that the smaller keeps its digits.
        kept = (clusters >= noise).to(noise.dtype) if hard else (clusters - whole).clamp_min_(-50).exp2_()
        sums = torch.stack([likeliest, whole - likeliest, 1 - kept if hard else (noise - whole).exp2_()])
        if rows.weight is not None:
            sums, kept = sums.mul_(rows.weight), kept.mul_(rows.weight)
        if normalise:
            softmax.scale(kept)
        sums = sums.sum(softmax.axes, dtype=torch.float64)
        return sums[:2], sums[2]

    def variations(self, starts: FitBatch) -> FitBatch:
        if not np.isnan(starts.records["noise_odds"]).all():
            return starts
        varied = concatenate([starts] * len(_FIRST_ODDS))
        varied.records["noise_odds"] = np.repeat(_FIRST_ODDS, len(starts))
        return varied

    def separated(self, parameters: Any) -> tuple[Any, Background]:
        total = parameters.weight.sum()
        return parameters._replace(weight=parameters.weight / total), Background(1 - total, self.low, self.high)
