"""Relating clusters to other variables after the fit, with a correction for the rows that are misclassified.

Step 1 fits the mixture, step 2 assigns each row to its likeliest cluster, and step 3 relates those assignments to the
variables. The posteriors say how often step 2 errs, and step 3 undoes that. Standard errors come from a bootstrap that
refits the mixture too, since the rate of error is itself estimated.
"""

from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from torchgmm.assess.bootstrap import Bootstrap, Refits
from torchgmm.assess.fitted import Fitted
from torchgmm.assess.trainable import as_trainable
from torchgmm.assess.true_classes import Logit, bch_means, error_rates
from torchgmm.core.counts import is_count, whole_number
from torchgmm.core.logit import odds_table
from torchgmm.data.arrays import as_tensor
from torchgmm.data.codes import checked_codes
from torchgmm.data.variables import Design, Variable, check_same_order, named_columns, refuse_codes_in
from torchgmm.nn.posterior import checked_level

if TYPE_CHECKING:
    import pandas as pd

Estimator = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of row weights (n,) and error rates (K, K)


class _Assignments:
    """Step 2: the rows' `labels` and `weight`, and `errors`, the chance of each label (across) in each true cluster."""

    def __init__(
        self, gmm: Fitted, x: Any, sample_weight: Any, weight_type: str | None, covariates: Any = None
    ) -> None:
        self.bootstrap = bootstrap = Bootstrap(gmm, x, sample_weight, weight_type, covariates=covariates)
        self.labels, self.weight = bootstrap.labels.numpy(force=True), bootstrap.weight.numpy(force=True)
        self.k = k = bootstrap.gmm.n_components
        if k == 1:
            raise ValueError("The mixture has one cluster, so there is nothing to compare. Use a fit with more.")
        if not (sizes := np.bincount(self.labels, self.weight, k)).all():
            raise ValueError(
                f"Cluster {sizes.argmin()} is no row's likeliest, so the assignments say nothing about it. "
                "Use a fit with fewer components."
            )
        posterior = as_tensor(bootstrap.gmm.predict_proba(x)).numpy(force=True)
        self.errors = error_rates(posterior.T @ (np.eye(k)[self.labels] * self.weight[:, None]))

    def resampled(self, estimate: Estimator, n_refits: int, seed: int) -> np.ndarray:
        """The estimate for each resample, along a first axis.

        Rows keep their labels. Any rule of assignment serves, so long as its rates of error are known.
        """

        def keep(refits: Refits) -> list[np.ndarray]:
            errors = error_rates(self.bootstrap.expected_rows(refits))
            return list(map(estimate, refits.weights.numpy(force=True) * self.weight, errors))

        n_refits, seed = whole_number("n_refits", n_refits, 2), whole_number("seed", seed, 0)
        return np.concatenate(self.bootstrap.run(n_refits, 0, seed, keep)[0])


def _columns(gmm: Fitted, x: Any, table: Any, argument: str, missing: Any, n: int) -> dict[str, Any]:
    """The other variables by name, with their no-data codes as missing cells."""
    check_same_order(x, table, argument)
    if (codes := checked_codes(missing)) is not None:
        return named_columns(table, n, argument, codes)
    refuse_codes_in(columns := named_columns(table, n, argument, as_trainable(gmm).transform.missing))
    return columns


def _wald_test(means: np.ndarray, draws: np.ndarray) -> dict[str, float]:
    """Whether all clusters have the same `means` (K, q), given their draws (B, K, q)."""
    from scipy.stats import f

    differences, spread = (means[1:] - means[0]).ravel(), (draws[:, 1:] - draws[:, :1]).reshape(len(draws), -1)
    count, df = spread.shape
    if not (df and count > df and np.isfinite(differences).all() and spread.any()):
        return {"statistic": np.nan, "df": df, "p_value": np.nan}
    statistic = differences @ np.linalg.pinv(np.atleast_2d(np.cov(spread.T)), hermitian=True) @ differences
    # Hotelling's distribution, which is chi-squared if there are many draws.
    return {
        "statistic": statistic,
        "df": df,
        "p_value": f.sf(statistic * (count - df) / df / (count - 1), df, count - df),
    }


def _outcome_table(outcome: Variable, means: np.ndarray, draws: np.ndarray, level: float) -> "pd.DataFrame":
    import pandas as pd
    from scipy.stats import t

    draws = draws[np.isfinite(draws).all((1, 2))]  # a resample may hold no value for some cluster
    if len(draws) < 2:
        raise ValueError(f"{outcome.name!r} has no value in some cluster, so it cannot be compared. Leave it out.")
    se = draws.std(0, ddof=1)
    margin = t.ppf((1 + level) / 2, len(draws) - 1) * se  # Student's t allows for an se that comes from so many draws
    free = slice(1 if outcome.levels else 0, None)  # shares sum to 1
    figures = {"mean": means, "se": se, "lower": means - margin, "upper": means + margin}
    keys = product([outcome.name], outcome.levels or [None], range(len(means)))
    table = pd.DataFrame(keys, columns=["outcome", "level", "cluster"], dtype=object).astype({"cluster": int})
    test = _wald_test(means[:, free], draws[..., free])
    return table.assign(**{name: values.T.ravel() for name, values in figures.items()}, **test)


