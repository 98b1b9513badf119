"""Which fits are no answer: the likelihood is unbounded, and a good search finds its spikes."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import finite, identity
from torchgmm.core.models import Fit
from torchgmm.core.tensors import Parameters, Statistics
from torchgmm.data.source import Source
from torchgmm.data.ties import tie_floor
from torchgmm.em.fits import Fits, Status

_COLLINEAR = 1e-13  # a variance this small beside its own columns' is rounding error
_POINT = 1e-26  # and so is one this small beside the squared coordinates
_NEGLIGIBLE_NOISE = 1e-10
_NO_ROWS = 1e-8


def _by_fit(layout: Layout, flags: Tensor) -> np.ndarray:
    return layout.any(flags.cpu().numpy())


def singular(layout: Layout, p: Parameters, s: Statistics, spread: Tensor) -> np.ndarray:
    """Fits with a variance that is only rounding error. No test depends on the columns' units."""
    floor = _POINT * (p.mean.square() + spread)
    if p.noise is not None:
        lowest = floor.mean(1) + _COLLINEAR * p.variance.amax(1)
        return _by_fit(layout, ~(torch.minimum(p.noise, p.variance.amin(1)) > lowest))
    if p.axes is not None:
        own = s.scatter.diagonal(dim1=1, dim2=2) / s.mass.clamp_min(1e-300)[:, None]
        floor = torch.bmm((floor + _COLLINEAR * own)[:, None], p.axes.square())[:, 0]
    return _by_fit(layout, ~(p.variance > floor).all(1))


def empty(layout: Layout, p: Parameters, s: Statistics) -> np.ndarray:
    return _by_fit(layout, ~(torch.minimum(s.mass, p.weight * layout.pool(s.mass)) > _NO_ROWS))


def too_many_parameters(fit: Fit, source: Source) -> bool:
    return fit.k > 1 and fit.n_parameters(source.d) > source.n * source.d / 3


def _spare_rows(layout: Layout, d: int) -> np.ndarray:
    """(C,) the rows that a component spends on its own covariance; -inf where the rules do not apply."""
    if layout.fits[0].model.kind == "subspace":
        needed = np.array([q + 1.5 for fit in layout.fits for q in fit.dims])
    else:
        turns = layout.where(lambda model: model.orientation == "V" or (model.orientation, model.shape) == ("E", "V"))
        needed = np.where(layout.where(lambda model: model.varies), np.where(turns, d, 1), -np.inf)[layout.owner]
    return np.where(layout.sizes[layout.owner] > 1, needed, -np.inf)


def too_few_rows(layout: Layout, s: Statistics) -> np.ndarray:
    return layout.any(s.mass.cpu().numpy() < layout.derived(_spare_rows, s.mean.shape[1]) + 0.5)


def _spike(layout: Layout, p: Parameters, s: Statistics) -> Tensor:
    """Whether an eigenvalue of Σ̄⁻¹Σ_k is below exp(spare rows - n_k)."""
    bound = (layout.tensor(layout.derived(_spare_rows, p.mean.shape[1])) - s.mass).clamp_(min=-200).exp_()[:, None]
    if p.axes is None:
        return (p.variance < bound * layout.pool(p.weight[:, None] * p.variance)).any(1)
    root = p.axes * p.variance.rsqrt()[:, None]
    factor = torch.linalg.inv_ex(p.axes)[0] * p.variance.sqrt()[:, :, None]
    average = layout.pool(torch.bmm(factor.mT, factor).mul_(p.weight[:, None, None]))
    margin = identity(root) - torch.bmm(root.mT, torch.bmm(average, root)).mul_(bound[:, :, None])
    return torch.linalg.cholesky_ex(finite(margin))[1] != 0


def _tied_floor(source: Source, cross: bool) -> Tensor:
    """(d,) the conditional variances below which a component sits on tied values."""
    if (_tied_floor, cross) not in source.cache:
        whole = source.variance
        if cross:
            rows = source.sample(max(4096, 4 * source.d)).rows()
            z = rows.x.nan_to_num() / whole.sqrt()
            correlation = torch.cov(z.T, correction=0, aweights=rows.weight).view(source.d, source.d)
            whole = whole / torch.linalg.inv_ex(correlation + 1e-14 * identity(z))[0].diagonal()
        source.cache[_tied_floor, cross] = torch.minimum(tie_floor(source), whole / 10)
    return source.cache[_tied_floor, cross]


def verdicts(fits: Fits, source: Source) -> np.ndarray:
    """The status that the rules give each fit with K > 1."""
    layout, p, s = fits.layout, fits.parameters, fits.statistics
    assert p is not None
    status = np.full(len(fits), Status.OK)
    if p.noise is not None:
        status[_by_fit(layout, p.noise < _NEGLIGIBLE_NOISE * source.variance.mean())] = Status.SPIKE
    else:
        precision = p.variance.reciprocal()
        if p.axes is not None:
            precision = torch.bmm(p.axes.square(), precision[:, :, None])[:, :, 0]
        status[_by_fit(layout, (precision * _tied_floor(source, p.axes is not None) > 1).any(1))] = Status.TIED
        status[_by_fit(layout, _spike(layout, p, s))] = Status.SPIKE
    status[too_few_rows(layout, s)] = Status.TOO_FEW_ROWS
    return np.where(layout.sizes > 1, status, Status.OK)
