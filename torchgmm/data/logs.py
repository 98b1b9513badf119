"""The same rows, with logs taken of some positive columns."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchgmm.data.source import Source


class _Logs(NamedTuple):
    """Of each column's logs, over the observed cells of rows with positive weight; NaN unless it is positive."""

    least: Tensor  # of the values themselves
    weight: Tensor
    mean: Tensor
    variance: Tensor


def _logs(source: Source) -> _Logs:
    if _Logs in source.cache:
        return source.cache[_Logs]
    transform = source.transform.to(source.device)
    least, sums = torch.full_like(transform.centre, torch.inf), transform.centre.new_zeros(3, source.d)
    with source.ranks.together():
        for raw, weight in source.reader.blocks(source.device):
            x = transform.select(raw).double()
            counted = ~x.isnan() * (x.new_ones(1, 1) if weight is None else weight[:, None])
            least = torch.minimum(least, x.where(counted > 0, torch.inf).amin(0))
            logs = (x / transform.centre).log_().where(counted > 0, 0.0)  # near 0, so that their squares do not cancel
            sums += torch.stack([counted.sum(0), (counted * logs).sum(0), (counted * logs.square()).sum(0)])
    weight, first, second = source.total(sums)
    mean = first / weight
    found = source.gather(least[None]).amin(0), weight, mean + transform.centre.log(), second / weight - mean.square()
    return source.cache.setdefault(_Logs, _Logs(*found))


def positive_columns(source: Source) -> Tensor:
    """(d,) which of the fitted columns have a log."""
    logs = _logs(source)
    return (logs.least > 0) & (logs.variance > 0)


def with_logs(source: Source, chosen: Tensor) -> Source:
    """With logs of the `chosen` (d,) columns, and their Jacobian in `log_offset`."""
    logs, transform = _logs(source), source.transform.to(source.device)
    variance = logs.variance.where(chosen, source.variance * transform.scale.square())
    scale = (variance if transform.standardized else variance.mean().repeat(source.d)).sqrt()
    transform = replace(
        transform,
        centre=logs.mean.where(chosen, transform.centre),
        scale=scale,
        log_floor=(logs.least / 2).where(chosen, 0.0),
    )
    offset = -float(logs.weight @ (scale.log() + logs.mean.where(chosen, 0.0))) * source.weight_scale
    return replace(source, transform=transform, variance=variance / scale.square(), log_offset=offset)
