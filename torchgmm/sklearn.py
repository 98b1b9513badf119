"""A scikit-learn estimator over `fit_select`."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from torchgmm.assess.input_space import input_covariances, input_means, left_out_moments
from torchgmm.assess.internal import fit_indices
from torchgmm.data.arrays import as_table, like_input
from torchgmm.data.frames import as_pandas, is_pandas
from torchgmm.em.batch import Status
from torchgmm.families.gaussian.dims import Dims
from torchgmm.selection import fit_select


class ModelBasedClustering(ClusterMixin, BaseEstimator):
    """A Gaussian mixture whose covariance model and number of components are chosen from the data.

    The parameters are those of `torchgmm.fit_select`, with `random_state` for its `seed`; None means seed 0.

    Attributes:
        result_: The whole `Result`, with every cell's fit.
        mixture_: The chosen `GaussianMixture`.
        model_, n_components_: Its model's name and its K.
        weights_, means_, covariances_: Its parameters as arrays, over every column of X and in X's units. A column
            that the fit left out has its mean and variance within each cluster, and no covariance with others.
        labels_: The cluster of each training row.
        n_iter_, converged_: The chosen fit's iterations, and whether it stopped before `max_iter`.
    """

    def __init__(
        self,
        n_components: int | Iterable[int] | None = None,
        models: str | Iterable[str] = "auto",
        method: str = "em",
        *,
        criterion: str | None = None,
        init: Any = "search",
        weight_type: str = "auto",
        missing: float | Iterable[float] | None = None,
        dims: Dims | None = None,
        equal_weights: bool = False,
        standardize: bool = False,
        reduce: int | float | None = None,
        reg_covar: float | str = "auto",
        prior: Any = None,
        tol: float | None = None,
        max_iter: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.n_components = n_components
        self.models = models
        self.method = method
        self.criterion = criterion
        self.init = init
        self.weight_type = weight_type
        self.missing = missing
        self.dims = dims
        self.equal_weights = equal_weights
        self.standardize = standardize
        self.reduce = reduce
        self.reg_covar = reg_covar
        self.prior = prior
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit every cell and keep the best. `weight_type` says how `sample_weight` is read."""
        rows = self._rows(X, reset=True, ensure_min_samples=2)
        options = self.get_params(deep=False)
        seed = options.pop("random_state") or 0
        seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        self.result_ = fit_select(rows, sample_weight=sample_weight, seed=int(seed), **options)
        self.mixture_, self.labels_ = self.result_.best, self.result_.labels
        self._left_out = left_out_moments(self.mixture_, rows, sample_weight)
        self.model_, self.n_components_ = self.mixture_.model, self.mixture_.n_components
        self.n_iter_, self.converged_ = self.result_.winner.n_iter, self.result_.winner.status == Status.OK.text
        return self

    @property
    def weights_(self) -> np.ndarray:
        return self.mixture_.weights.numpy(force=True)

    @property
    def means_(self) -> np.ndarray:
        whole = self._left_out[0].copy()
        whole[:, self.mixture_.transform.columns.cpu().numpy()] = input_means(self.mixture_)
        return whole

    @property
    def covariances_(self) -> np.ndarray:
        """(K, d, d) for every model, built on demand: for wide data it dwarfs the model itself."""
        used, kept = input_covariances(self.mixture_), self.mixture_.transform.columns.cpu().numpy()
        if len(kept) == self.n_features_in_:
            return used
        whole, every = np.zeros((len(used), self.n_features_in_, self.n_features_in_)), np.arange(self.n_features_in_)
        whole[:, every, every] = self._left_out[1]
        whole[:, kept[:, None], kept] = used
        return whole

    def predict(self, X: Any) -> np.ndarray:
        return self._measure("predict", X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._measure("predict_proba", X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density."""
        return self._measure("log_prob", X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density, which a grid search maximises. Rows with nothing observed do not count."""
        check_is_fitted(self)
        found = fit_indices(self.mixture_, self._rows(X, reset=False), sample_weight=sample_weight)
        return found.log_likelihood / found.n

    def bic(self, X: Any) -> float:
        """-2 log L + p log n on X. Lower is better."""
        return self._criterion("bic", X)

    def aic(self, X: Any) -> float:
        """-2 log L + 2p on X. Lower is better."""
        return self._criterion("aic", X)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows drawn from the mixture, and their components. Without `random_state`, each call differs."""
        check_is_fitted(self)
        seed = None if self.random_state is None else int(check_random_state(self.random_state).randint(2**31))
        rows, components = self.mixture_.sample(n_samples, seed)
        return rows.numpy(force=True), components.numpy(force=True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.reduce is None
        return tags

    def _rows(self, X: Any, **checks: Any) -> Any:
        """X as scikit-learn checks it, but with its column names, which the summary and the saved model use."""
        X = like_input(X, None) if isinstance(X, torch.Tensor) else as_pandas(X)
        if not is_pandas(X, "DataFrame"):
            return validate_data(self, X, ensure_all_finite="allow-nan", **checks)
        # scikit-learn would turn a sparse frame into a matrix, and forget names that are numbers.
        frame = type(X)(as_table(X), columns=X.columns, copy=False)
        validate_data(self, frame, ensure_all_finite="allow-nan", **checks)
        return frame

    def _measure(self, name: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return getattr(self.mixture_, name)(self._rows(X, reset=False))

    def _criterion(self, name: str, X: Any) -> float:
        check_is_fitted(self)
        return getattr(fit_indices(self.mixture_, self._rows(X, reset=False)), name)
