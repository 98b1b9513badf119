"""The E-step: one reading of the rows, for any number of batches of fits."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import join, take
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.families.base import Family, Share


class EStepResult(NamedTuple):
    """Per fit, in working coordinates. With hard or given labels, both likelihoods are the classification one."""

    logs: Tensor  # (2, F): the two likelihoods
    statistics: Any  # the family's own; None unless they were asked for
    unassigned: Tensor | None = None  # (F,) the weight of the rows that went to no component, such as noise

    @property
    def classification(self) -> Tensor:
        """Σ log of each row's largest joint density."""
        return self.logs[0]

    @property
    def log_likelihood(self) -> Tensor:
        return self.logs[1]


def _gathered(source: Source, layout: Layout, shares: Sequence[Share]) -> EStepResult:
    """The accumulators' results, with the fits back in the order of `layout`."""
    parts = [share.accumulator.finish(source) for share in shares]
    logs, statistics = parts[0]
    left = [source.total(own) for share in shares if (own := share.accumulator.unassigned) is not None]
    if len(parts) > 1:
        fits = np.concatenate([share.fits for share in shares if share.fits is not None])
        order = layout.tensor(fits.argsort())
        logs, left = torch.cat([part for part, _ in parts], 1)[:, order], left and [torch.cat(left)[order]]
        if statistics is not None:
            statistics = take(join([part for _, part in parts]), layout.tensor(layout.members(fits).argsort()))
    return EStepResult(logs.cumsum(0).mul_(math.log(2)), statistics, *left)


def e_step(source: Source, family: Family, requests: Sequence[EStepInput]) -> list[EStepResult]:
    """A result for each request. A fit with NaN parameters gets NaN, and leaves the others alone."""
    shares = [family.accumulators(source, request) for request in requests]
    accumulators = [share.accumulator for own in shares for share in own]
    for chunk in family.chunks(source, accumulators):
        for accumulator in accumulators:
            accumulator.add(chunk)
    return [_gathered(source, request.layout, own) for request, own in zip(requests, shares, strict=True)]
