"""The stand-in against scikit-learn itself. Here even the smallest tables run on the trainer."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

from tests.oracles import clusters
from torchgmm.sklearn import GaussianMixture, steps

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
every_type = pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
X = clusters(400, 3, 3, spread=3)[0] * [1, 30, 0.2] + 1000
FITTED = "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "lower_bound_", "n_iter_"


@pytest.fixture(autouse=True)
def on_the_trainer(monkeypatch):
    monkeypatch.setattr(steps, "LEAST_DENSITIES", 0)


def assert_same_fits(x, k, kind, tolerance=1e-6, **options):
    options |= {"covariance_type": kind, "random_state": 0}
    ours, theirs = GaussianMixture(k, **options), mixture.GaussianMixture(k, **options)
    assert_array_equal(ours.fit_predict(x), theirs.fit_predict(x))
    assert vars(ours).keys() == vars(theirs).keys()
    pairs = [(getattr(ours, name), getattr(theirs, name)) for name in FITTED]
    pairs += [(getattr(ours, name)(x), getattr(theirs, name)(x)) for name in ("predict", "predict_proba", "bic")]
    for got, want in pairs:
        assert np.shape(got) == np.shape(want)
        assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max())


@every_type
@pytest.mark.parametrize("start", ["kmeans", "k-means++", "random", "random_from_data"])
def test_the_same_seed_gives_scikit_learns_fit(kind, start):
    assert_same_fits(X - 1000, 3, kind, init_params=start, max_iter=15, reg_covar=0.01)


def test_the_best_of_several_starts_and_warm_starts():
    assert_same_fits(X - 1000, 4, "full", init_params="random_from_data", n_init=3, max_iter=5)
    ours, theirs = (
        kind(3, warm_start=True, max_iter=2, random_state=0) for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    assert_allclose(ours.fit(X).fit(X[:200]).means_, theirs.fit(X).fit(X[:200]).means_)


@every_type
@pytest.mark.parametrize(
    "x",
    [X[:, :1], pd.DataFrame(X, columns=list("abc")), np.c_[X, np.ones(len(X))], clusters(4000, 45, 3, spread=3)[0]],
    ids=["one column", "frame", "constant column", "shortcuts"],
)
def test_other_tables(kind, x):
    assert_same_fits(x, 3, kind, max_iter=4)


@every_type
def test_the_steps_are_not_scikit_learns(kind, monkeypatch):
    for name in "_e_step", "_m_step", "_initialize", "_estimate_log_prob":
        monkeypatch.setattr(mixture.GaussianMixture, name, None)
    fitted = GaussianMixture(3, covariance_type=kind).fit(X.astype(np.float32))
    assert fitted.precisions_.dtype == fitted.predict_proba(X.astype(np.float32)).dtype == np.float32
    assert_allclose(pickle.loads(pickle.dumps(fitted)).score(X), fitted.lower_bound_, atol=0.01)


@every_type
def test_a_component_that_empties_does_as_in_scikit_learn(kind):
    assert_same_fits(X - 1000, 2, kind, means_init=[[0, 0, 0], [1e4, 0, 0]], max_iter=3)


def test_scores_follow_parameters_that_are_set_by_hand():
    ours, theirs = GaussianMixture(3), mixture.GaussianMixture(3, random_state=0).fit(X)
    ours.weights_, ours.means_ = theirs.weights_, theirs.means_
    ours.precisions_cholesky_ = np.linalg.cholesky(theirs.precisions_)  # lower triangular, unlike the fitted ones
    assert_allclose(ours.score_samples(X), theirs.score_samples(X))


@every_type
def test_partial_fit_comes_close_to_a_fit_on_all_rows(kind):
    x = clusters(3000, 3, 3, spread=12)[0] + 50
    online, whole = (
        GaussianMixture(3, covariance_type=kind, random_state=0),
        mixture.GaussianMixture(3, covariance_type=kind, random_state=0).fit(x),
    )
    for batch in np.split(x, 30):
        online.partial_fit(batch)
    assert online.score(x) > whole.score(x) - 0.02
    assert online.covariances_.shape == whole.covariances_.shape
    if kind == "full":
        assert_allclose(online.precisions_, np.linalg.inv(online.covariances_))


def test_it_passes_scikit_learns_checks():
    assert {outcome["status"] for outcome in check_estimator(GaussianMixture(), on_skip=None)} <= {"passed", "skipped"}


def test_it_passes_scikit_learns_own_tests(tmp_path):
    """All but the one that counts the calls of a private function, and those for other array libraries."""
    program = f"""
import os, sys, pytest, sklearn.mixture
os.environ["PYTEST_XDIST_WORKER_COUNT"] = str(os.cpu_count())  # one thread: on tiny tables, more only wait
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from torchgmm.sklearn import GaussianMixture, steps
sklearn.mixture.GaussianMixture, steps.LEAST_DENSITIES = GaussianMixture, 0
modules = [f"sklearn.mixture.tests.test_{{name}}" for name in ("gaussian_mixture", "mixture")]
sys.exit(pytest.main(["-q", "--pyargs", *modules, "-k", "not does_not_estimate and not array_api"]))
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_whole_numbers_score_as_their_floats():
    x = (10 * clusters(60, 2, 2)[0]).astype(int)
    fitted = GaussianMixture(2, random_state=0).fit(x)
    assert_allclose(fitted.score_samples(x), fitted.score_samples(x.astype(float)))


def test_it_overrides_no_private_method():
    private = {name for name in vars(GaussianMixture) if name.startswith("_") and not name.startswith("__")}
    assert not [name for name in private if callable(getattr(mixture.GaussianMixture, name, None))]


def test_it_prints_and_warns_as_scikit_learn_does(capsys):
    said = []
    for kind in GaussianMixture, mixture.GaussianMixture:
        with pytest.warns(ConvergenceWarning) as caught:
            fitted = kind(4, tol=0, max_iter=5, n_init=2, verbose=1, verbose_interval=2, random_state=0).fit(X)
        said.append((capsys.readouterr().out, [str(warning.message) for warning in caught], fitted.converged_))
    assert said[0] == said[1]
