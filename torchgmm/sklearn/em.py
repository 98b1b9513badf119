"""EM with scikit-learn's starts, stopping rule and messages, so that the fits agree, but with torchgmm's faster steps.

`GaussianMixture` here is scikit-learn's class. Its "lower bound" is the mean log-likelihood of a row.
"""

import time
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.utils import check_random_state

from torchgmm.sklearn.steps import Arrays, Steps


class Run(NamedTuple):
    """The outcome of one start."""

    arrays: Arrays
    bounds: list[float]  # the mean log density at each iteration's E-step
    converged: bool


def best_run(estimator: GaussianMixture, x: np.ndarray) -> Run:
    """The best of the runs that the estimator's parameters ask for. The estimator is not changed."""
    steps = Steps(x, estimator.covariance_type, estimator.n_components, estimator.reg_covar)
    rng, warm = check_random_state(estimator.random_state), estimator.warm_start and hasattr(estimator, "converged_")
    runs = []
    for number in range(1 if warm else estimator.n_init):
        if estimator.verbose:
            print(f"Initialization {number}")
        start = Arrays.of(estimator) if warm else _start(estimator, x, steps, rng)
        runs.append(_run(estimator, x, steps, start, estimator.lower_bound_ if warm else -np.inf))
    if not (best := max(runs, key=lambda run: run.bounds[-1])).converged:
        warnings.warn(
            "Best performing initialization did not converge. Try different init parameters, or increase max_iter, "
            "tol, or check for degenerate data.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return best


def _start(estimator: GaussianMixture, x: np.ndarray, steps: Steps, rng: np.random.RandomState) -> Arrays:
    """The starting parameters that scikit-learn would draw. Those from k-means are made here, and others by it."""
    given = any(part is not None for part in (estimator.weights_init, estimator.means_init, estimator.precisions_init))
    if estimator.init_params == "kmeans" and not given:
        state = rng.get_state()
        if start := steps.of_groups(KMeans(estimator.n_components, n_init=1, random_state=rng).fit(x).labels_):
            return start
        rng.set_state(state)  # a group was degenerate: scikit-learn repeats the draw, and decides what happens
    options = estimator.get_params() | {"max_iter": 0, "n_init": 1, "random_state": rng, "verbose": 0}
    peer = GaussianMixture(**options)
    peer.covariances_ = None  # under `precisions_init` only an M-step would set them
    return Arrays.of(peer.fit(x))


def _run(estimator: GaussianMixture, x: np.ndarray, steps: Steps, arrays: Arrays, bound: float) -> Run:
    """EM from these parameters until the mean log-likelihood, which was `bound` before, changes by less than `tol`."""
    bounds, converged, began = [bound], False, time.perf_counter()
    while not converged and len(bounds) <= estimator.max_iter:
        bound, arrays = steps.iterate(arrays) or _their_iteration(estimator, x, arrays)
        gain, converged = bound - bounds[-1], abs(bound - bounds[-1]) < estimator.tol
        if estimator.verbose and len(bounds) % estimator.verbose_interval == 0:
            figures = f"\t time lapse {time.perf_counter() - began:.5f}s\t ll change {gain:.5f}"
            print(f"  Iteration {len(bounds)}{figures * (estimator.verbose > 1)}")
        bounds.append(bound)
    if estimator.verbose:
        figures = f" time lapse {time.perf_counter() - began:.5f}s\t lower bound {bound:.5f}."
        print(f"Initialization {'converged' if converged else 'did not converge'}.{figures * (estimator.verbose > 1)}")
    return Run(arrays, bounds[1:], bool(converged))


def _their_iteration(estimator: GaussianMixture, x: np.ndarray, arrays: Arrays) -> tuple[float, Arrays]:
    """Where a component has emptied or collapsed, scikit-learn's own step decides what happens."""
    options = {"covariance_type": estimator.covariance_type, "reg_covar": estimator.reg_covar}
    peer = GaussianMixture(len(arrays.weights), tol=np.finfo(float).max, max_iter=1, warm_start=True, **options)
    arrays.assign_to(peer)
    peer.converged_, peer.lower_bound_ = False, 0.0
    return peer.fit(x).lower_bound_, Arrays.of(peer)
