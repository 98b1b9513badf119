from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tests.items.cases import customers
from tests.oracles import clusters
from tests.pipelines.cases import HOLED, SEARCH, WEIGHTS, X, in_memory
from torchgmm import fit_select
from torchgmm.metrics import ari
from torchgmm.sklearn import ModelBasedClustering


def test_it_passes_scikit_learns_checks():
    outcomes = check_estimator(ModelBasedClustering(models=("EII", "VVI", "VVV")), on_skip=None)
    assert {outcome["status"] for outcome in outcomes} <= {"passed", "skipped"}


def test_it_is_fit_select_and_its_scores_are_scipys():
    fitted, want = ModelBasedClustering(**SEARCH).fit(X), in_memory("search")
    assert (fitted.model_, fitted.n_components_, fitted.converged_) == ("VVV", 3, True)
    assert_array_equal(fitted.labels_, want.labels)
    parts = zip(fitted.weights_, fitted.means_, fitted.covariances_, strict=True)
    joint = np.stack([weight * multivariate_normal(mean, covariance).pdf(X) for weight, mean, covariance in parts], 1)
    assert_allclose(fitted.predict_proba(X), joint / joint.sum(1, keepdims=True), atol=1e-9)
    assert fitted.score(X) == pytest.approx(np.log(joint.sum(1)).mean())
    assert [fitted.bic(X), fitted.aic(X)] == pytest.approx([want.table.bic[0], want.table.aic[0]])


def test_a_pipeline_clusters_the_scaled_rows():
    pipeline = make_pipeline(StandardScaler(), ModelBasedClustering(3, "VII", random_state=7))
    want = fit_select(HOLED, 3, "VII", standardize=True, seed=7).labels
    assert_array_equal(pipeline.fit_predict(HOLED), want)
    assert_array_equal(pipeline.predict(HOLED), want)


def test_a_grid_search_finds_the_true_cell_by_held_out_likelihood():
    grid = {"n_components": [1, 2, 3], "models": ["EII", "VVV"]}
    search = GridSearchCV(ModelBasedClustering(), grid, cv=KFold(2, shuffle=True, random_state=0), error_score="raise")
    assert search.fit(X).best_params_ == {"n_components": 3, "models": "VVV"}


def test_column_names_reach_the_mixture():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(flat=1.0)
    fitted = ModelBasedClustering(3, "EEE").fit(frame)
    assert fitted.mixture_.columns == list("abcd")
    assert list(fitted.result_.left_out) == ["flat"]
    assert_array_equal(fitted.predict(frame), fitted.labels_)


def test_tensors_give_arrays_and_samples_follow_the_random_state():
    rows = torch.tensor(X - 100, dtype=torch.bfloat16, requires_grad=True)
    fitted = ModelBasedClustering(3, "EEE", random_state=1).fit(rows)
    assert isinstance(fitted.predict(rows), np.ndarray)
    assert_array_equal(fitted.sample(5)[0], fitted.sample(5)[0])


def test_parameters_have_every_input_column():
    x = np.c_[np.full(len(X), 0.1), X[:, :2], X[:, 0] - X[:, 1], X[:, 2:]]
    fitted, plain = (ModelBasedClustering(3, "VVV").fit(rows, sample_weight=WEIGHTS) for rows in (x, X))
    kept, shares = [1, 2, 4, 5], fitted.predict_proba(x).T * WEIGHTS
    assert_allclose(fitted.means_[:, kept], plain.means_)
    assert_allclose(fitted.covariances_[:, kept][:, :, kept], plain.covariances_)
    assert (fitted.means_[:, 0] == 0.1).all() and not fitted.covariances_[:, 0].any()
    assert_allclose(fitted.means_[:, 3], [np.average(x[:, 3], weights=share) for share in shares])
    assert_allclose(fitted.covariances_[:, 3, 3], [np.cov(x[:, 3], aweights=share, ddof=0) for share in shares])


@pytest.mark.parametrize("standardize", [False, True])
def test_parameters_under_reduce_give_the_density_of_the_input(standardize):
    fitted = ModelBasedClustering(3, "VVV", reduce=2, standardize=standardize).fit(X)
    parts = zip(fitted.weights_, fitted.means_, fitted.covariances_, strict=True)
    density = sum(weight * multivariate_normal(mean, covariance).pdf(X) for weight, mean, covariance in parts)
    assert_allclose(fitted.score_samples(X), np.log(density))


