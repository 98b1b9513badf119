"""Classification EM and equal weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, load_iris, load_wine

from torchgmm import GaussianMixture, fit_select
from torchgmm.core.models import FAMILIES

MODELS = [model.name for model in FAMILIES["all"]] + ["AkjBkQkD", "ABQD"]


def overlapping(n=300, d=3, k=3, seed=0):
    rng = np.random.default_rng(seed)
    groups = rng.choice(k, n, p=np.arange(2, k + 2) / np.arange(2, k + 2).sum())
    return 2 * rng.normal(size=(k, d))[groups] + rng.normal(size=(n, d)) * rng.uniform(0.6, 1.5, (k, d))[groups], groups


def same_partition(first, second):
    return len(set(zip(first.tolist(), second.tolist(), strict=True))) == len(set(first)) == len(set(second))


def log_joint(gmm, x):
    parts = zip(gmm.weights.numpy(), gmm.means.numpy(), gmm.covariances.numpy(), strict=True)
    return np.stack([np.log(weight) + multivariate_normal(mean, cov).logpdf(x) for weight, mean, cov in parts], 1)


TABLES = {
    "iris": (lambda: load_iris().data, 3),
    "wine": (lambda: load_wine().data, 5),
    "digits": (lambda: load_digits().data, 10),
    "many clusters": (lambda: np.random.default_rng(0).normal(size=(4000, 8)), 30),
    "one column": (lambda: overlapping(500, 1)[0], 4),
    "no clusters": (lambda: np.random.default_rng(0).uniform(size=(20_000, 2)), 7),
    "float32": (lambda: np.random.default_rng(0).normal(size=(5000, 4)).astype(np.float32), 6),
}


@pytest.mark.parametrize("start", ["labels", "centres"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", TABLES)
def test_spherical_cem_with_equal_weights_is_lloyds_kmeans(name, seed, start):
    x, k = TABLES[name][0](), TABLES[name][1]
    exact, rng = x.astype(float), np.random.default_rng(seed)
    centres = exact[rng.choice(len(x), k, replace=False)] + 1e-3 * rng.normal(size=(k, x.shape[1]))
    if start == "labels":
        init = np.square(exact[:, None] - centres).sum(2).argmin(1)
    else:
        init = GaussianMixture.from_parameters(np.full(k, 1 / k), centres, np.tile(np.eye(x.shape[1]), (k, 1, 1)))
    kmeans = KMeans(k, init=centres, n_init=1, tol=0, max_iter=1000, algorithm="lloyd").fit(exact)
    result = fit_select(x, k, "EII", "cem", equal_weights=True, init=init)
    assert same_partition(result.labels, kmeans.labels_)
    assert_allclose(result.best.means.numpy()[result.labels], kmeans.cluster_centers_[kmeans.labels_], atol=1e-6)


@pytest.mark.parametrize("equal_weights", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_cem_ends_at_the_mle_of_its_own_partition(model, equal_weights):
    x, groups = overlapping()
    options = {"equal_weights": equal_weights} | ({"dims": 1} if "Q" in model else {})
    result = fit_select(x, 3, model, "cem", init=groups, **options)
    joint = log_joint(result.best, x)
    assert_array_equal(result.labels, joint.argmax(1))
    assert_allclose(result.best.weights, 1 / 3 if equal_weights else np.bincount(result.labels) / len(x))
    assert_allclose(result.best.means, [x[result.labels == c].mean(0) for c in range(3)], atol=1e-9)
    known = GaussianMixture.from_labels(x, result.labels, model, **options)
    assert joint.max(1).sum() == pytest.approx(log_joint(known, x)[np.arange(len(x)), result.labels].sum(), abs=1e-2)
    assert result.history[-1] == pytest.approx(joint.max(1).sum(), abs=1e-6)
    assert np.diff(result.history).min() > -1e-8
    assert result.rows[0]["log_likelihood"] == pytest.approx(np.logaddexp.reduce(joint, 1).sum())


@pytest.mark.parametrize("method", ["em", "cem"])
def test_equal_weights_cost_no_parameters(method):
    x = overlapping(200)[0]
    free, held = (fit_select(x, [1, 2, 3], method=method, equal_weights=equal) for equal in (False, True))
    both = free.table.merge(held.table, on=["model", "n_components"])
    assert_array_equal(both.n_parameters_x - both.n_parameters_y, both.n_components - 1)
    assert_allclose(both.bic_y, -2 * both.log_likelihood_y + both.n_parameters_y * np.log(200))
    assert held["EII", 3].n_parameters == 3 * 3 + 1
    for model in MODELS[:14]:
        assert_allclose(held[model, 3].weights, 1 / 3)


def test_em_with_equal_weights_is_a_fixed_point():
    x, groups = overlapping()
    gmm = fit_select(x, 3, "VVV", init=groups, equal_weights=True, tol=1e-10).best
    joint = log_joint(gmm, x)
    posterior = np.exp(joint - np.logaddexp.reduce(joint, 1)[:, None])
    assert_allclose(gmm.means, posterior.T @ x / posterior.sum(0)[:, None], atol=1e-5)


def test_the_search_matches_kmeans_best_of_ten():
    x = overlapping(600, 4, 6)[0]
    result = fit_select(x, 6, "EII", "cem", equal_weights=True)
    inertia = np.square(x - result.best.means.numpy()[result.labels]).sum()
    assert inertia <= KMeans(6, n_init=10, random_state=0).fit(x).inertia_ * 1.001
