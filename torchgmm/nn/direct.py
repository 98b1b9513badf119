"""Log joint densities of a few rows, where the number of operations counts for more than their size."""

import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters
from torchgmm.data.transform import Transform
from torchgmm.passes import reference


def is_scored(values: Tensor) -> bool:
    """Whether log densities are all of complete, ordinary rows: a missing, infinite or huge cell shows in them."""
    return values.sum().item() > -1e200


class DirectScorer:
    """`reference.log_joint` plus `offset`, in float64, with all that does not depend on the rows worked out once."""

    def __init__(self, p: Parameters, transform: Transform, offset: Tensor | None) -> None:
        self.transform, self.peak = transform, reference.log_peak(p)[:, None] + (0 if offset is None else offset)
        # Without a projection the rows are only centred, and their scale goes into the parameters.
        unit = transform.scale if transform.projection is None else p.mean.new_ones(transform.d)
        self.mean, self.scale = (p.mean * unit)[:, None], (2 * p.variance).rsqrt()[:, None]
        self.axes, self.correction = None, None
        if p.axes is None:
            self.scale = self.scale / unit
        elif p.noise is None:
            self.axes = p.axes / unit[:, None] * self.scale
        else:
            self.axes, outside = p.axes / unit[:, None], (2 * p.noise).rsqrt()[:, None, None]
            self.scale, self.correction = outside / unit, (p.axes * (self.scale - outside)).mT

    def __call__(self, x: Tensor) -> Tensor | None:
        """(m, K) for input rows. None if some row needs the checks of `Measures`."""
        if self.transform.projection is None:
            rows = self.transform.select(x).double().contiguous() - self.transform.centre
        else:
            rows = self.transform.apply(x, torch.float64)
        white = rows - self.mean
        if self.axes is None:
            white.mul_(self.scale)
        elif self.correction is None:
            white = torch.bmm(white, self.axes)
        else:
            white = torch.baddbmm(white * self.scale, torch.bmm(white, self.axes), self.correction)
        length = torch.linalg.vector_norm(white, dim=2)
        joint = torch.addcmul(self.peak, length, length, value=-1)
        return joint.T if is_scored(joint) else None