@pytest.mark.parametrize("reduce", [None, 2])
def test_samples_have_every_input_column(reduce):
    x = np.c_[np.full(len(X), 0.1), X[:, :2], X[:, 0] - X[:, 1], X[:, 2:]]
    fitted = ModelBasedClustering(3, "VVV", reduce=reduce, random_state=0).fit(x)
    rows, components = fitted.sample(60_000)
    assert rows.shape == (60_000, 6)
    first = 0 if reduce else 1  # `reduce` leaves no column out: a constant one gets the pooled residual variance
    assert (rows[:, :first] == 0.1).all()
    assert_array_equal(fitted.sample(60_000)[0], rows)
    for k, (mean, covariance) in enumerate(zip(fitted.means_, fitted.covariances_, strict=True)):
        own, sd = rows[components == k, first:], np.sqrt(covariance.diagonal()[first:])
        assert_allclose((own.mean(0) - mean[first:]) / sd, 0, atol=0.05)
        assert_allclose((np.cov(own.T) - covariance[first:, first:]) / np.outer(sd, sd), 0, atol=0.06)


def test_masked_cells_are_missing():
    x = X.copy()
    x[3, 1] = 500
    masked = np.ma.masked_equal(x, 500)
    fitted = ModelBasedClustering(1, "VVI").fit(masked)
    assert_allclose(fitted.means_[0], masked.mean(0))
    assert_allclose(fitted.score_samples(masked), fitted.score_samples(masked.filled(np.nan)))


def test_partial_fit_chooses_again_as_rows_come_and_then_follows_them():
    x, truth = clusters(2600, 2, 3, spread=20)
    frame, online = pd.DataFrame(x, columns=["a", "b"]), ModelBasedClustering(range(1, 4), "VVV")
    for first, last in pairwise([0, 4, 5, 300, 400, 2100, 2600]):
        online.partial_fit(frame[first:last], sample_weight=np.ones(last - first) if first == 300 else None)
    assert (online.n_components_, online.result_.n_rows, online.mixture_.columns) == (3, 2100, ["a", "b"])
    assert ari(online.labels_, truth[2100:]) > 0.99
    before = online.means_
    for _ in range(10):
        online.partial_fit(frame[:500] + 1)
    assert_allclose(online.means_, before + 1, atol=0.3)
    assert not hasattr(ModelBasedClustering(method="vi"), "partial_fit")


@pytest.mark.parametrize("model", ["VVV+t", "VVV+log", "VVV+noise"])
def test_models_with_suffixes(model):
    x = np.c_[X, np.ones(len(X))]
    fitted = ModelBasedClustering(3, model, init="kmeans++", random_state=0).fit(x)
    assert (fitted.model_, fitted.bic(x)) == (model, pytest.approx(fitted.result_.rows[0]["bic"]))
    rows, components = fitted.sample(30_000)
    assert_allclose([rows[components == k].mean(0) for k in range(3)], fitted.means_, atol=0.1)
    assert (rows[:, 4] == 1).all() and fitted.covariances_.shape == (3, 5, 5)
    assert fitted.score(x) == pytest.approx(fitted.partial_fit(x).score_samples(x).mean(), abs=0.01)


def test_a_frame_with_text_is_typed_as_in_fit_select():
    x = customers(120)[0].assign(id=[f"c{row}" for row in range(120)])
    fitted, wanted = ModelBasedClustering(2, "VVI").fit(x), fit_select(x, 2, "VVI")
    assert_array_equal(fitted.predict(x), wanted.labels)
    assert_allclose(fitted.means_, wanted.best.means)
    assert fitted.bic(x) == pytest.approx(wanted.rows[0]["bic"]) and fitted.covariances_.shape == (2, 3, 3)
    assert list(fitted.sample(3)[0]) == list(x)[:-1] == list(fitted.feature_names_in_[:-1])
    search = GridSearchCV(ModelBasedClustering(models="VVI", init="kmeans++"), {"n_components": [1, 2]}, cv=2)
    assert search.fit(x).best_params_ == {"n_components": 2}
    assert ModelBasedClustering(2, "V").fit(x[["age", "id"]]).means_.shape == (2, 1)
    numbers = x[["age", "rating"]].to_numpy()
    assert ModelBasedClustering(2, "V", column_types={1: "ordinal"}).fit(numbers).sample(3)[0].shape == (3, 2)
    with pytest.raises(ValueError, match="only continuous columns"):
        fitted.partial_fit(x)
