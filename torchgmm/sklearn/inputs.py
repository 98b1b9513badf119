"""From scikit-learn's conventions for rows and seeds to torchgmm's."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from torchgmm.data.arrays import as_numbers, as_table, like_input
from torchgmm.data.frames import as_pandas, is_pandas
from torchgmm.data.text import declared_columns


def has_categories(X: Any) -> bool:
    """Whether X is a data frame with text, categories or dates."""
    return is_pandas(X, "DataFrame") and any(own.kind != "boolean" for own in declared_columns(X).values())


def checked_rows(estimator: BaseEstimator, X: Any, **checks: Any) -> Any:
    """X as scikit-learn checks it, but with its column names, which the summary and the saved model use."""
    X = like_input(X, None) if isinstance(X, torch.Tensor) else as_pandas(X)
    if isinstance(X, np.ma.MaskedArray):
        X = as_numbers(X)  # scikit-learn would drop the mask, and read what lies under it
    if not is_pandas(X, "DataFrame"):
        return validate_data(estimator, X, ensure_all_finite="allow-nan", **checks)
    if hasattr(estimator, "column_types") and has_categories(X):
        return validate_data(estimator, X, skip_check_array=True, reset=checks["reset"])
    # scikit-learn would turn a sparse frame into a matrix, and forget names that are numbers.
    frame = type(X)(as_table(X), columns=X.columns, copy=False)
    validate_data(estimator, frame, ensure_all_finite="allow-nan", **checks)
    return frame


def fitted_rows(estimator: BaseEstimator, X: Any) -> Any:
    """Rows for a fitted estimator to score."""
    check_is_fitted(estimator)
    return checked_rows(estimator, X, reset=False)


def select_options(estimator: BaseEstimator) -> dict[str, Any]:
    """The estimator's parameters as arguments of `fit_select`. Without a `random_state` the seed is 0."""
    options = estimator.get_params(deep=False)
    seed = options.pop("random_state") or 0
    return options | {"seed": int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))}
