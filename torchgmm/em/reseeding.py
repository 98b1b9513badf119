"""Refilling components that have lost all their rows."""

from typing import Any

import numpy as np

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import each, join, take
from torchgmm.data.source import Source
from torchgmm.families.base import Family

EMPTY = 0.01  # rows; a component that is fading away has about a tenth of this when EM converges
MOST_RESEEDINGS = 5  # for one fit; with fewer distinct rows than components, some component empties every time


def reseeded(source: Source, family: Family, layout: Layout, statistics: Any, empty: np.ndarray) -> Any:
    """Each `empty` component (C,) takes half of another in its fit, the widest first."""
    widths = family.widths(source, statistics).cpu().numpy()
    parents, refilled = [], []
    for fit in np.flatnonzero(layout.any(empty)):
        own = np.arange(layout.bounds[fit], layout.bounds[fit + 1])
        full = own[~empty[own]]
        count = min(len(full), len(own) - len(full))
        parents += full[(-widths[full]).argsort(kind="stable")[:count]].tolist()
        refilled += own[empty[own]][:count].tolist()
    if not parents:
        return statistics
    places = layout.tensor(np.array(parents + refilled))
    halves = join(family.split(source, take(statistics, places[: len(parents)]), places.new_zeros(len(parents))))
    statistics, empty = each(lambda old, new: old.index_copy(0, places, new), statistics, halves), empty.copy()
    empty[refilled] = False
    return reseeded(source, family, layout, statistics, empty)
