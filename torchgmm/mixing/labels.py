"""Rows whose class is known may go only to that class's components."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.data.labels import UNKNOWN
from torchgmm.em.softmax import Softmax
from torchgmm.mixing.base import Around, Rows


def _classes_of_components(layout: Layout, owners: tuple[int, ...]) -> Tensor:
    """(C, 1). Components past the end of `owners` get a class that no row has."""
    places = np.arange(len(layout.owner)) - layout.bounds[layout.owner]
    return layout.tensor(np.array([*owners, len(owners)])[np.minimum(places, len(owners)), None])


@dataclass(frozen=True, eq=False, kw_only=True)
class WithLabels(Around):
    """Another mixing, whose likelihood becomes that of the rows and their labels together. It serves one source."""

    codes: Tensor  # (1, the source's rows) each one's class, or UNKNOWN
    owners: tuple[int, ...]  # the class of each of a fit's first components

    def assign(
        self, softmax: Softmax, layout: Layout, weight: Tensor, rows: Rows, hard: bool, normalise: bool
    ) -> tuple[Tensor, Tensor | None]:
        codes = rows.columns(self.codes).to(layout.device)
        known = codes != UNKNOWN
        softmax.joint.masked_fill_((codes != layout.derived(_classes_of_components, self.owners)) & known, -torch.inf)
        if not self.leaves_rows:
            return self.inner.assign(softmax, layout, weight, rows, hard, normalise)
        # Noise bears every label alike, so a mislabelled row can be noise. Dividing its density by the number of
        # classes is the same as multiplying the components', and taking that back from the likelihood.
        lift = known.to(softmax.joint.dtype) * math.log2(max(self.owners) + 1)
        softmax.joint.add_(lift)
        logs, unassigned = self.inner.assign(softmax, layout, weight, rows, hard, normalise)
        logs[0] -= (lift if rows.weight is None else lift * rows.weight).sum(dtype=torch.float64)
        return logs, unassigned
