"""Which route serves which fits: the fastest for the shapes, unless rounding would spoil it."""

from enum import IntEnum
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import take
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.softmax import Softmax
from torchgmm.families.gaussian import kernels
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.densities import (
    CentredDensity,
    Density,
    FeatureDensity,
    RotatedDensity,
    SubspaceDensity,
)
from torchgmm.families.gaussian.routes.linear import LinearDensity, PooledMoments, SphericalDensity, SphericalMoments
from torchgmm.families.gaussian.routes.moments import FeatureMoments, ListedMoments, Moments
from torchgmm.families.gaussian.routes.scaled import ScaledDensity, ScaledMoments
from torchgmm.families.gaussian.routes.whitened import WhitenedDensity, WhitenedMoments


class Route(IntEnum):
    FEATURES = 0
    ROTATED = 1
    WHITENED = 2
    SUBSPACE = 3
    CENTRED = 4
    LINEAR = 5
    SPHERICAL = 6


Shares = list[tuple[Route, torch.dtype, np.ndarray | None]]  # each accumulator's fits; None for all of them
FLOAT32_UP_TO = 1000  # cancellation that float32 may bear
_LINEAR_ROUNDING = 30


def _fused() -> ModuleType:
    return import_module("torchgmm.families.gaussian.kernels.fused")


def fastest(layout: Layout, p: Parameters, statistics: bool) -> np.ndarray:
    return layout.derived(_fastest, p.mean.shape[1], p.axes is not None, p.noise is not None, statistics)


def _fastest(layout: Layout, d: int, full: bool, subspace: bool, statistics: bool) -> np.ndarray:
    c = len(layout.owner)
    if subspace:
        return np.full(len(layout), Route.SUBSPACE)
    # Enough components must share φ(x) to repay making it.
    enough = 4 * d if kernels.enabled(layout.device) else d / (3 if statistics else 2)
    # With few components to a fit, lists of rows leave out too little to win before 64 columns.
    widest = 64 if 2 * enough <= c <= 12 * len(layout) else 40
    if not full or d <= (12 if statistics else 4) or (d <= widest and c >= enough):
        return np.full(len(layout), Route.FEATURES)
    shared = layout.where(lambda model: model.orientation != "V") & (layout.sizes > 1)
    return np.where(shared, Route.ROTATED, Route.WHITENED)


def cancellation(layout: Layout, p: Parameters, spread: Tensor) -> np.ndarray:
    """Per fit, how many times larger than a squared distance the terms of its expansion in x can be.

    `spread` holds the mean squares of all rows (d,), or each component's own variances (C, d).
    """
    reach = torch.addcmul(spread, p.mean, p.mean)
    if p.noise is not None:
        reach /= torch.minimum(p.noise, p.variance.amin(1))[:, None]
    elif p.axes is not None:
        reach = torch.bmm(reach.unsqueeze(1), p.axes * p.axes).squeeze(1).div_(p.variance)
    else:
        reach /= p.variance
    return np.fmax.reduceat(reach.sum(1).cpu().numpy(), layout.bounds[:-1]) / reach.shape[1]


def allowed_cancellation(source: Source, request: EStepInput) -> float:
    """The `cancellation` that float64 may bear."""
    if not request.statistics:  # the likelihood will be reported, so its error is bounded for the whole sum
        return min(1e6, max(1e3, 1e8 / source.n))
    return 1e8 if request.dtype == torch.float32 else 1e6


def exceeds(layout: Layout, p: Parameters, loss: np.ndarray, allowed: float) -> np.ndarray:
    """Which fits' `cancellation` is above `allowed` even over each component's own rows.

    A component takes no share of a far row, however that distance rounds.
    """
    flagged = loss > allowed
    if not flagged.any():
        return flagged
    layout, components = layout.select(np.flatnonzero(flagged))
    p = take(p, components)
    spread = p.variance
    if p.noise is not None:
        spread = torch.maximum(p.noise, spread.amax(1))[:, None]
    elif p.axes is not None:
        spread = torch.bmm(spread[:, None], torch.linalg.inv_ex(p.axes)[0].square_())[:, 0]
    flagged[flagged] = ~(cancellation(layout, p, spread) <= allowed)
    return flagged


def choose(
    layout: Layout,
    p: Parameters,
    dtype: torch.dtype,
    loss: np.ndarray,
    allowed: float,
    statistics: bool,
    shortcut: Route | None = None,
) -> Shares:
    """Share out the fits, given their `cancellation`, of which float64 may bear `allowed`."""
    routes = fastest(layout, p, statistics) if shortcut is None else np.full(len(layout), shortcut)
    # The linear route's terms never cancel within a row, so they are rounded at their full size.
    rounding = _LINEAR_ROUNDING if shortcut is Route.LINEAR else 1
    if loss.max() <= (FLOAT32_UP_TO / rounding if dtype == torch.float32 else allowed) and (routes == routes[0]).all():
        return [(Route(routes[0]), dtype, None)]
    # Whitening subtracts before it squares, so it loses half the digits.
    halved = np.sqrt(np.abs(loss))
    loss = np.where(routes == Route.WHITENED, halved, loss)
    safe = np.where((halved > allowed) | (p.noise is not None), Route.CENTRED, Route.WHITENED)
    return share_out(np.where(exceeds(layout, p, loss, allowed), safe, routes), dtype, loss * rounding)


def share_out(routes: np.ndarray, dtype: torch.dtype, loss: np.ndarray) -> Shares:
    """Group the fits by their routes, and by whether they can bear float32."""
    plans = routes * 2 + (~(loss > FLOAT32_UP_TO) & (dtype == torch.float32))
    distinct = np.bincount(plans).nonzero()[0]
    return [
        (
            Route(plan // 2),
            torch.float32 if plan % 2 else torch.float64,
            None if len(distinct) == 1 else np.flatnonzero(plans == plan),
        )
        for plan in distinct.tolist()
    ]


def density(route: Route, layout: Layout, p: Parameters, dtype: torch.dtype, n_rows: int) -> Density:
    match route:
        case Route.FEATURES:
            return FeatureDensity(p, dtype)
        case Route.ROTATED:
            return RotatedDensity(layout, p, dtype)
        case Route.WHITENED if p.axes is None:
            return ScaledDensity(p, dtype)
        case Route.WHITENED if kernels.enabled(p.mean.device):
            return _fused().FusedDensity(p, dtype)
        case Route.WHITENED:
            return WhitenedDensity(p, dtype, n_rows)
        case Route.SUBSPACE:
            return SubspaceDensity(p, dtype)
        case Route.CENTRED:
            return CentredDensity(p)
        case Route.LINEAR:
            return LinearDensity(p, dtype)
        case Route.SPHERICAL:
            return SphericalDensity(p, dtype)


def moments(route: Route, layout: Layout, p: Parameters, dtype: torch.dtype, source: Source) -> Moments:
    if route == Route.LINEAR:
        return PooledMoments(layout, p, source)
    if route == Route.SPHERICAL:
        return SphericalMoments(p.mean)
    if route == Route.FEATURES:
        return FeatureMoments(p.mean, p.axes is not None)
    if route in (Route.SUBSPACE, Route.CENTRED):
        return ListedMoments(p.mean, p.axes is not None, None if p.noise is None else p.axes, dtype)
    if p.axes is None:
        return ScaledMoments(p.mean, dtype)
    return (_fused().FusedMoments if kernels.enabled(p.mean.device) else WhitenedMoments)(p.mean, dtype)


def softmax(device: torch.device) -> type[Softmax]:
    return _fused().FusedSoftmax if kernels.enabled(device) else Softmax
