"""Improving an orientation that components of different shapes share (EVE, VVE): there is no closed form."""

import torch
from torch import Tensor

from torchgmm.core.layout import Segments
from torchgmm.core.linalg import finite, identity, variances_along

_HALVINGS = 6


def rotate_shared_axes(fits: Segments, scatter: Tensor, axes: Tensor, precision: Tensor) -> Tensor:
    """Lower Σ_k tr(D' W_k D diag(precision_k)) for each fit's D.

    Every plane turns at once by the angle that would be best for it alone, so the cost does not grow with the
    number of planes. A fit that overshoots halves its step.
    """
    inner = torch.bmm(axes.mT, torch.bmm(scatter, axes))
    along = inner.diagonal(dim1=1, dim2=2)
    gap = precision[:, None] - precision[:, :, None]
    sine = fits.total(gap * (inner + inner.mT))
    cosine = fits.total(gap.mul_(along[:, :, None] - along[:, None]))
    half_angle = finite(sine.div_(torch.hypot(sine, cosine))).mul_(0.25)
    before = fits.total((along * precision).sum(1)).mul_(1 + 1e-12)
    eye = identity(axes)
    for halvings in range(_HALVINGS + 1):
        turn = fits.spread(torch.linalg.inv_ex(eye + half_angle)[0].mul_(2).sub_(eye))  # Cayley's transform
        worse = fits.total(variances_along(turn, inner).mul_(precision).sum(1)) > before
        if not worse.any():
            break
        half_angle *= torch.where(worse, 0.5 if halvings < _HALVINGS - 1 else 0.0, 1.0)[:, None, None]
    return torch.bmm(axes, turn)
