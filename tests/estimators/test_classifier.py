import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils.estimator_checks import check_estimator

from tests.oracles import clusters, log_joint
from torchgmm.sklearn import MixtureClassifier

X, GROUPS = clusters(300, 2, 3, spread=25, seed=4)
Y = np.array(["odd", "even", "odd"])[GROUPS]


def test_it_passes_scikit_learns_checks():
    outcomes = check_estimator(MixtureClassifier(1, ["EEE", "VVI"]), on_skip=None)
    assert {outcome["status"] for outcome in outcomes} <= {"passed", "skipped"}


def test_one_shared_covariance_is_linear_discriminant_analysis():
    x, y = clusters(200, 4, 3, spread=2)
    want = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).predict_proba(x)
    assert_allclose(MixtureClassifier(1, "EEE").fit(x, y).predict_proba(x), want, atol=1e-9)


def test_each_class_gets_the_components_that_it_needs():
    fitted = MixtureClassifier(models=["EEE", "VVV"]).fit(X, Y)
    gmm = fitted.mixture_
    assert (fitted.n_components_.tolist(), gmm.classes.tolist()) == ([1, 2], ["even", "odd", "odd"])
    density = np.exp(log_joint(gmm.weights, gmm.means, gmm.covariances, X))
    assert_allclose(fitted.predict_proba(X)[:, 1], density[:, 1:].sum(1) / density.sum(1), atol=1e-9)
    assert_allclose(fitted.score_samples(X), np.log(density.sum(1)))
    assert fitted.score(X, Y) > 0.99
    assert MixtureClassifier(2, "EEE").fit(X, Y).n_components_.tolist() == [2, 2]


def test_unlabelled_rows_missing_cells_and_a_column_that_is_constant_in_a_class():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(c=(Y == "odd") * rng.normal(size=len(X)))
    frame.loc[::11, "a"] = np.nan
    fitted = MixtureClassifier(models="VVV").fit(frame, pd.Series(Y).where(rng.random(len(Y)) < 0.4))
    assert fitted.result_.n == len(X)
    assert_array_equal(fitted.predict(frame), Y)


def test_a_class_with_fewer_rows_than_components_keeps_what_it_can():
    y = np.r_[["rare"], Y[1:]]
    assert MixtureClassifier(2, "EEE").fit(X, y).n_components_.tolist() == [2, 2, 1]


def test_measurements_are_no_classes():
    with pytest.raises(ValueError, match="Unknown label type"):
        MixtureClassifier().fit(X, X[:, 0])


def test_the_default_finds_a_class_s_clusters_on_the_log_scale():
    corners = np.arange(160) % 4
    x = np.random.default_rng(0).normal(size=(160, 2)) + 8 * np.array([[0, 0], [1, 1], [0, 1], [1, 0]])[corners]
    fitted = MixtureClassifier([1, 2]).fit(np.exp(x), corners // 2)
    assert fitted.model_.endswith("+log") and fitted.n_components_.tolist() == [2, 2]
