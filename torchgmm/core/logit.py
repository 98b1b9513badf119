"""The multinomial logit of clusters on covariates, whether it is fitted with the mixture or after it."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.codes import Codes
from torchgmm.data.variables import Design

if TYPE_CHECKING:
    import pandas as pd

# The standard error, in log odds for one standard deviation of a covariate, from which a likelihood counts as flat.
FLAT = 30.0


class Regression(NamedTuple):
    """A mixture's weights for each row: the softmax of `coefficients` times 1 and the design's q terms."""

    design: Design
    coefficients: Tensor  # (K, 1 + q) in the covariates' units; only their differences between clusters matter
    errors: Tensor | None = None  # (K, K, 1 + q) the standard errors of those differences

    @property
    def n_slopes(self) -> int:
        """What it adds to a mixture's free parameters. The intercepts stand in for the weights."""
        return self.coefficients[1:, 1:].numel()

    def reordered(self, order: Tensor) -> "Regression":
        return Regression(
            self.design, self.coefficients[order], None if self.errors is None else self.errors[order][:, order]
        )

    def to(self, device: torch.device) -> "Regression":
        return Regression(
            self.design, self.coefficients.to(device), None if self.errors is None else self.errors.to(device)
        )

    def log_weights(self, covariates: Any, n_rows: int, codes: Codes) -> Tensor:
        """(n, K), with NaN for a row that lacks a covariate."""
        matrix = torch.from_numpy(self.design.matrix(covariates, n_rows, codes)).to(self.coefficients)
        return torch.addmm(self.coefficients[:, 0], matrix, self.coefficients[:, 1:].T).log_softmax(1)

    def table(self) -> "pd.DataFrame":
        """Against cluster 0, with 95% Wald intervals."""
        odds = (self.coefficients[1:] - self.coefficients[0]).numpy(force=True)
        se = odds * np.nan if self.errors is None else self.errors[0, 1:].numpy(force=True)
        return odds_table(range(1, len(odds) + 1), self.design.terms, odds, se, np.inf, 0.95)


def odds_table(
    clusters: Any, terms: Sequence[str], coefficient: np.ndarray, se: np.ndarray, df: float, level: float
) -> "pd.DataFrame":
    """A row for each entry of `coefficient` (clusters, 1 + terms), tested by Student's t with `df`."""
    import pandas as pd
    from scipy.special import stdtr, stdtrit

    coefficient, se = coefficient.ravel(), se.ravel()
    margin = stdtrit(df, (1 + level) / 2) * se
    with np.errstate(over="ignore"):
        return pd.DataFrame(product(clusters, ["intercept", *terms]), columns=["cluster", "covariate"]).assign(
            coefficient=coefficient,
            se=se,
            p_value=2 * stdtr(df, -abs(coefficient) / se),
            odds_ratio=np.exp(coefficient),
            lower=np.exp(coefficient - margin),
            upper=np.exp(coefficient + margin),
        )


def information(p: np.ndarray, z: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fisher's, for the coefficients on z (n, q) of the clusters whose probabilities are p (n, k)."""
    from scipy.linalg import block_diag

    terms = (p[:, :, None] * z[:, None]).reshape(len(p), -1)
    return block_diag(*np.split(terms.T * weight @ z, p.shape[1])) - terms.T * weight @ terms


def standardised(design: np.ndarray, terms: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """A column of ones beside z-scores, and the matrix that turns their coefficients into those of the design."""
    if len(design) <= design.shape[1] + 1:
        raise ValueError(f"Only {len(design)} rows have every covariate, too few for a regression. Use fewer of them.")
    mean, sd = design.mean(0), np.where(np.ptp(design, 0) > 0, design.std(0), np.inf)
    z = np.c_[np.ones(len(design)), (design - mean) / sd]
    if (redundant := abs(np.diag(np.linalg.qr(z, "r"))[1:]) < 1e-7 * len(z) ** 0.5).any():
        raise ValueError(
            f"{terms[redundant.argmax()]!r} is constant or a combination of the other covariates, on the rows that "
            "have them all. Leave it out."
        )
    unscale = np.diag(np.r_[1, 1 / sd])
    unscale[1:, 0] = -mean / sd
    return z, unscale
