"""Models with one shape take shortcuts on large data, and get the same answers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from sklearn.mixture import GaussianMixture as SklearnMixture

from tests.oracles import clusters, log_joint, log_likelihood
from torchgmm import GaussianMixture, fit_select
from torchgmm.core import hardware
from torchgmm.data.source import Source
from torchgmm.families.gaussian.routes import choice as routes
from torchgmm.families.gaussian.routes.choice import Route

MODELS = ["EII", "VII", "EEI", "VVI", "EEE", "VVV"]


@pytest.fixture
def always(monkeypatch):
    """Shortcuts at any size; gives the routes that have been taken."""
    monkeypatch.setattr(hardware, "SHORTCUT_FROM", 0)
    monkeypatch.setattr(hardware, "BATCH_OVERHEAD", 0)
    taken, density = set(), routes.density
    monkeypatch.setattr(routes, "density", lambda route, *others: taken.add(route) or density(route, *others))
    return taken


@pytest.mark.filterwarnings("ignore:Best performing")
@pytest.mark.parametrize(("model", "kind"), [("EEE", "tied"), ("VII", "spherical")])
def test_each_step_is_scikit_learns_on_repeated_rows(model, kind, always):
    x, weight = clusters(500, 7, 3, spread=3)[0] + 50, 1 + np.arange(500) % 3
    weights, precisions = np.full(3, 1 / 3), np.eye(7) if kind == "tied" else np.ones(3)
    peer = SklearnMixture(3, covariance_type=kind, tol=0, reg_covar=0, max_iter=6, random_state=0)
    peer.set_params(weights_init=weights, means_init=x[:3], precisions_init=precisions).fit(x.repeat(weight, 0))
    start = GaussianMixture.from_parameters(weights, x[:3], np.tile(np.eye(7), (3, 1, 1)))
    result = fit_select(x, 3, model, init=start, tol=0, max_iter=6, sample_weight=weight)
    assert (Route.LINEAR if kind == "tied" else Route.SPHERICAL) in always
    assert_allclose(result.best.means[result.best.predict(peer.means_)], peer.means_, rtol=1e-10)
    assert result.rows[0]["log_likelihood"] == pytest.approx(peer.score(x.repeat(weight, 0)) * weight.sum(), abs=1e-6)


@pytest.mark.parametrize("method", ["em", "cem"])
def test_a_search_finds_the_same_table(method, always, monkeypatch):
    x = clusters(400, 6, 4, spread=8, seed=1)[0]
    quick = fit_select(x, range(1, 5), MODELS, method)
    assert {Route.LINEAR, Route.SPHERICAL} <= always
    monkeypatch.setattr(hardware, "SHORTCUT_FROM", np.inf)
    plain = fit_select(x, range(1, 5), MODELS, method)
    assert_allclose(quick.bic_table(), plain.bic_table(), atol=1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("gap", [1e2, 1e4, 1e8])
@pytest.mark.parametrize("model", ["EII", "VII", "EEI", "EEE"])
def test_distant_clusters_keep_their_digits(model, gap, dtype, always):
    labels = np.arange(1200) % 2
    x = np.random.default_rng(0).normal(size=(1200, 5))
    x[:, 0] += min(gap, 1e4 if dtype == np.float32 else gap) * labels
    x = x.astype(dtype)
    result = fit_select(x, 2, model, init=labels)
    exact = GaussianMixture.from_labels(x.astype(float), labels, model)
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(exact, x), abs=1e-3)


@pytest.mark.parametrize("gap", [3, 1e8])
@pytest.mark.parametrize("model", ["EII", "VII", "EEI", "EEE"])
def test_labels_and_probabilities_are_scipys(model, gap):
    x, labels = clusters(900, 12, 5, spread=3)
    x[labels == 0] += gap
    gmm = GaussianMixture.from_labels(x, labels, model)
    joint = log_joint(gmm.weights, gmm.means, gmm.covariances, x)
    assert (gmm.predict(x) == joint.argmax(1)).all()
    assert_allclose(gmm.predict_proba(x), softmax(joint, 1), atol=1e-6 if gap > 3 else 1e-12)
    assert_allclose(gmm.log_prob(x), logsumexp(joint, 1), atol=1e-6 if gap > 3 else 1e-12)


def test_a_stream_that_changes_is_never_mixed_with_its_earlier_moments(always, monkeypatch):
    monkeypatch.setattr(Source, "resident", property(lambda source: source.keeps_copy and not source.streamed))
    taken, moments = set(), routes.moments
    monkeypatch.setattr(routes, "moments", lambda route, *others: taken.add(route) or moments(route, *others))
    x, labels = clusters(600, 5, 2)
    fit_select(list(torch.tensor(x).split(100)), 2, "EEE", init=labels)
    assert taken and Route.LINEAR not in taken


def test_float32_histories_of_distant_clusters_end_at_the_reported_figure():
    labels = np.arange(40_000) % 4
    x = np.random.default_rng(0).normal(size=(40_000, 20)).astype(np.float32)
    x[:, 0] += 150 * (labels > 1)
    result = fit_select(x, 4, "EEI", init=labels, tol=0, max_iter=4)
    assert result.history[-1] == pytest.approx(log_likelihood(result.best, x), abs=0.1)
