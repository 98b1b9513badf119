"""An M-step that always gives a usable mixture: exact where it can be, and floored where it must be."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian import degeneracy
from torchgmm.families.gaussian.floors import Floors, handful, raised, with_floors, working_ridge
from torchgmm.families.gaussian.m_step import m_step
from torchgmm.families.gaussian.parameters import Parameters, Statistics

_REMEDIES = 4  # tied columns, small components, the others, and ties that only then show
# Ratios of variances from which a collapse is not waited for, since it can take thousands of steps.
_SMALL_COLLAPSE = 1e6  # in a handful of rows
_SLOW_COLLAPSE = 1e9  # under EVE, whose shared axes creep towards a flat cluster's


class StepRules(NamedTuple):
    """How the M-step is constrained and regularised."""

    equal_weights: bool = False
    reg_covar: float | None = None  # added to every variance; None floors tied values instead
    may_floor: bool = True  # if not, a fit that needs a floor is reported as degenerate
    rounds: int = 1  # of conditional maximisation
    tie_share: float = 1.0  # of the usual floor for tied values


class Step(NamedTuple):
    parameters: Parameters
    degenerate: np.ndarray  # (F,) fits whose parameters must not be used
    floored: np.ndarray  # (F,) fits that have just been given a higher floor


def _collapse_ratios(layout: Layout) -> tuple[Tensor, Tensor]:
    """(C,) each, for small components and for the others. Only an axis of a component's own can collapse."""
    own_shape = layout.where(lambda model: model.shape == "V") & (layout.sizes > 1)
    turning = own_shape & layout.where(lambda model: model.name == "EVE")
    small, large = np.where(own_shape, _SMALL_COLLAPSE, np.inf), np.where(turning, _SLOW_COLLAPSE, np.inf)
    return layout.tensor(small[layout.owner]), layout.tensor(large[layout.owner])


def _step(source: Source, fits: FitBatch, s: Statistics, rules: StepRules, ill_scaled: bool) -> Parameters:
    added: Tensor | None = None
    if fits.floors is not None:
        floors = fits.floors._replace(added=fits.floors.added * rules.tie_share)
        s, added = with_floors(source, fits.layout, s, floors)
    if rules.reg_covar:
        ridge = working_ridge(source, rules.reg_covar).expand_as(s.mean)
        added = ridge if added is None else added + ridge
    p = fits.parameters
    for _ in range(rules.rounds):
        p = m_step(fits.layout, s, p, rules.equal_weights, ill_scaled, added)
    assert p is not None
    return p


def floored_step(
    source: Source, fits: FitBatch, s: Statistics, rules: StepRules, ill_scaled: bool, mend: np.ndarray
) -> Step:
    """The M-step of `fits` for the statistics `s`. Those that `mend` marks get the floors they need, in `fits`."""
    layout, labelled = fits.layout, fits.labels is not None
    floored = np.zeros(len(fits), bool)
    ratio = None
    if rules.reg_covar is None and not labelled and s.trace is None:
        ratio = torch.where(s.n_k < layout.derived(handful, source.d), *layout.derived(_collapse_ratios))
    for remedies in range(_REMEDIES + 1):
        p = _step(source, fits, s, rules, ill_scaled)
        precision = degeneracy.column_precision(p)
        singular, tied = degeneracy.singular(source, precision, s), None
        if ratio is not None:
            singular |= degeneracy.collapsing(source, p, ratio)
        # Known groups cannot drift onto tied values, so their MLE stands wherever it exists.
        if rules.reg_covar is None and not (labelled and fits.floors is None):
            tied = degeneracy.missing_floor(source, layout, p, precision, degeneracy.column_variance(s))
        flags = singular
        if tied is not None and remedies < _REMEDIES:  # further ties can wait for the next step
            flags = flags | (tied > (0 if fits.floors is None else 2 * fits.floors.added)).any(1)
        degenerate = degeneracy.by_fit(layout, flags)
        if remedies == _REMEDIES or not rules.may_floor or not (degenerate & mend).any():
            break
        chosen = layout.tensor((degenerate & mend)[layout.owner])
        tied = None if tied is None else torch.where(chosen[:, None], tied, 0.0)
        fits.floors = raised(source, layout, s, fits.floors or Floors.none(s), singular & chosen, tied, labelled)
        floored |= degenerate & mend
    return Step(p, degenerate, floored)
