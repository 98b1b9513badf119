"""Log odds between components for rows that are far from all of them.

At 1e20 standard deviations a squared distance is 1e40, and rounding swallows the difference between two components
with the same covariance, which is of order 1e20. Here that difference is formed first: for whitened offsets y and z,
|y|² - |z|² = (y - z)·(y + z), and in y - z the row's own terms cancel exactly.
"""

import torch
from torch import Tensor

from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.missing.conditional import cells_per_row, complete
from torchgmm.families.gaussian.parameters import Parameters

# The size of a log density, per column, beyond which its rounding would show in a posterior.
_FAR = {torch.float32: 1e2, torch.float64: 1e6}
_ROUNDING = 1e-14  # by which two equal matrix products may differ, relative to their size


def are_far(joint: Tensor, d: int) -> Tensor:
    """(m,) from the rows' log joint densities (m, C) on d columns. A row that has overflowed is far."""
    return ~(joint.detach().amax(1).abs() < _FAR[joint.dtype] * d)


def log_odds(p: Parameters, x: Tensor, k: int) -> Tensor:
    """(m, C) `log_odds_of_complete` for any number of rows, in which NaN is a missing cell."""
    size = max(tile_cells(x.device) // cells_per_row(p, int(x.isnan().sum(1).max())), 16)
    return torch.cat([_log_odds_of_observed(p, part, k) for part in x.split(size)])


def log_odds_of_complete(p: Parameters, x: Tensor, k: int) -> Tensor:
    """(m, C) log joint densities of float64 rows, less that of the likeliest among each `k` components in turn."""
    return _against_likeliest(
        p, x.expand(len(p.mean), -1, -1), -p.mean[:, None], reference.log_normaliser(p)[:, None], k
    )


def _log_odds_of_observed(p: Parameters, x: Tensor, k: int) -> Tensor:
    if not (missing := x.isnan()).any():
        return log_odds_of_complete(p, x, k)
    # A completed offset is linear in the row and in the mean, so each can be completed by itself.
    row = complete(p._replace(mean=torch.zeros_like(p.mean)), x, missing)
    mean = complete(p, torch.zeros_like(x), missing)
    return _against_likeliest(p, row.offset, mean.offset, reference.log_normaliser(p)[:, None] + row.log_volume, k)


def _against_likeliest(p: Parameters, row: Tensor, mean: Tensor, constant: Tensor, k: int) -> Tensor:
    """For offsets `row` + `mean` (C, m, d), and log densities `constant` (C, m) at an offset of zero."""
    terms = reference.whitened(p, row), reference.whitened(p, mean), constant[..., None]
    row, mean, constant = (term.unflatten(0, (-1, k)) for term in terms)
    white = row + mean
    odds = constant - 0.5 * white.square().sum(3, keepdim=True)
    # The first choice of the likeliest may be a tie that rounding made, so it is chosen twice.
    for _ in range(2):
        best = odds.argmax(1, keepdim=True)
        step = row - _at(row, best)
        if p.axes is not None:
            rounded = step.abs() <= _ROUNDING * row.abs().amax(3, keepdim=True)
            step = step - step.detach() * rounded
        squares = (step + (mean - _at(mean, best))) * (white + _at(white, best))
        odds = constant - _at(constant, best) - 0.5 * squares.sum(3, keepdim=True)
    return odds.flatten(0, 1).squeeze(2).T


def _at(values: Tensor, component: Tensor) -> Tensor:
    """Each row's entry of `values` (G, k, m, d) for its own `component` (G, 1, m, 1). Either may broadcast over m."""
    values = values.expand(-1, -1, component.shape[2], -1)
    return values.gather(1, component.expand(-1, -1, -1, values.shape[3]))
