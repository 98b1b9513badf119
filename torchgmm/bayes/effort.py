"""Which cells VI refines, and which of those get a Hessian. The others' ELBOs are looser, but still bounds."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from torchgmm.bayes.mode import parameters_of
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult

_WHITENED_UP_TO = 1500  # parameters; the Hessian costs their cube
_LARGE = 300  # parameters, from which a Hessian costs more than the steps, and adds little to a trailing cell
_CHEAP = 2e7  # densities, weighted by their cost, for which any cell may have its Hessian
_REACH = 50.0  # nats that any cell may make up


def _rough_evidence(target: Target, cells: Sequence[FitResult]) -> np.ndarray:
    """Laplace's estimate, with the chart's own scales."""
    rough = np.empty(len(cells))
    for batch in target.batches([cell.spec for cell in cells]):
        chart = target.chart([cells[c].spec for c in batch], parameters_of([cells[c] for c in batch]))
        rough[batch] = target.at_anchor(chart, integrate=True).cpu().numpy() + chart.sizes / 2 * math.log(2 * math.pi)
    return np.nan_to_num(rough, nan=-1e300)


def share_effort(target: Target, cells: Sequence[FitResult], everyone: bool) -> tuple[list[FitResult], list[FitResult]]:
    """Of cells at their modes: those that are cheap, might win or lead their model, and those of them to whiten."""
    d, rows = target.source.d, target.source.n_rows
    models, ks = np.array([cell.spec.model.name for cell in cells]), np.array([cell.spec.k for cell in cells])
    sizes = np.array([cell.spec.n_parameters(d, target.equal_weights) for cell in cells])
    rough = np.zeros(len(cells)) if everyone else _rough_evidence(target, cells)
    leads = rough >= np.array([rough[models == model].max() for model in models])
    sure = leads | (ks * sizes * (rows + 200.0 * d) * (1 + d**2 / 64) < _CHEAP)
    behind = (rough.max() - rough - _REACH) / sizes  # in nats per parameter
    refined = sure | (behind < 1 / 2)
    whitened = refined & (sizes <= _WHITENED_UP_TO) & (sure | (sizes <= _LARGE) | (behind < 1 / 16))
    return list(compress(cells, refined)), list(compress(cells, whitened))
