"""Tied values, and the step in which a column is recorded around each of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.source import Source

TIE_ROWS = 4096  # a pile that a sample of this size misses is too small to matter to the likelihood


def local_steps(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each of the rising, distinct `values`, the spacing of its neighbours; 0 for a value that occurs only once.

    On a grid that is the grid's step, and beside continuous values it is their mean gap. It is measured over enough
    neighbours to hold a quarter of the value's own count, so that a few imputed values cannot hide a grid.
    """
    wanted = np.minimum(counts, counts.sum() - counts) / 4

    def upwards(values: np.ndarray, counts: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        rows, squares = counts.cumsum(), np.square(counts).cumsum()
        last = np.maximum(rows.searchsorted(rows + wanted), np.arange(1, len(rows) + 1))
        enough, last = last < len(rows), np.minimum(last, len(rows) - 1)
        with np.errstate(invalid="ignore", divide="ignore"):
            effective_values = np.square(rows[last] - rows) / (squares[last] - squares)
            return np.where(enough, (values[last] - values) / np.fmax(effective_values, 1), np.inf)

    step = np.minimum(upwards(values, counts, wanted), upwards(-values[::-1], counts[::-1], wanted[::-1])[::-1])
    return np.where((counts >= 2) & (step < np.inf), step, 0.0)


class Ties(NamedTuple):
    """Each column's distinct values, padded to one length L."""

    borders: Tensor  # (d, L - 1) halfway between neighbouring values
    steps: Tensor  # (d, L)
    finest: Tensor  # (d,) the least of them that is not 0

    def step_at(self, mean: Tensor, variance: Tensor | None = None) -> Tensor:
        """(C, d) the step at the value nearest to each mean.

        A component that is wider than that step is not collapsing onto the value, and gets the column's finest step.
        """
        step = self.steps.gather(1, torch.searchsorted(self.borders, mean.T.contiguous())).T
        return step if variance is None else step.where(variance < step.square(), step.minimum(self.finest))


def _find_ties(source: Source) -> Ties | None:
    x, row_weight, _ = source.sample(TIE_ROWS).rows()
    columns = x.T.contiguous().cpu().numpy()
    weight = np.ones(len(x)) if row_weight is None else row_weight.cpu().numpy()
    if source.weight_type == "sampling":  # a heavy row is still one observation
        weight = (weight > 0).astype(float)
    repeats = (np.diff(np.sort(columns)) == 0).any(1) | (weight.max() >= 2)
    found = {}
    for column in np.flatnonzero(repeats):
        counted = ~np.isnan(columns[column]) & (weight > 0)
        values, places = np.unique(columns[column, counted], return_inverse=True)
        if len(values) > 1:
            found[column] = values, local_steps(values, np.bincount(places, weight[counted]))
    if not found:
        return None
    longest = max(len(values) for values, _ in found.values())
    borders, steps = np.full((source.d, longest - 1), np.inf), np.zeros((source.d, longest))
    for column, (values, step) in found.items():
        borders[column, : len(values) - 1], steps[column, : len(values)] = (values[1:] + values[:-1]) / 2, step
    finest = steps.min(1, where=steps > 0, initial=np.inf)
    return Ties(*(torch.from_numpy(part).to(source.device) for part in (borders, steps, finest)))


def ties_of(source: Source) -> Ties | None:
    """In working coordinates; None if no column has ties."""
    if Ties not in source.cache:
        source.cache[Ties] = _find_ties(source)
    return source.cache[Ties]
