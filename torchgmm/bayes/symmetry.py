"""The posterior has a copy of each mode for every order of the components, and of the axes. A guide covers one.

So the ELBO gains log K! + log f, where f is the share of a point that belongs to the anchor's copy. The shares of a
point's permutations sum to 1, which keeps the ELBO a lower bound where the copies overlap.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.chart import Chart, Point

_SHARPNESS = 4


def _log_share(distance: Tensor, live: Tensor) -> Tensor:
    """The log probability that slot j picks item j, slot by slot, from distances (F, item, slot)."""
    score = -_SHARPNESS * distance.clamp_min(0).log1p()
    same = torch.eye(score.shape[1], dtype=torch.bool, device=score.device)
    left = torch.ones_like(same).tril() & live[..., None] | same
    return score.masked_fill(~left, -math.inf).log_softmax(1).diagonal(dim1=1, dim2=2).sum(1)


def _divergences(chart: Chart, point: Point, slots: Tensor) -> Tensor:
    """(F, i, j): the anchor's rows in component j, times KL(that component ‖ the point's component i)."""
    anchor, precision = chart.anchor, (-point.log_variance).exp()
    if point.axes is None:
        linear, moment = precision * point.mean, anchor.variance + anchor.mean.square()
    else:
        precision = (point.axes * precision[:, None]) @ point.axes.mT
        linear = (precision * point.mean[:, None]).sum(2)
        moment = anchor.covariance() + anchor.mean[:, :, None] * anchor.mean[:, None]
    constant = (linear * point.mean + point.log_variance).sum(1, keepdim=True)
    ones = torch.ones_like(constant)
    own = torch.cat([precision.flatten(1), linear, constant, ones], 1)
    other = torch.cat([moment.flatten(1), -2 * anchor.mean, ones, -chart.d - anchor.log_determinant()[:, None]], 1)
    return own[slots] @ (other * (chart.n / 2 * anchor.weight[:, None]))[slots].mT


def log_symmetry(chart: Chart, point: Point) -> Tensor:
    layout, anchor = chart.layout, chart.anchor
    places = np.arange(layout.sizes.max())
    live = places < layout.sizes[:, None]
    slots = layout.tensor(layout.bounds[:-1, None] + places * live)
    labels = (chart.k + 1).lgamma() + _log_share(_divergences(chart, point, slots), layout.tensor(live))
    if chart.family != "rotated":
        return labels
    before = anchor.variance.log()
    gaps = point.log_shape[:, :, None] - (before - before.mean(1, keepdim=True))[:, None]
    gaps = layout.total(gaps.square() * (chart.n / 4 * anchor.weight[:, None, None]))
    return labels + math.lgamma(chart.d + 1) + _log_share(gaps, torch.ones_like(gaps[0, 0], dtype=torch.bool))
