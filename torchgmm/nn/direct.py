"""Log joint densities of a few rows, where the number of operations counts for more than their size."""

import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters
from torchgmm.passes import reference


class DirectScorer:
    """`reference.log_joint` in float64, with all that does not depend on the rows worked out once."""

    def __init__(self, p: Parameters) -> None:
        self.mean, self.peak = p.mean[:, None], reference.log_peak(p)[:, None]
        scale = (2 * p.variance).rsqrt()[:, None]
        self.scale, self.axes, self.correction = scale, None, None
        if p.axes is not None and p.noise is None:
            self.axes = p.axes * scale
        elif p.axes is not None and p.noise is not None:
            self.scale, self.axes = (2 * p.noise).rsqrt()[:, None, None], p.axes
            self.correction = (p.axes * (scale - self.scale)).mT

    def __call__(self, rows: Tensor) -> Tensor:
        white = rows - self.mean
        if self.axes is None:
            white.mul_(self.scale)
        elif self.correction is None:
            white = torch.bmm(white, self.axes)
        else:
            white = torch.baddbmm(white * self.scale, torch.bmm(white, self.axes), self.correction)
        return (self.peak - white.square_().sum(2)).T
