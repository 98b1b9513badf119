"""A stand-in for `sklearn.mixture.GaussianMixture`.

It is a subclass that overrides only public methods. On tables too small to gain from the trainer, they are
scikit-learn's own.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn import get_config, mixture
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchgmm import nn
from torchgmm.em.softmax import first_largest
from torchgmm.sklearn.em import best_run
from torchgmm.sklearn.steps import Arrays, as_module, of_module, repays, scores


class GaussianMixture(mixture.GaussianMixture):
    """scikit-learn's Gaussian mixture on torchgmm's EM: the same arguments, attributes, methods and answers.

    Args:
        n_components: K, the number of components.
        covariance_type: "full", "tied", "diag" or "spherical", which are the models VVV, EEE, VVI and VII.
        tol: Stop when an iteration changes the mean log density by less than this.
        reg_covar: Added to every variance.
        max_iter: The most iterations from one start.
        n_init: The number of starts, of which the best is kept.
        init_params: "kmeans", "k-means++", "random" or "random_from_data".
        weights_init: (K,) weights to start from.
        means_init: (K, n_features) means to start from.
        precisions_init: Inverse covariances to start from, in the shape of `precisions_`.
        random_state: The seed of the starts and of `sample`. It gives the starts that it gives in scikit-learn.
        warm_start: Continue from the last fit.
        verbose: 1 prints the starts and iterations, and 2 their times and gains too.
        verbose_interval: The iterations between two prints.

    Attributes:
        weights_, means_, covariances_, precisions_, precisions_cholesky_: The parameters, in scikit-learn's shapes.
        converged_, n_iter_, lower_bound_: How the best start ended, and its mean log density at the last E-step.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from torchgmm.sklearn import GaussianMixture
        >>> fitted = GaussianMixture(3, random_state=0).fit(load_iris().data)
        >>> fitted.covariances_.shape, round(fitted.bic(load_iris().data))
        ((3, 4, 4), 581)
    """

    _online: tuple[nn.GaussianMixture, Arrays] | None = None  # what `partial_fit` updates, and the parameters it left

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit the mixture by EM, and label the rows.

        Args:
            X: Rows (n, n_features).
            y: Ignored.

        Returns:
            (n,) each row's most probable component.
        """
        self.__dict__.pop("_online", None)
        self._validate_params()
        if not (
            self.max_iter and repays(X, self.n_components, self.covariance_type) and X.shape[0] >= self.n_components
        ):
            return super().fit_predict(X, y)
        rows = validate_data(self, X, dtype=[np.float64, np.float32], ensure_min_samples=2)
        with torch.inference_mode():
            arrays, self.lower_bounds_, self.converged_ = best_run(self, rows)
            self.n_iter_, self.lower_bound_ = len(self.lower_bounds_), self.lower_bounds_[-1]
            arrays.assign_to(self)
            return scores(rows, arrays, self.covariance_type, _likeliest)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from one more batch, by a step of online EM, which scikit-learn's class lacks. A first call is `fit`.

        Args:
            X: Rows (n, n_features). After the first batch, one row is enough.
            y: Ignored.

        Returns:
            The estimator itself. Online steps put a floor under a variance that collapses, in place of `reg_covar`.
        """
        if not hasattr(self, "means_"):
            return self.fit(X)
        rows, kind = validate_data(self, X, reset=False), self.covariance_type
        if self._online is None or not all(map(np.array_equal, self._online[1], Arrays.of(self))):
            module = as_module(Arrays.of(self), kind)
        else:
            module = self._online[0]
        of_module(module.update(rows), kind, self.means_.dtype).assign_to(self)
        self._online = module, deepcopy(Arrays.of(self))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable component.

        Args:
            X: Rows (n, n_features).

        Returns:
            (n,) whole numbers from 0 to K - 1.
        """
        return self._scores(X, _likeliest, super().predict)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior probabilities of the components.

        Args:
            X: Rows (n, n_features).

        Returns:
            (n, K), with rows that sum to 1.
        """
        return self._scores(X, lambda joint: joint.T.softmax(0).T.contiguous(), super().predict_proba)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density.

        Args:
            X: Rows (n, n_features).

        Returns:
            (n,) in X's units.
        """
        return self._scores(X, lambda joint: joint.T.logsumexp(0), super().score_samples)

    def _scores(self, X: Any, reduce: Callable[[Tensor], Tensor], inherited: Callable[[Any], Any]) -> np.ndarray:
        check_is_fitted(self)
        (k, d), kind = (len(self.means_), len(self.means_[0])), self.covariance_type
        # Diagonal scores in many columns are one thin product, to which centring the rows would add as much again.
        thin = kind in ("diag", "spherical") and d >= 2 * k
        # scikit-learn would round the densities of whole numbers to whole numbers.
        whole = not get_config()["array_api_dispatch"] and np.asarray(X).dtype.kind in "biu"
        if whole or (repays(X, k, kind) and not thin):
            return scores(validate_data(self, X, reset=False), Arrays.of(self), kind, reduce)
        return inherited(X)


def _likeliest(joint: Tensor) -> Tensor:
    return first_largest(joint.T)
