"""How well latent classes fit their discrete columns: over all of them at once, and pair by pair."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.rows import Scores, covariates_at
from torchgmm.data.items import UNSEEN
from torchgmm.families.discrete.dependence import PairTables, class_tables
from torchgmm.nn.mixed import MixedTypeMixture

if TYPE_CHECKING:
    import pandas as pd

_ROWS_PER_PATTERN = 5  # on average; in a sparser table the statistics are far from chi-squared


def as_mixed(gmm: Any) -> MixedTypeMixture:
    if not isinstance(mixture := getattr(gmm, "best", gmm), MixedTypeMixture):
        raise ValueError(
            f"This is about discrete columns, and a {type(mixture).__name__} has none. Pass a fit to a table with "
            "nominal or ordinal columns; column_types says which they are."
        )
    return mixture


def _coded(scores: Scores) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Blocks of rows, their items' codes with NaN for a level that the fit never saw, their weights and places in x."""
    transform = as_mixed(scores.gmm).transform
    for rows, weight, _, places in scores.rows():
        codes = transform.codes(rows)
        yield rows, codes.masked_fill(codes == UNSEEN, torch.nan), weight, places


class GoodnessOfFit(NamedTuple):
    """The observed table of answer patterns against the expected one.

    Attributes:
        g2: The likelihood-ratio statistic G².
        chi2: Pearson's X².
        df: The possible patterns, less one and less the parameters.
        p_value: Of G². NaN if `df` is not positive, or if there are fewer than five rows for each possible pattern.
        n: The number of rows that answer every item, which alone are counted.
    """

    g2: float
    chi2: float
    df: float
    p_value: float
    n: float


@torch.no_grad()
def goodness_of_fit(gmm: Any, x: Any, *, sample_weight: Any = None, weight_type: str | None = None) -> GoodnessOfFit:
    """G² and X² of a model without continuous columns.

    Args:
        gmm: An "LCA" or "trait" mixture, or a result of `fit_select` for its best one.
        x: The rows (n, n_features) that it was fitted to.
        sample_weight: (n,) row weights.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".

    Returns:
        A `GoodnessOfFit`.

    Example:
        >>> import torchgmm
        >>> x = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> result = torchgmm.fit_select(x, 1, "LCA", sample_weight=[30, 10, 10, 30])
        >>> fit = torchgmm.metrics.goodness_of_fit(result, x, sample_weight=[30, 10, 10, 30])
        >>> round(fit.g2, 2), round(fit.chi2, 2), fit.df
        (20.93, 20.0, 1.0)
    """
    from scipy.stats import chi2

    mixture, scores = as_mixed(gmm), Scores(gmm, x, sample_weight, weight_type)
    if mixture.continuous is not None:
        raise ValueError("With continuous columns there is no table of patterns. Use metrics.bivariate_residuals.")
    if mixture.covariates:
        raise ValueError("With covariates, a pattern has no one probability to test. Use metrics.bivariate_residuals.")
    blocks = [torch.column_stack([codes, mixture.log_prob(rows), weight]) for rows, codes, weight, _ in _coded(scores)]
    table = torch.cat(blocks).cpu().numpy()
    if not len(table := table[~np.isnan(table).any(1)]):
        raise ValueError(
            "No row answers every item, so there is no table of patterns. Use metrics.bivariate_residuals."
        )
    _, first, pattern = np.unique(table[:, :-2], return_index=True, return_inverse=True, axis=0)
    observed = np.bincount(pattern.ravel(), table[:, -1]) * scores.scale
    n, log_ratio = observed.sum(), np.log(observed / observed.sum()) - table[first, -2]
    patterns = math.prod(map(float, mixture.transform.items.sizes))
    g2, df = 2 * observed @ log_ratio, patterns - 1 - mixture.n_parameters
    p_value = chi2.sf(g2, df) if df > 0 and n >= _ROWS_PER_PATTERN * patterns else math.nan
    return GoodnessOfFit(*map(float, (g2, observed @ np.exp(log_ratio) - n, df, p_value, n)))


@torch.no_grad()
def bivariate_residuals(
    gmm: Any, x: Any, *, sample_weight: Any = None, weight_type: str | None = None, covariates: Any = None
) -> "pd.DataFrame":
    """Which pairs of discrete columns the clusters do not make independent.

    Args:
        gmm: A mixture with discrete columns, or a result of `fit_select` for its best one.
        x: The rows (n, n_features) that it was fitted to.
        sample_weight: (n,) row weights.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        covariates: Those that it was fitted with, if any. Without them, the expected tables use the overall weights.

    Returns:
        A DataFrame with a row for each pair, `first` and `second`, by falling `residual`. That is Pearson's X² between
        their observed and expected tables, over its `df`; an expected count below 1 divides as 1. The `p_value` is
        from the chi-squared distribution, which is only a guide.

    Example:
        >>> import torchgmm
        >>> x = [[0, 0]] * 30 + [[0, 1], [1, 0]] * 10 + [[1, 1]] * 30
        >>> torchgmm.metrics.bivariate_residuals(torchgmm.fit_select(x, 1, "LCA"), x).residual.round(1).tolist()
        [20.0]
    """
    import pandas as pd

    mixture, scores = as_mixed(gmm), Scores(gmm, x, sample_weight, weight_type, covariates)
    transform = mixture.transform
    tables = PairTables(
        transform.items, transform.items.probabilities(class_tables(mixture.weight, mixture.log_probability)[1])
    )
    for rows, codes, weight, places in _coded(scores):
        given = covariates_at(scores.covariates, places.cpu().numpy())
        tables.add(codes, (mixture(rows, given) if given else mixture.class_joint(rows)).softmax(1), weight)
    first, second, *figures = tables.residuals(scores.scale)
    keys = np.array([transform.key(item.column) for item in transform.items.listed], object)
    columns = dict(
        zip(("first", "second", "residual", "df", "p_value"), (keys[first], keys[second], *figures), strict=True)
    )
    return pd.DataFrame(columns).sort_values("residual", ascending=False, ignore_index=True)
