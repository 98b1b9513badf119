"""A stand-in for `sklearn.mixture.GaussianMixture`.

It is a subclass, so the checks, starts, stopping rule, warnings and messages are those of the installed scikit-learn.
Only the steps that read the rows are replaced, and only on tables large enough to gain by it.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn import mixture
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchgmm import nn
from torchgmm.em.softmax import first_largest
from torchgmm.families.gaussian.parameters import Statistics
from torchgmm.sklearn.steps import Arrays, Steps, as_module, of_module, repays, scores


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

    _steps: Steps | None = None  # only while a fit runs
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
        try:
            with torch.inference_mode():
                return super().fit_predict(X, y)
        finally:
            self.__dict__.pop("_steps", None)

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
        if self._online is None or not all(map(np.array_equal, self._online[1], self._arrays)):
            module = as_module(self._arrays, kind)
        else:
            module = self._online[0]
        self._set_parameters(of_module(module.update(rows), kind, self.means_.dtype))
        self._online = module, deepcopy(self._arrays)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable component.

        Args:
            X: Rows (n, n_features).

        Returns:
            (n,) whole numbers from 0 to K - 1.
        """
        return self._scores(X, lambda joint: first_largest(joint.T), super().predict)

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

    @property
    def _arrays(self) -> Arrays:
        return Arrays(self.weights_, self.means_, self.precisions_cholesky_)

    def _repays(self, X: Any) -> bool:
        return repays(X, len(self.means_), self.covariance_type)

    def _scores(self, X: Any, reduce: Callable[[Tensor], Tensor], inherited: Callable[[Any], Any]) -> np.ndarray:
        check_is_fitted(self)
        # Diagonal scores in many columns are one thin product, to which centring the rows would add as much again.
        thin = self.covariance_type in ("diag", "spherical") and len(self.means_[0]) >= 2 * len(self.means_)
        if thin or not self._repays(X):
            return inherited(X)
        return scores(validate_data(self, X, reset=False), self._arrays, self.covariance_type, reduce)

    # What scikit-learn's loop calls. Where a component has emptied or collapsed, its own step decides what happens.

    def _check_parameters(self, X: Any, **namespace: Any) -> None:
        super()._check_parameters(X, **namespace)
        if repays(X, self.n_components, self.covariance_type):
            self._steps = Steps(X, self.covariance_type, self.n_components, self.reg_covar)

    def _initialize(self, X: Any, resp: Any, **namespace: Any) -> None:
        given = any(part is not None for part in (self.weights_init, self.means_init, self.precisions_init))
        steps = self._steps if self.init_params == "kmeans" and not given else None
        if steps is None or not self._maximised(steps.of_groups(resp.argmax(1))):
            super()._initialize(X, resp, **namespace)

    def _e_step(self, X: Any, **namespace: Any) -> tuple[float, Any]:
        if self._steps is None and self._repays(X):  # after the last start, for its largest in each row
            return np.nan, scores(X, self._arrays, self.covariance_type, Tensor.contiguous)
        return (self._steps and self._steps.expect(self._arrays)) or super()._e_step(X, **namespace)

    def _m_step(self, X: Any, log_resp: Any, **namespace: Any) -> None:
        if not isinstance(log_resp, Statistics):
            super()._m_step(X, log_resp, **namespace)
        elif not self._maximised(log_resp):
            super()._m_step(X, super()._e_step(X, **namespace)[1], **namespace)

    def _estimate_log_prob(self, X: Any, **namespace: Any) -> Any:
        # scikit-learn would round the densities of whole numbers to whole numbers.
        whole = isinstance(X, np.ndarray) and X.dtype.kind != "f"
        return super()._estimate_log_prob(X.astype(float) if whole else X, **namespace)

    def _maximised(self, statistics: Statistics) -> bool:
        if found := self._steps and self._steps.maximise(statistics):
            self.weights_, self.means_, self.covariances_, self.precisions_cholesky_ = found
        return bool(found)

    def _set_parameters(self, params: Any, **namespace: Any) -> None:
        self.__dict__.pop("_steps", None)
        super()._set_parameters(params, **namespace)
