"""`fit_select(labels=)`, against dense formulas and mclust."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from torch.utils.data import DataLoader, TensorDataset

import torchgmm
from tests.oracles import clusters, log_joint
from torchgmm import GaussianMixture, fit_select
from torchgmm.data import devices

X, Y = clusters(300, 3, 3, spread=5, seed=3)
SOME = np.where(np.arange(len(Y)) % 5, -1, Y)
APART, GROUPS = clusters(240, 3, 3, spread=30, seed=1)


def allowed(joint, labels):
    return np.where((labels[:, None] < 0) | (labels[:, None] == np.arange(joint.shape[1])), joint, -np.inf)


def joint_of(gmm, x):
    return log_joint(gmm.weights, gmm.means, gmm.covariances, x)


def test_the_fit_is_a_fixed_point_of_textbook_em():
    result = fit_select(X, 3, "VVV", labels=SOME, tol=1e-10)
    joint = allowed(joint_of(result.best, X), SOME)
    r = np.exp(joint - logsumexp(joint, 1, keepdims=True)).T
    assert result.rows[0]["log_likelihood"] == pytest.approx(logsumexp(joint, 1).sum())
    assert_allclose(result.best.weights, r.mean(1), atol=1e-5)
    assert_allclose(result.best.covariances, [np.cov(X.T, aweights=own, ddof=0) for own in r], atol=1e-4)
    assert_array_equal(result.labels, joint.argmax(1))
    assert result.sizes == np.bincount(result.labels).tolist()


def test_with_every_label_each_cell_is_from_labels():
    rows = (2 * X).round()  # ties, which would put floors under unknown clusters
    result = fit_select(rows, models=["EII", "VEI", "VVE", "VEV", "VVV"], labels=Y)
    assert set(result.table.n_components) == {3}
    for model in result.table.model:
        want = GaussianMixture.from_labels(rows, Y, model)
        assert_allclose(result[model].covariances, want.covariances, rtol=1e-3, atol=1e-3)
    assert_array_equal(result.labels, Y)


@pytest.mark.parametrize("name", ["iris", "crabs", "banknote"])
def test_partial_labels_reach_mclusts_likelihood(shared, name):
    (x, y), wanted = shared.table(name), shared.reference("mclust_extras")["partial_labels"][name]
    labels = np.where(np.arange(len(y)) % 4, None, y)
    for model, want in wanted.items():
        best = fit_select(x, models=model, labels=labels).rows[0]
        assert best["n_parameters"] == want["n_parameters"]
        assert best["log_likelihood"] > want["loglik"] - 1e-3


@pytest.mark.parametrize("name", ["iris", "crabs", "wine", "banknote"])
def test_known_classes_get_mclusts_model(shared, name):
    (x, y), want = shared.table(name), shared.reference("mclust_extras")["edda"][name]
    best = fit_select(x, models="all", labels=y).best
    assert (best.model, (best.classes[best.predict(x)] != y).sum()) == (want["model"], want["training_errors"])


@pytest.mark.parametrize(
    ("names", "unknown", "classes"),
    [([7, 2], -1, [2, 7, 8]), ([1.5, 0.5], np.nan, [0.5, 1.5, 2]), (["b", "a"], None, ["a", "b", "new 1"])],
)
def test_a_class_without_labels_is_found_named_and_saved(names, unknown, classes, tmp_path):
    labels = [names[group] if group < 2 and row < 30 else unknown for row, group in enumerate(GROUPS)]
    fit_select(APART, models="VVV", labels=labels).save(tmp_path / "result")
    result = torchgmm.load(tmp_path / "result")
    assert result.best.classes.tolist() == classes
    assert_array_equal(result.best.predict(APART), np.array([1, 0, 2])[GROUPS])


def test_a_second_cluster_of_a_known_class_is_no_new_class_unless_asked_for():
    labels = np.where(np.arange(len(GROUPS)) % 4, -1, GROUPS % 2)
    assert fit_select(APART, models="VVV", labels=labels).best.n_components == 2
    assert fit_select(APART, range(1, 4), "VVV", labels=labels).table.n_components.tolist() == [3, 2]


FORMS = {
    "floats": np.where(SOME < 0, np.nan, SOME),
    "whole floats": SOME.astype(float),
    "tensor": torch.tensor(SOME),
    "masked": np.ma.masked_equal(np.where(SOME < 0, 9, SOME), 9),
    "nullable": pd.Series(SOME, dtype="Int64").mask(SOME < 0),
    "text and NaN": [np.nan if label < 0 else "abc"[label] for label in SOME],
    "category": pd.Series(pd.Categorical.from_codes(SOME, list("abc"))),
}


@pytest.mark.parametrize("form", FORMS)
def test_ways_to_say_unknown(form):
    got, want = (fit_select(X, 3, "EII", init="kmeans++", labels=labels) for labels in (FORMS[form], SOME))
    assert_array_equal(got.labels, want.labels)
    assert got.best.classes.tolist() in ([0, 1, 2], list("abc"))


def test_minus_one_is_a_class_beside_plus_one_or_other_negatives():
    assert fit_select(X, models="EEE", labels=2 * (Y > 0) - 1).best.classes.tolist() == [-1, 1]
    assert fit_select(X, models="EEE", labels=Y - 2).best.classes.tolist() == [-2, -1, 0]


def test_frequencies_are_repeated_rows():
    counts = np.arange(len(X)) % 3
    got = fit_select(X, 3, "VEV", labels=SOME, sample_weight=counts, tol=1e-9)
    want = fit_select(X.repeat(counts, 0), 3, "VEV", labels=SOME.repeat(counts), tol=1e-9)
    assert_allclose(got.best.means, want.best.means, atol=1e-4)
    assert (got.rows[0]["bic"], got.sizes) == (pytest.approx(want.rows[0]["bic"]), want.sizes)


@pytest.mark.parametrize("labels", [SOME, Y], ids=["some", "all"])
@pytest.mark.parametrize("model", ["VVV", "VVI+t", "EEE+log", "AkjBkQkD"])
def test_with_missing_cells_the_likelihood_is_that_of_rows_and_labels(model, labels):
    x = np.where((np.arange(X.size).reshape(X.shape) % 13 == 0), np.nan, X + 20)
    result = fit_select(x, 3, model, labels=labels, dims=1 if model[0] == "A" else None)
    joint = allowed(result.best(x), labels)
    assert result.rows[0]["log_likelihood"] == pytest.approx(logsumexp(joint, 1).sum())
    assert (result.best.predict(x) == Y).mean() > 0.85


def test_mislabelled_rows_can_be_noise():
    labels = np.r_[(GROUPS[:6] + 1) % 3, GROUPS[6:]]
    result = fit_select(APART, models="VVV+noise", labels=labels)
    best, share = result.best, float(result.best.noise_weight)
    own = np.exp(joint_of(best, APART)[np.arange(len(labels)), labels])
    density = (1 - share) * own + share / np.ptp(APART, axis=0).prod() / 3
    assert result.rows[0]["log_likelihood"] == pytest.approx(np.log(density).sum())
    assert_allclose(best.means, [APART[group == GROUPS].mean(0) for group in range(3)], atol=0.1)


@pytest.mark.parametrize("streamed", [False, True])
def test_one_label_for_each_class_is_enough_among_many_rows(streamed, monkeypatch):
    x, truth = clusters(9000, 3, 3, spread=20, seed=2)
    x, truth = x[truth.argsort()].astype(np.float32), np.sort(truth)
    labels = np.full(len(x), -1)
    labels[truth.searchsorted([0, 1, 2])] = 2, 0, 1
    if streamed:
        monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)
        x, labels = list(zip(np.array_split(x, 3), np.array_split(labels, 3), strict=True)), 1
    result = fit_select(x, 3, ["EEE", "VVV"], labels=labels)
    assert (result.labels == np.array([2, 0, 1])[truth]).mean() > 0.995


def test_a_rare_new_class_that_the_sample_misses_is_found():
    x, truth = clusters(12_000, 2, 2, spread=12, seed=2)
    x[-3:], truth[-3:] = 60 + np.eye(3, 2), 2
    assert fit_select(x, models="EEE", labels=np.where(np.arange(len(x)) < 40, truth, -1)).sizes[2:] == [3]


def test_a_shuffling_loader_brings_its_own_labels():
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), 64, shuffle=True)
    assert_allclose(fit_select(loader, models="EEE", labels=1).best.means, [X[c == Y].mean(0) for c in range(3)])


def test_skewed_classes_get_logs_by_default():
    assert fit_select(np.exp(X / 2), labels=Y).best.log_columns == [0, 1, 2]


def test_wide_rows():
    x, truth = clusters(200, 60, 4, spread=15)
    result = fit_select(x, [3, 4], labels=np.where((np.arange(200) < 30) & (truth < 3), truth, -1))
    assert_array_equal(result.labels, truth)


@pytest.mark.parametrize("options", [{}, {"method": "cem"}, {"reduce": 2}, {"labels": np.array([*"cab", None])[SOME]}])
def test_a_classifier_as_the_start_keeps_its_classes_in_order(options):
    start = GaussianMixture.from_labels(X, Y, "EEE")
    start.classes = np.array(list("cab"))
    best = fit_select(X, models="VVV", init=start, **options).best
    assert best.classes.tolist() == list("cab")
    assert (best.predict(X) == Y).mean() > 0.85


def test_a_partition_as_the_start_can_give_a_class_several_components():
    labels = np.array(["b", "a", "b"])[GROUPS]
    result = fit_select(APART, models="VVV", labels=labels, init=GROUPS)
    assert result.best.classes.tolist() == ["a", "b", "b"]
    assert_array_equal(result.labels, np.array([1, 0, 2])[GROUPS])


class Shuffled:
    def __iter__(self):
        yield self.rng.permutation(X)

    rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": Y[1:]}, "one label for each row"),
        ({"labels": np.full(len(Y), -1)}, "No row has a label"),
        ({"labels": "species"}, "x is a table"),
        ({"x": [X], "labels": 1}, "labels=1 names an item"),
        ({"x": [pd.DataFrame(X).assign(y=Y)], "labels": "y"}, "would be fitted too"),
        ({"x": Shuffled()}, "changes its order"),
        ({"n_components": 2}, "Each of the 3 classes"),
        ({"labels": Y, "n_components": 4}, "MixtureClassifier"),
        ({"sample_weight": Y != 1}, "The class 1 has no row"),
        ({"method": "vi"}, "has no labels"),
        ({"init": Y % 2}, "2 components for 3 classes"),
        ({"init": GaussianMixture.from_labels(X, Y + 1)}, "lacks the classes 0"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        fit_select(**{"x": X, "labels": SOME} | options)


def test_the_summary_says_how_far_new_classes_were_looked_for():
    result = fit_select(APART, models="VVV", labels=np.where((GROUPS == 0) | (np.arange(240) % 2), -1, GROUPS))
    assert result.best.n_components == 3
    assert "up to K = 9" in result.summary() and "edge of the range" not in result.summary()


def test_nullable_whole_numbers_stay_whole():
    labels = pd.Series(Y + 2**60, dtype="Int64").where(SOME >= 0)
    assert fit_select(X, 3, "EEE", labels=labels).best.classes.tolist() == [2**60, 2**60 + 1, 2**60 + 2]


def test_measurements_are_not_taken_for_labels():
    with pytest.raises(ValueError, match="seem to be measurements"):
        fit_select(X, labels=X[:, 0])
