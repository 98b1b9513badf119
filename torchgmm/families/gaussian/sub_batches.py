"""Parting a batch where some of its models can do with less work than the rest."""

from typing import NamedTuple

import numpy as np

from torchgmm.core.layout import Layout
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian.routes.choice import Route

_ANOTHER_BATCH = 4e7  # multiplications that cost as much as a batch's bookkeeping
_SHORTCUT_FROM = 1e6  # multiplications from which a shortcut repays its own


class Kind(NamedTuple):
    places: np.ndarray  # in the whole batch
    fits: FitBatch
    shortcut: Route | None


def shortcuts(source: Source, layout: Layout, among: np.ndarray, full: bool) -> list[tuple[np.ndarray, Route | None]]:
    """Share out the fits `among` a layout, which all have d × d statistics or all lack them."""
    work = source.n_rows * source.d * (source.d if full else 2)
    found: list[tuple[np.ndarray, Route | None]] = []
    if source.d > 3 and not source.has_missing and layout.sizes[among].sum() * work > _SHORTCUT_FROM:
        able = {} if full else {Route.SPHERICAL: layout.where(lambda model: model.shape == "I")}
        if source.resident or not source.streamed:  # it counts on the same rows in every pass
            able[Route.LINEAR] = layout.where(lambda model: not model.varies and model.kind != "subspace")
        for route, fits in able.items():
            if fits[among].all() or layout.sizes[fits & among].sum() * work > _ANOTHER_BATCH:
                found.append((fits & among, route))
                among = among & ~fits
    return [(fits, route) for fits, route in [*found, (among, None)] if fits.any()]


def kinds(source: Source, fits: FitBatch) -> list[Kind]:
    """Each kind is sorted by K. Diagonal models leave their d × d matrices behind if that outweighs another batch."""
    layout, dense = fits.layout, fits.statistics.scatter.ndim == 3
    diagonal = layout.where(lambda model: model.kind == "diagonal")
    saving = layout.sizes[diagonal].sum() * (source.n_rows + 200 * source.d) * source.d**2
    diagonal &= diagonal.all() or saving > _ANOTHER_BATCH or source.d > 12
    order, found = layout.sizes.argsort(kind="stable"), []
    for among, full in (diagonal, False), (~diagonal, True):
        for chosen, route in shortcuts(source, layout, among, full):
            part = fits.select(places := order[chosen[order]])
            if route == Route.LINEAR and fits.weights is not None:  # each fit would need moments of its own
                route = None
            found.append(Kind(places, part.diagonal() if dense and not full else part, route))
    return found
