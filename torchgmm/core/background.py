"""The scattered noise of a `+noise` model: uniform on the box that holds the fitted rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Background(NamedTuple):
    """In working coordinates. The mixture's density is share × this one + (1 - share) × that of its components."""

    share: Tensor  # a scalar
    low: Tensor  # (d,)
    high: Tensor  # (d,)

    def log_density(self, x: Tensor) -> Tensor:
        """(m,) over the observed cells of x (m, d).

        Outside the box it falls with the squared distance, more slowly than any component, so far rows are noise.
        """
        width, missing = self.high - self.low, x.isnan()
        x = torch.where(missing, self.low, x)
        outside = torch.linalg.vector_norm((x - x.clamp(self.low, self.high)) / width, dim=-1)
        return -torch.where(missing, 0.0, width.log()).sum(-1) - 2 * outside.log1p()
