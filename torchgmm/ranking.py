"""The fits of one call to `fit_select`, ranked by their criterion. A cell is one model with one K."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from torchgmm.core.criteria import penalty
from torchgmm.core.fit_result import REGULARIZED, FitResult
from torchgmm.data.transform import Transform

if TYPE_CHECKING:
    import pandas as pd

_TIE = 1e-11  # relative; closer criteria differ by rounding alone


@dataclass(eq=False, repr=False)
class RankedFits:
    """The part of a `Result` that is plain data, and is summarised and saved. `Result` describes the fields."""

    cells: list[FitResult]
    transform: Transform
    n: float
    method: str
    criterion: str
    equal_weights: bool
    left_out: dict[str, str]
    notes: list[str]
    labels: Any = None
    sizes: list[float] = field(default_factory=list)
    n_rows: int = 0
    weight_type: str = "auto"

    def _row(self, cell: FitResult) -> dict[str, Any]:
        size, fit = cell.n_parameters(self.transform.d, self.equal_weights), cell.log_likelihood
        bic = 2 * (penalty("bic", size, self.n) - fit)
        return {
            "model": cell.spec.model.name,
            "n_components": cell.spec.k,
            "log_likelihood": fit,
            "n_parameters": size,
            "bic": bic,
            "icl": bic + 2 * cell.entropy,
            "aic": 2 * (penalty("aic", size, self.n) - fit),
            **({"elbo": cell.elbo, "elbo_se": cell.elbo_se} if self.method == "vi" else {}),
            "n_iter": cell.n_iter,
            "status": REGULARIZED if cell.floor else cell.status,
        }

    def loss(self, row: dict[str, Any]) -> float:
        """A row's criterion on BIC's scale, where lower is better.

        Args:
            row: One of `rows`.

        Returns:
            Its BIC, ICL or AIC, or -2 times its ELBO.
        """
        return row[self.criterion] * (-2 if self.criterion == "elbo" else 1)

    @cached_property
    def _ranking(self) -> dict[int, dict[str, Any]]:
        """Each cell's index in `cells` and its table row, best first; ties go to the simplest.

        BIC, ICL and AIC flatter a fit with too few rows for its parameters. Such cells are not trusted, and any
        that would beat all trusted cells go after the other fits.
        """
        rows = [self._row(cell) for cell in self.cells]
        losses = np.nan_to_num([self.loss(row) for row in rows], nan=np.finfo(float).max)
        order = losses.argsort(kind="stable")
        ranks = np.cumsum(np.diff(losses[order], prepend=-math.inf) > _TIE * (abs(losses[order]) + self.n))
        simplicity = [self.cells[c].spec.k for c in order]  # and then the order of fitting, simplest model first
        indices = [c for _, _, c in sorted(zip(ranks.tolist(), simplicity, order.tolist(), strict=True))]
        fitted = [c for c in indices if self.cells[c].parameters is not None]
        first = next((rank for rank, c in enumerate(fitted) if self.cells[c].trusted), 0)
        return {c: rows[c] for c in (*fitted[first:], *fitted[:first], *indices[len(fitted) :])}

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `table` as plain dicts."""
        return list(self._ranking.values())

    @property
    def trusted_rows(self) -> list[dict[str, Any]]:
        """Those `rows` that have a fit and could be chosen."""
        cells = self.cells
        return [row for c, row in self._ranking.items() if cells[c].parameters is not None and cells[c].trusted]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row per cell, best first. Lower is better for bic, icl and aic, and higher for elbo.

        The columns are model, n_components, log_likelihood, n_parameters, bic, icl, aic, n_iter and status, and
        after VI also elbo and its standard error, elbo_se.
        """
        import pandas as pd

        return pd.DataFrame(self.rows)

    def bic_table(self, sign: str | None = None) -> "pd.DataFrame":
        """BIC with K down and models across.

        Args:
            sign: "mclust" negates it, so that higher is better, as mclust prints it.

        Returns:
            A table with NaN where a cell has no fit.
        """
        if sign not in (None, "mclust"):
            raise ValueError(f'Unknown sign={sign!r}. Use "mclust" for higher is better, or leave it out.')
        models = list(dict.fromkeys(cell.spec.model.name for cell in self.cells))
        table = self.table.pivot(index="n_components", columns="model", values="bic")[models]
        return -table if sign else table

    @property
    def winner(self) -> FitResult:
        """The record of the chosen fit, one of `cells`."""
        return self.cells[next(iter(self._ranking))]

    @property
    def history(self) -> np.ndarray:
        """The winner's log-likelihood after each iteration on all rows.

        Under CEM it is the classification likelihood, and under VI each step's noisy estimate of the ELBO.
        """
        return self.winner.history
