"""One-column data sets as a few dozen bins each, on which a search costs a tenth as much.

The rows of a bin share their responsibilities, and it keeps their mean and their mean square. So EM raises a lower
bound on the likelihood of the rows themselves, and no component can collapse on a bin that is not a single value.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgmm.many.data_sets import DataSets, Piece

LEAST_ROWS = 128  # up to which bins save too little
_QUANTILES, _GAPS = 28, 20  # that part the bins; the widest gaps lie between clusters, and in the tails


def _bins(sets: DataSets) -> tuple[Tensor, Tensor]:
    """The rows (B, n) by rising value, with those of weight 0 last; and where each bin ends (B, m) in that order."""
    values = sets.x[:, :, 0].where(sets.weight > 0, torch.inf)
    order = torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()  # NumPy's is quicker
    shares = torch.arange(1, _QUANTILES + 1, device=order.device)
    quantiles = ((sets.weight > 0).sum(1, True) * shares + _QUANTILES - 1) // _QUANTILES
    gaps = values.gather(1, order).diff().nan_to_num_(0.0, 0.0).topk(_GAPS, sorted=False).indices + 1
    return order, torch.cat([quantiles, gaps], 1).sort().values


class Binned(DataSets):
    """The rows of `whole`, in their own bins or in those of the same rows in `other` coordinates."""

    def __init__(self, whole: DataSets, other: "Binned | None" = None) -> None:
        self._whole = whole
        self.bins: tuple[Tensor, Tensor] = _bins(whole) if other is None else other.bins
        order, ends = self.bins
        x, weight = (part.gather(1, order) for part in (whole.x[:, :, 0].nan_to_num(), whole.weight))
        weight, first, second = (
            pad(terms.cumsum(1).gather(1, ends - 1), (1, 0)).diff() for terms in (weight, weight * x, weight * x * x)
        )
        mean = (first / weight).nan_to_num_()
        super().__init__(whole.like, mean[:, :, None], weight, whole.lengths * 0 + weight.shape[1])
        self.spread = ((second / weight).nan_to_num_() - mean.square()).clamp_min_(0)
        self.transform, self.log_offset = whole.transform, whole.log_offset
        self.variance, self.ties, self.box, self.n = whole.variance, whole.ties, whole.box, whole.n

    @property
    def whole(self) -> DataSets:
        return self._whole

    @cached_property
    def filled(self) -> Piece:
        piece = self._piece(self.x)
        for dtype in torch.float32, torch.float64:
            piece.features(False, dtype)[:, 2] += self.spread
        return piece
