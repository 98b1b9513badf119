"""Readings clipped at a limit, where the table has one continuous column.

Such a cell is missing to the Gaussian, and its item has the probability of the Gaussian's tail beyond the limit.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgmm.data.typed import TypedTransform
from torchgmm.families.gaussian.parameters import Parameters, Statistics


def _tails(transform: TypedTransform, p: Parameters) -> Iterator[tuple[int, int, Tensor]]:
    """For each limit: its level, its side, and how many standard deviations (C,) it lies beyond each mean."""
    for level, item in transform.items.censored.items():
        limit = (float(item.levels[0]) - transform.centre[0]) / transform.scale[0]
        yield level, item.side, item.side * (limit - p.mean[:, 0]) / p.variance[:, 0].sqrt()


def _density(z: Tensor) -> Tensor:
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)


def with_tails(transform: TypedTransform, p: Parameters, log_probability: Tensor) -> Tensor:
    """Writes the tails into `log_probability`. Short of a limit, the density itself says all."""
    for level, _, z in _tails(transform, p):
        log_probability[:, level - 1], log_probability[:, level] = 0.0, torch.special.log_ndtr(-z)
    return log_probability


def with_tail_moments(transform: TypedTransform, p: Parameters, s: Statistics, counts: Tensor) -> Statistics:
    """The E-step filled the censored cells with each component's own moments. They have those of its tail."""
    for level, side, z in _tails(transform, p):
        hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(z / math.sqrt(2))
        rows, n_k = counts[:, level, None], s.n_k[:, None]
        before = s.mean - p.mean
        after = before + rows / n_k * side * hazard[:, None] * p.variance.sqrt()
        scatter = s.scatter + rows * p.variance * (z * hazard)[:, None] + n_k * (before.square() - after.square())
        s = s._replace(mean=p.mean + after, scatter=scatter)
    return s


def clipped_moments(transform: TypedTransform, p: Parameters) -> tuple[Tensor, Tensor]:
    """(K, 1) the mean and the variance of the readings as they are recorded, in the data's units."""
    first, second = torch.zeros_like(p.weight), torch.ones_like(p.weight)  # of the standardised reading
    for _, side, z in _tails(transform, p):
        beyond = torch.special.ndtr(-z)
        first = first + side * (z * beyond - _density(z))
        second = second + (z.square() - 1) * beyond - z * _density(z)
    mean = transform.centre + transform.scale * (p.mean + first[:, None] * p.variance.sqrt())
    return mean, transform.scale.square() * p.variance * (second - first.square()).clamp_min(0)[:, None]
