"""An M-step that always gives a usable mixture: exact where it can be, and floored where it must be."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import is_ill_scaled
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import Flooring, Step
from torchgmm.families.gaussian import degeneracy
from torchgmm.families.gaussian.floors import Floors, handful, raised, with_floors, working_ridge
from torchgmm.families.gaussian.m_step import m_step
from torchgmm.families.gaussian.missing.collapse import collapsing
from torchgmm.families.gaussian.parameters import Statistics

_REMEDIES = 4  # tied columns, small components, the others, and ties that only then show
# Ratios of variances from which a collapse is not waited for, since it can take thousands of steps.
_SMALL_COLLAPSE = 1e6  # in a handful of rows
_SLOW_COLLAPSE = 1e9  # under EVE, whose shared axes creep towards a flat cluster's


def _collapse_ratios(layout: Layout, source: Source) -> tuple[Tensor, Tensor]:
    """(C,) each, for small components and for the others. Only an axis of a component's own can collapse."""
    own_shape = layout.where(lambda model: model.shape == "V") & (layout.sizes > 1)
    turning = own_shape & layout.where(lambda model: model.covariance == "EVE")
    ratios = np.stack([np.where(own_shape, _SMALL_COLLAPSE, np.inf), np.where(turning, _SLOW_COLLAPSE, np.inf)])
    least, most = source.variance.aminmax(dim=-1)  # so much of a ratio is only the columns' units
    small, large = layout.tensor(ratios[:, layout.owner]) * (most / least)
    return small, large


def _with_floors(
    source: Source, fits: FitBatch, s: Statistics, share: float, reg_covar: float | None
) -> tuple[Statistics, Tensor | None]:
    """The statistics for the M-step, and the variances (C, d) that it must add."""
    added = None
    if fits.floors is not None:
        s, added = with_floors(source, fits.layout, s, fits.floors._replace(added=fits.floors.added * share))
    if reg_covar:
        ridge = working_ridge(source, reg_covar).expand_as(s.mean)
        added = ridge if added is None else added + ridge
    return s, added


def _ill_scaled(source: Source) -> bool:
    if is_ill_scaled not in source.cache:
        source.cache[is_ill_scaled] = is_ill_scaled(source.variance)
    return source.cache[is_ill_scaled]


def floored_step(
    source: Source,
    fits: FitBatch,
    s: Statistics,
    weight: Tensor,
    flooring: Flooring,
    reg_covar: float | None,
    rounds: int,
) -> Step:
    """The M-step of `fits` for the statistics `s`. Those that `flooring` allows get the floors they need, in `fits`."""
    layout, labelled = fits.layout, fits.labels is not None
    floored, postponed, ratio = np.full(len(fits), bool(reg_covar)), np.zeros(len(fits), bool), None
    if reg_covar is None and not labelled and s.trace is None:
        ratio = torch.where(s.n_k < layout.derived(handful, source.d), *layout.derived(_collapse_ratios, source))
    for remedies in range(_REMEDIES + 1):
        p, (regularised, added) = fits.parameters, _with_floors(source, fits, s, flooring.share, reg_covar)
        for _ in range(rounds):
            p = m_step(layout, regularised, weight, p, _ill_scaled(source), added)
        precision = degeneracy.column_precision(p)
        singular, tied = degeneracy.singular(source, precision, s), None
        if ratio is not None:
            low, high = p.variance.aminmax(dim=1)
            singular |= high > low.mul_(ratio)
            if source.has_missing:
                singular |= collapsing(source, layout, s.n_k, weight, precision)
        # Known groups cannot drift onto tied values, so their MLE stands wherever it exists.
        if reg_covar is None and not (labelled and fits.floors is None):
            tied = degeneracy.missing_floor(source, layout, p, precision, degeneracy.column_variance(s))
        flags = singular
        if tied is not None and remedies < _REMEDIES:  # further ties can wait for the next step
            flags = flags | (tied > (0 if fits.floors is None else 2 * fits.floors.added)).any(1)
        degenerate = layout.any(flags.cpu().numpy())
        if remedies == _REMEDIES or not (mended := degenerate & flooring.fits).any():
            break
        chosen = layout.tensor(mended[layout.owner])
        tied = None if tied is None else torch.where(chosen[:, None], tied, 0.0)
        fits.floors = raised(source, layout, s, fits.floors or Floors.none(s), singular & chosen, tied, labelled)
        floored |= mended
        if flooring.postpone and s.trace is None:
            postponed = mended
            break
    if degenerate.any() and s.trace is None:
        # Their own would take the E-step's slowest route for nothing. A postponed step starts from these.
        p = p._replace(variance=p.variance.masked_fill(layout.tensor(degenerate[layout.owner])[:, None], 1.0))
    return Step(p, degenerate, floored, False, postponed)