@torch.inference_mode()
def class_means(
    gmm: Fitted,
    x: Any,
    outcomes: Any,
    *,
    level: float = 0.95,
    missing: Any = None,
    n_refits: int = 200,
    sample_weight: Any = None,
    weight_type: str | None = None,
    covariates: Any = None,
    seed: int = 0,
) -> "pd.DataFrame":
    """The mean of other variables in each cluster, corrected for misclassification by the BCH method.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: The rows (n, n_features) that it was fitted to, as a table or a memmap.
        outcomes: A table or vector with a row for each row of x. For text, categories and booleans, each level's share
            is estimated. A missing cell leaves its row out for that outcome alone.
        level: The probability inside each confidence interval.
        missing: No-data codes in those variables, or () for none. By default they are the fit's, and any other value
            that looks like one is refused.
        n_refits: The number of bootstrap resamples behind the standard errors. Each refits the mixture.
        sample_weight: (n,) row weights, as in `fit_select`.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        covariates: Those that the mixture was fitted with, if any, for the refits.
        seed: The same seed gives the same resamples.

    Returns:
        A DataFrame with a row for each `outcome`, `level` (None for a measurement) and `cluster`. It has the `mean` or
        share, its `se`, `lower` and `upper`, and on each of an outcome's rows the Wald test that all clusters are
        alike in it: `statistic`, `df` and `p_value`. A corrected share can fall a little outside 0 to 1.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x = load_iris(as_frame=True).data
        >>> width = x.pop("petal width (cm)")
        >>> result = torchgmm.fit_select(x, 2, "VVV")
        >>> torchgmm.metrics.class_means(result, x, width)["mean"].round(2).tolist()
        [1.68, 0.25]
    """
    import pandas as pd

    level, assigned = checked_level(level), _Assignments(gmm, x, sample_weight, weight_type, covariates)
    columns = _columns(gmm, x, outcomes, "outcomes", missing, len(assigned.labels))
    outcomes = [Variable.of(*own) for own in columns.items()]
    values = [own.values(columns[own.name]) for own in outcomes]
    estimate = bch_means(np.concatenate(values, 1), assigned.labels, assigned.k)
    means, draws = estimate(assigned.weight, assigned.errors), assigned.resampled(estimate, n_refits, seed)
    ends = np.cumsum([own.shape[1] for own in values[:-1]], dtype=int)
    parts = zip(outcomes, np.split(means, ends, -1), np.split(draws, ends, -1), strict=True)
    return pd.concat([_outcome_table(*part, level) for part in parts], ignore_index=True)


@torch.inference_mode()
def class_predictors(
    gmm: Fitted,
    x: Any,
    covariates: Any,
    *,
    reference: int = 0,
    level: float = 0.95,
    missing: Any = None,
    n_refits: int = 200,
    sample_weight: Any = None,
    weight_type: str | None = None,
    seed: int = 0,
) -> "pd.DataFrame":
    """How other variables predict the clusters: a multinomial logit in three steps, corrected for misclassification.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: The rows (n, n_features) that it was fitted to, as a table or a memmap.
        covariates: A table or vector with a row for each row of x. All enter one regression. The levels of text,
            categories and booleans are compared with the first. Rows with a missing cell here are left out.
        reference: The cluster against which the odds are taken.
        level: The probability inside each confidence interval.
        missing: No-data codes in those variables, or () for none. By default they are the fit's, and any other value
            that looks like one is refused.
        n_refits: The number of bootstrap resamples behind the standard errors. Each refits the mixture.
        sample_weight: (n,) row weights, as in `fit_select`.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        seed: The same seed gives the same resamples.

    Returns:
        A DataFrame with a row for each other `cluster` and each `covariate`, after "intercept". It has the log odds
        ratio as `coefficient`, its `se` and `p_value`, and the `odds_ratio` with its `lower` and `upper` limits. Where
        a covariate tells clusters apart perfectly, no finite estimate exists, and `se` is inf.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x = load_iris(as_frame=True).data
        >>> width = x.pop("sepal width (cm)")
        >>> result = torchgmm.fit_select(x, 2, "VVV")
        >>> torchgmm.metrics.class_predictors(result, x, width)[["covariate", "coefficient"]].round(1)
                  covariate  coefficient
        0         intercept        -15.7
        1  sepal width (cm)          4.8
    """
    if as_trainable(gmm).covariates:
        raise ValueError(
            "The mixture already has covariates, and three steps start from a fit without any. Read its coefficients, "
            "or add these to covariates= in the fit."
        )
    level, assigned = checked_level(level), _Assignments(gmm, x, sample_weight, weight_type)
    if not is_count(reference, 0) or reference >= assigned.k:
        raise ValueError(f"reference={reference!r} is no cluster. Give a whole number from 0 to {assigned.k - 1}.")
    covariates = _columns(gmm, x, covariates, "covariates", missing, n := len(assigned.labels))
    design = Design.of(covariates, n)
    logit = Logit(
        design.matrix(covariates, n), design.terms, assigned.labels, assigned.weight, assigned.errors, int(reference)
    )
    draws = assigned.resampled(logit.moved, n_refits, seed)
    draws = draws[np.isfinite(draws).all((1, 2))]
    se = np.where(logit.unbounded, np.inf, draws.std(0, ddof=1))
    return odds_table(logit.others, design.terms, logit.coefficients, se, len(draws) - 1, level)
