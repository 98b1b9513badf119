"""Estimates for the true clusters from assigned labels, when the rates of misclassification are known.

`errors` (K, K) is the chance of each label (across) for a row of each true cluster (down).
"""

from collections.abc import Callable

import numpy as np

from torchgmm.core.logit import FLAT, information, standardised


def error_rates(expected: np.ndarray) -> np.ndarray:
    """`errors`, from the rows (..., K, K) that each true cluster is expected to have under each label."""
    return expected / expected.sum(-1, keepdims=True)


def bch_means(y: np.ndarray, labels: np.ndarray, k: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function of row weights and `errors` that gives the clusters' means (K, q) of y (n, q), which may hold NaN.

    The totals under each label are a known blend of the true clusters' totals, so a linear solve recovers those.
    """
    from scipy.sparse import csr_array

    origin, observed = np.nanmin(y, 0), ~np.isnan(y)  # so that a constant comes back exactly
    terms = np.concatenate([np.nan_to_num(y - origin), observed], 1)

    def means(weight: np.ndarray, errors: np.ndarray) -> np.ndarray:
        by_label = csr_array((weight, (labels, np.arange(len(y)))), (k, len(y))) @ terms
        totals, counts = np.split(np.linalg.pinv(errors.T) @ by_label, 2, 1)
        seen = (by_label[:, y.shape[1] :] > 0) & (counts > 0)
        return origin + totals / np.where(seen, counts, np.nan)

    return means


class Logit:
    """The multinomial regression of the true cluster on `design` (n, q), by the likelihood of the labels.

    Attributes:
        others: The clusters but for the reference.
        coefficients: (K - 1, 1 + q) their log odds against it, with the intercept first.
        unbounded: Which of those the data leave without a finite estimate.
    """

    def __init__(
        self,
        design: np.ndarray,
        names: list[str],
        labels: np.ndarray,
        weight: np.ndarray,
        errors: np.ndarray,
        reference: int,
    ) -> None:
        from scipy.optimize import minimize

        self._rows = rows = ~np.isnan(design).any(1) & (weight > 0)
        self._labels, self._reference, weight = labels[rows], reference, weight[rows]
        self._z, self._unscale = standardised(design[rows], names)
        self.others = np.delete(np.arange(len(errors)), reference)
        share, start = weight / weight.sum(), np.zeros(len(self.others) * self._z.shape[1])
        self._beta = minimize(
            self._loss, start, (share, errors), "trust-exact", jac=True, hess=self._hessian, options={"gtol": 1e-10}
        ).x
        values, vectors = np.linalg.eigh(self._hessian(self._beta, weight, errors))
        self._inverse = vectors / values.clip(FLAT**-4) @ vectors.T
        self.coefficients = self._in_units(self._beta)
        self.unbounded = self._inverse.diagonal().reshape(self.coefficients.shape) > FLAT**2

    def moved(self, weight: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """`coefficients` after one Newton step towards other weights and errors. Unlike a refit, it cannot diverge."""
        return self._in_units(self._beta - self._inverse @ self._loss(self._beta, weight[self._rows], errors)[1])

    def _in_units(self, beta: np.ndarray) -> np.ndarray:
        return beta.reshape(len(self.others), -1) @ self._unscale

    def _probabilities(self, beta: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(n, K - 1) the other clusters' probabilities before and after the label is seen, and (n,) the label's own."""
        from scipy.special import softmax

        prior = softmax(np.insert(self._z @ beta.reshape(len(self.others), -1).T, self._reference, 0.0, 1), 1)
        joint = prior * errors.T[self._labels]
        likelihood = joint.sum(1).clip(np.finfo(float).tiny)
        return prior[:, self.others], joint[:, self.others] / likelihood[:, None], likelihood

    def _loss(self, beta: np.ndarray, weight: np.ndarray, errors: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log-likelihood and its gradient."""
        prior, posterior, likelihood = self._probabilities(beta, errors)
        return -weight @ np.log(likelihood), ((prior - posterior).T * weight @ self._z).ravel()

    def _hessian(self, beta: np.ndarray, weight: np.ndarray, errors: np.ndarray) -> np.ndarray:
        prior, posterior, _ = self._probabilities(beta, errors)
        return information(prior, self._z, weight) - information(posterior, self._z, weight)
