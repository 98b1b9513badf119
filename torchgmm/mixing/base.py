"""Mixing weights that are free or equal, and the contract for other kinds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.logit import Regression
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.em.softmax import Softmax


class Rows(NamedTuple):
    """What is known of a tile's m rows, besides their densities under F fits."""

    weight: Tensor | None  # broadcasts to (F, m)
    labels: Tensor | None  # (F, m) components to which they are held
    missing: Tensor | None  # (m', d) the missing cells of the last m' rows; the others have none
    columns: Callable[[Tensor], Tensor]  # picks these rows out of any (k, the source's rows)


@dataclass(frozen=True, eq=False)
class Mixing:
    """One set of weights for each fit. They are the `weight` of its parameters, and part of its log joint densities."""

    equal: bool = False
    leaves_rows: ClassVar[bool] = False  # whether some rows go to no component
    can_empty: ClassVar[bool] = True  # whether a component with hardly any rows has failed, and is to be refilled
    by_row: ClassVar[bool] = False  # whether equal rows can differ in their weights, and so cannot be pooled

    def m_step(self, layout: Layout, n_k: Tensor, fits: FitBatch | None = None) -> Tensor:
        """(C,) the weights, from summed responsibilities: those of `fits`, or an extrapolation of them."""
        if self.equal:
            return layout.spread(layout.offsets.diff()).double().reciprocal_()
        return n_k / layout.pool(n_k)

    def assign(
        self, softmax: Softmax, layout: Layout, weight: Tensor, rows: Rows, hard: bool, normalise: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Turn the log joint densities into responsibilities.

        Returns the sums (2, F) of `Softmax.assign`, and the weight (F,) of rows that it leaves, if it `leaves_rows`.
        """
        return softmax.assign(rows.weight, hard, rows.labels, normalise), None

    def variations(self, starts: FitBatch) -> FitBatch:
        """These first starts, in as many versions as the weights call for."""
        return starts

    def separated(self, parameters: Any) -> tuple[Any, Any]:
        """One finished fit's parameters, with weights that sum to 1, and its `Background` if it has one."""
        return parameters, None

    def over(self, inner: "Mixing") -> "Mixing":
        """With `inner`'s rule for the weights, such as a share for noise."""
        return inner

    # For a mixing with parameters besides the weights. It keeps them in `FitBatch.mixing`.

    def n_slopes(self, k: int) -> int:
        """How many it has for k components."""
        return 0

    def at(self, source: Source, fits: FitBatch) -> "Mixing":
        """For one E-step with the parameters that `fits` have. Without this, an E-step has the weights alone."""
        return self

    def stepped(self, source: Source, fits: FitBatch, reach: Tensor | None) -> "Mixing":
        """Likewise, after their M-step. Momentum makes the statistics' last change `reach` (C,) times as long."""
        return self

    def select(self, components: Tensor) -> "Mixing":
        """For the part of that E-step which serves these components."""
        return self

    def kept(self, fits: FitBatch, accepted: np.ndarray) -> Any:
        """`fits.mixing`, once the `accepted` (F,) fits have taken on the outcome of that E-step."""
        return None

    def regression(self, weight: Tensor, own: Any) -> Regression | None:
        """What a finished fit reports of them, from its weights and its part of `FitBatch.mixing`."""
        return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Around(Mixing):
    """Changes the log joint densities, and leaves the rest to another mixing."""

    inner: Mixing

    @property
    def leaves_rows(self) -> bool:  # type: ignore[override]
        return self.inner.leaves_rows

    def m_step(self, layout: Layout, n_k: Tensor, fits: FitBatch | None = None) -> Tensor:
        return self.inner.m_step(layout, n_k, fits)

    def variations(self, starts: FitBatch) -> FitBatch:
        return self.inner.variations(starts)

    def separated(self, parameters: Any) -> tuple[Any, Any]:
        return self.inner.separated(parameters)
