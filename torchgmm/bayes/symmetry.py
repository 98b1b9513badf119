"""The ELBO's correction for label switching.

The posterior has a copy of each mode for every order of the components, and of the axes, but a guide covers only one.
So the ELBO gains log K! + log f, where f is the probability that a point is assigned to the copy at the origin. Over a
point's permutations f sums to 1, which keeps the ELBO a lower bound even where the copies overlap.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.parameterisation import Parameterisation, Point

_SHARPNESS = 4  # an item is picked with odds (1 + distance) ** -_SHARPNESS


def _log_share(distance: Tensor, live: Tensor) -> Tensor:
    """log f: the probability that each slot j picks item j, as slots pick in turn without replacement.

    `distance` is (F, item, slot), and `live` marks the items that are not padding.
    """
    score = -_SHARPNESS * distance.clamp_min(0).log1p()
    same = torch.eye(score.shape[1], dtype=torch.bool, device=score.device)
    left = torch.ones_like(same).tril() & live[..., None] | same
    return score.masked_fill(~left, -math.inf).log_softmax(1).diagonal(dim1=1, dim2=2).sum(1)


def _divergences(parameterisation: Parameterisation, point: Point, slots: Tensor) -> Tensor:
    """(F, i, j): n_k of the origin's component j, times KL(that component ‖ the point's component i)."""
    origin, d, precision = parameterisation.origin, parameterisation.d, (-point.log_variance).exp()
    if point.axes is None:
        linear, moment = precision * point.mean, origin.variance + origin.mean.square()
    else:
        precision = (point.axes * precision[:, None]) @ point.axes.mT
        linear = (precision * point.mean[:, None]).sum(2)
        moment = origin.covariance() + origin.mean[:, :, None] * origin.mean[:, None]
    constant = (linear * point.mean + point.log_variance).sum(1, keepdim=True)
    ones = torch.ones_like(constant)
    own = torch.cat([precision.flatten(1), linear, constant, ones], 1)
    other = torch.cat([moment.flatten(1), -2 * origin.mean, ones, -d - origin.log_determinant()[:, None]], 1)
    if (levels := parameterisation.levels) and point.log_probability is not None:
        own = torch.cat([own, -point.log_probability, ones], 1)
        other = torch.cat([other, 2 * levels.probability, 2 * (levels.probability * levels.origin).sum(1, True)], 1)
    return own[slots] @ (other * (parameterisation.n / 2 * origin.weight[:, None]))[slots].mT


def log_symmetry(parameterisation: Parameterisation, point: Point) -> Tensor:
    """(F,) log K! + log f; and for rotated axes, the same for their d! orders."""
    layout, origin = parameterisation.layout, parameterisation.origin
    places = np.arange(layout.sizes.max())
    live = places < layout.sizes[:, None]
    slots = layout.tensor(layout.bounds[:-1, None] + places * live)
    divergences = _divergences(parameterisation, point, slots)
    labels = (parameterisation.k + 1).lgamma() + _log_share(divergences, layout.tensor(live))
    if parameterisation.axes_form != "rotated":
        return labels
    before = origin.variance.log()
    gaps = point.log_shape[:, :, None] - (before - before.mean(1, keepdim=True))[:, None]
    gaps = layout.total(gaps.square() * (parameterisation.n / 4 * origin.weight[:, None, None]))
    every_axis = torch.ones_like(gaps[0, 0], dtype=torch.bool)
    return labels + math.lgamma(parameterisation.d + 1) + _log_share(gaps, every_axis)
