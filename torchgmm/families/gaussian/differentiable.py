"""Squared distances for training: one matrix product for all components, in plain torch under autograd.

`reference.py` subtracts each mean before it multiplies, which takes a copy of the rows for each component. Multiplying
first is several times as fast, but its terms cancel, so it serves only where enough digits remain.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchgmm.core import hardware
from torchgmm.core.products import rounds_products
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.choice import FLOAT32_UP_TO
from torchgmm.families.gaussian.scoring import FLOAT64_UP_TO

_LEAST_REACH = 1e-12  # so that a precision which could overflow counts as a loss, even at a mean of zero


class Formula(NamedTuple):
    squared_distances: Callable[[Tensor], Tensor]  # (m, K) of complete rows (m, d), in their dtype
    dtype: torch.dtype  # the narrowest that it is accurate in
    cells_per_row: int  # of its largest intermediate tensor


def centred(p: Parameters) -> Formula:
    """The formula that suits any parameters, and so needs no look at their values."""
    return Formula(partial(reference.squared_distances, p), torch.float64, p.mean.numel())


def fastest(p: Parameters, dtype: torch.dtype, n_rows: int) -> Formula:
    """The quickest accurate formula for `n_rows` rows, in `dtype` if that pays and is safe, or else in float64."""
    if p.noise is not None:
        return centred(p)
    k, d = p.mean.shape
    # The loss is how many times larger than a squared distance, or than a whitened offset, its terms can be.
    reach = p.mean.detach().square() + _LEAST_REACH
    if p.axes is None:
        precision = p.variance.reciprocal()
        loss = float((reach * precision.detach()).mean(1).max())
        distances, cells, work = partial(_expanded, p.mean, precision), max(k, d), n_rows * k * d
    else:
        root, reach = p.axes * p.variance.rsqrt()[:, None], reach + p.variance.detach().mean(1, keepdim=True)
        loss = math.sqrt((reach[:, None] @ root.detach().square()).mean(2).max())
        distances, cells, work = partial(_whitened, p.mean, root), k * d, n_rows * k * d * d
    if not loss <= FLOAT64_UP_TO:
        return centred(p)
    # Autocast and TF32 would reach a float32 product in the backward pass, where nothing can switch them off.
    device = p.mean.device
    exact = not (torch.is_autocast_enabled(device.type) or rounds_products(device))
    narrow = exact and loss <= FLOAT32_UP_TO and work >= hardware.FLOAT32_WORK
    return Formula(distances, dtype if narrow else torch.float64, cells)


def _expanded(mean: Tensor, precision: Tensor, x: Tensor) -> Tensor:
    slope = mean * precision
    linear = torch.addmm((slope * mean).sum(1, keepdim=True).to(x.dtype), slope.to(x.dtype), x.T, alpha=-2)
    return torch.addmm(linear, precision.to(x.dtype), x.square().T).T


def _whitened(mean: Tensor, root: Tensor, x: Tensor) -> Tensor:
    shift = (mean[:, None] @ root).view(-1, 1).to(x.dtype)
    white = torch.addmm(shift, root.to(x.dtype).mT.flatten(0, 1), x.T, beta=-1)
    return white.square().unflatten(0, mean.shape).sum(1).T
