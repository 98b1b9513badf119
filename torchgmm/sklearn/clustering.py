"""A scikit-learn estimator over `fit_select`."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from torchgmm.assess.internal import fit_indices
from torchgmm.bayes.prior import Prior
from torchgmm.data.devices import CPU
from torchgmm.data.reader import TableReader, joined
from torchgmm.em.batch import Status
from torchgmm.families.gaussian.dims import Dims
from torchgmm.nn import GaussianMixture
from torchgmm.search.config import FIRST_SAMPLE
from torchgmm.selection import fit_select
from torchgmm.sklearn.input_space import input_covariances, input_means, left_out_moments
from torchgmm.sklearn.inputs import checked_rows, fitted_rows, has_categories, select_options


def _fits_by_em(estimator: "ModelBasedClustering") -> bool:
    if estimator.method != "em":
        raise AttributeError(f'partial_fit is online EM, and method is {estimator.method!r}. Use method="em".')
    return True


def _joined(batches: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """The rows of all batches, as a frame if the first is one, and their weights."""
    rows, weight = joined([next(TableReader(*batch).blocks(CPU, len(batch[0]))) for batch in batches])
    first = batches[0][0]
    return type(first)(rows.numpy(), columns=first.columns) if hasattr(first, "columns") else rows.numpy(), weight


@dataclass(eq=False, repr=False)
class ModelBasedClustering(ClusterMixin, BaseEstimator):
    """A mixture whose covariance model and number of components are chosen from the data.

    `torchgmm.fit_select` describes each parameter in full.

    Args:
        n_components: One K or several. The default is 1 to 9, and more if the rows hold more distinct clusters.
        models: Names such as "VVV", families such as "diagonal", or "auto".
        method: "em", "cem" (classification EM), or, with Pyro, "map" or "vi".
        criterion: "bic", "icl", "aic" or "elbo". The default is "bic", or "elbo" under "vi".
        init: "search", "hierarchical", "kmeans++", "random", labels (n,) or a fitted mixture.
        column_types: "continuous", "nominal" or "ordinal" for all columns, or a dict for some. By default a data frame
            with text or categories is typed as in `fit_select`, and a table of numbers alone is all continuous.
        weight_type: How `fit` reads `sample_weight`: "frequency", "sampling" or "auto".
        missing: No-data codes, such as -9999, to read as missing cells, as NaN always is.
        dims: The size of subspace models: an int, one per component, "scree" or "bic".
        equal_weights: Hold every mixing proportion at 1/K.
        standardize: Fit on z-scores. Parameters and densities are still reported in the original units.
        reduce: Fit on principal components: this many, or enough for this fraction of the variance.
        reg_covar: A number to add to every variance, or "auto" to floor only the fits that collapse.
        prior: A `torchgmm.Prior`, for "map" and "vi".
        tol: Stop every fit when it has less than this many nats left to gain.
        max_iter: The most iterations for one fit.
        random_state: The seed of the fit and of `sample`. With None the fit uses seed 0, so it repeats.
        device: Where the fit runs.

    Attributes:
        result_: The whole `Result`, with the fit of every model and K.
        mixture_: The chosen `GaussianMixture`, or with discrete columns a `MixedTypeMixture`, with `probabilities`.
        model_, n_components_: Its model's name and its K.
        weights_, means_, covariances_: Its parameters as arrays, over every column of X and in X's units. A column
            that the fit left out has its mean and variance within each cluster, and no covariance with others.
            With text or discrete columns in X, they cover only the continuous columns that were fitted.
        labels_: The cluster of each training row.
        n_iter_, converged_: The chosen fit's iterations, and whether it stopped before `max_iter`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from torchgmm.sklearn import ModelBasedClustering
        >>> fitted = ModelBasedClustering(range(1, 5), ["EEE", "VEV"]).fit(load_iris().data)
        >>> fitted.model_, fitted.n_components_
        ('VEV', 2)
    """

    n_components: int | Iterable[int] | None = None
    models: str | Iterable[str] = "auto"
    method: str = "em"
    _: KW_ONLY
    criterion: str | None = None
    init: Any = "search"
    column_types: str | Mapping[Any, str] | None = None
    weight_type: str = "auto"
    missing: float | Iterable[float] | None = None
    dims: Dims | None = None
    equal_weights: bool = False
    standardize: bool = False
    reduce: int | float | None = None
    reg_covar: float | str = "auto"
    prior: Prior | None = None
    tol: float | None = None
    max_iter: int | None = None
    random_state: int | np.random.RandomState | None = None
    device: torch.device | str | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit every model and K, and keep the best.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.
            y: Ignored.
            sample_weight: (n,) row weights, which are read as `weight_type` says.

        Returns:
            The estimator itself.
        """
        self._first_batches: list[tuple[Any, Any]] = []  # rows and weights, while `partial_fit` may still choose again
        return self._fit(checked_rows(self, X, reset=True, ensure_min_samples=2), sample_weight)

    @available_if(_fits_by_em)
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch, by a step of online EM. It goes on from `fit`, or else starts with one.

        A first batch may be too small to choose from. So without `fit`, the first 2,000 rows are kept, and the model
        and K are chosen again each time their number doubles. From then on, each cluster keeps its number.

        Args:
            X: Rows (n, n_features). NaN is a missing cell. A first batch needs at least two rows, and at least K.
            y: Ignored.
            sample_weight: (n,) row weights.

        Returns:
            The estimator itself, whose `labels_` are those of this batch.
        """
        fitted = hasattr(self, "mixture_")
        rows = fitted_rows(self, X) if fitted else checked_rows(self, X, reset=True, ensure_min_samples=2)
        if self._types(rows) != "continuous" or (fitted and self._left_out is None):
            raise ValueError(
                "partial_fit is online EM, which takes only continuous columns. Drop the others and column_types, "
                "or pass all rows to fit."
            )
        if not fitted:
            self._fit(rows, sample_weight)
            self._first_batches = [deepcopy((rows, sample_weight))] if len(rows) < FIRST_SAMPLE else []
            return self
        kept = self._first_batches
        batches = [*kept, deepcopy((rows, sample_weight))] if kept else []
        if (seen := sum(len(batch) for batch, _ in batches)) >= min(2 * self.result_.n_rows, FIRST_SAMPLE):
            self._fit(*_joined(batches))
        else:
            self.mixture_.update(rows, sample_weight=sample_weight)
        self._first_batches, self.labels_ = batches if seen < FIRST_SAMPLE else [], self.mixture_.predict(rows)
        return self

    def _types(self, rows: Any) -> Any:
        return self.column_types or (None if has_categories(rows) or self.models in ("LCA", "trait") else "continuous")

    def _fit(self, rows: Any, sample_weight: Any) -> Self:
        options = select_options(self) | {"column_types": self._types(rows)}
        self.result_ = fit_select(rows, sample_weight=sample_weight, **options)
        self.mixture_, self.labels_ = self.result_.best, self.result_.labels
        plain = isinstance(self.mixture_, GaussianMixture) and not has_categories(rows)
        self._left_out: Any = left_out_moments(self.mixture_, rows, sample_weight) if plain else None
        self.model_, self.n_components_ = self.mixture_.model, self.mixture_.n_components
        self.n_iter_, self.converged_ = self.result_.winner.n_iter, self.result_.winner.status == Status.OK.text
        return self

    @property
    def weights_(self) -> np.ndarray:
        """(K,) the mixing proportions."""
        return self.mixture_.weights.numpy(force=True)

    @property
    def means_(self) -> np.ndarray:
        """(K, n_features) the components' means."""
        if self._left_out is None:
            return self.mixture_.means.numpy(force=True)
        return self._with_left_out(self._left_out[0], input_means(self.mixture_))

    @property
    def covariances_(self) -> np.ndarray:
        """(K, n_features, n_features) for every model, built on demand: for wide data it dwarfs the model itself."""
        if self._left_out is None:
            return self.mixture_.covariances.numpy(force=True)
        used, kept = input_covariances(self.mixture_), self.mixture_.transform.columns.cpu().numpy()
        if len(kept) == self.n_features_in_:
            return used
        whole, every = np.zeros((len(used), self.n_features_in_, self.n_features_in_)), np.arange(self.n_features_in_)
        whole[:, every, every] = self._left_out[1]
        whole[:, kept[:, None], kept] = used
        return whole

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable component.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            (n,) whole numbers from 0 to K - 1.
        """
        rows = fitted_rows(self, X)
        return self.mixture_.predict(rows)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior probabilities of the components.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            (n, K), with rows that sum to 1.
        """
        rows = fitted_rows(self, X)
        return self.mixture_.predict_proba(rows)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            (n,) in X's units, over the columns that the fit kept.
        """
        rows = fitted_rows(self, X)
        return self.mixture_.log_prob(rows)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density, which a grid search maximises.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.
            y: Ignored.
            sample_weight: (n,) row weights.

        Returns:
            The weighted mean of `score_samples`, without the rows that have nothing observed.
        """
        rows = fitted_rows(self, X)
        indices = fit_indices(self.mixture_, rows, sample_weight=sample_weight)
        return indices.log_likelihood / indices.n

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion on X.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            -2 log L + p log n, for p free parameters. Lower is better.
        """
        rows = fitted_rows(self, X)
        return fit_indices(self.mixture_, rows).bic

    def aic(self, X: Any) -> float:
        """Akaike's information criterion on X.

        Args:
            X: Rows (n, n_features). NaN is a missing cell.

        Returns:
            -2 log L + 2p, for p free parameters. Lower is better.
        """
        rows = fitted_rows(self, X)
        return fit_indices(self.mixture_, rows).aic

    def sample(self, n_samples: int = 1) -> tuple[Any, np.ndarray]:
        """Draw rows from the mixture. Without `random_state`, each call differs.

        Args:
            n_samples: The number of rows.

        Returns:
            The rows (n_samples, n_features), and the component (n_samples,) that each came from; -1 for noise.
            With text or discrete columns, the rows are those of `mixture_.sample`: a data frame if they hold text.
        """
        check_is_fitted(self)
        seed = None if self.random_state is None else int(check_random_state(self.random_state).randint(2**31))
        drawn = self.mixture_.sample(n_samples, seed)
        rows, components = (own.numpy(force=True) if isinstance(own, torch.Tensor) else own for own in drawn)
        if self._left_out is not None and rows.shape[1] < self.n_features_in_:
            mean, variance = self._left_out[:, components]
            rows = self._with_left_out(np.random.default_rng(seed).normal(mean, variance**0.5, mean.shape), rows)
        return rows, components

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.reduce is None
        return tags

    def _with_left_out(self, left_out: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """A copy of `left_out` (m, n_features), with `kept` in the columns that the mixture describes."""
        whole = left_out.copy()
        whole[:, self.mixture_.transform.columns.cpu().numpy()] = kept
        return whole
