"""Data on which mixture libraries crash, give NaN or answer wrongly."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris, make_blobs
from sklearn.metrics import adjusted_rand_score

from tests.oracles import log_likelihood
from torchgmm import fit_select

KS = range(1, 5)


def two_groups(gap=8.0, n=150, d=3, seed=0):
    x, truth = np.random.default_rng(seed).standard_normal((2 * n, d)), np.repeat([0, 1], n)
    return x + gap * truth[:, None], truth


def assert_finds(result, truth):
    assert result.best.n_components == len(set(truth))
    assert adjusted_rand_score(truth, result.labels) == 1


def assert_exact(result, x):
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-6, rel=1e-10)


@pytest.mark.parametrize("n", [150, 3000])
@pytest.mark.parametrize(("gap", "offset"), [(8, 1e5), (1e4, 0)])
def test_float32_far_from_the_origin(gap, offset, n):
    x, truth = two_groups(gap, n)
    x = (x + offset).astype(np.float32)
    result = fit_select(x, KS)
    assert_finds(result, truth)
    assert_exact(result, x)
    assert_allclose(result.best.covariances.diagonal(dim1=1, dim2=2), 1, atol=0.25)


@pytest.mark.parametrize("n", [150, 3000])
def test_a_cluster_ten_thousand_times_tighter(n):
    x, truth = two_groups(0, n)
    x[truth == 1] = x[truth == 1] * 1e-4 + 3
    result = fit_select(x, KS)
    assert_finds(result, truth)
    assert_exact(result, x)
    assert_allclose(sorted(result.best.volume), [1e-8, 1], rtol=0.15)


@pytest.mark.parametrize("n", [150, 3000])
def test_clusters_1e8_standard_deviations_apart(n):
    x, truth = two_groups(1e8, n)
    result = fit_select(x, KS)
    assert_finds(result, truth)
    assert not result.left_out
    assert_allclose(result.best.covariances.diagonal(dim1=1, dim2=2), 1, atol=0.25)
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-4)


def test_columns_whose_scales_differ_by_1e8():
    x, truth = load_iris(return_X_y=True)
    scales = np.array([1e-4, 1e4, 1, 1e-4])
    plain, scaled = (fit_select(rows, init=truth, tol=1e-8) for rows in (x, x * scales))
    assert set(scaled.table.status) == {"ok"}
    for row in scaled.rows:
        assert row["log_likelihood"] == pytest.approx(log_likelihood(scaled[row["model"]], x * scales), abs=1e-6)
    unit_free = ["EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVV", "VVV"]
    first, second = (result.table.set_index("model").log_likelihood[unit_free] for result in (plain, scaled))
    assert_allclose(second + len(x) * np.log(scales).sum(), first, atol=1e-6)
    x, truth = two_groups()
    assert_finds(fit_select(x * [1e-4, 1, 1e4], KS), truth)


@pytest.mark.parametrize(("unit", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e4), (2.54, -40)])
def test_the_unit_and_origin_do_not_change_the_default_answer(unit, shift):
    x = load_iris().data
    plain, moved = fit_select(x, KS), fit_select(x * unit + shift, KS)
    assert (moved.best.model, moved.best.n_components) == (plain.best.model, plain.best.n_components) == ("VEV", 2)
    assert_array_equal(moved.labels, plain.labels)
    assert moved.rows[0]["bic"] - 2 * x.size * np.log(unit) == pytest.approx(plain.rows[0]["bic"], abs=1e-3)


def test_a_pile_of_duplicate_rows_is_a_cluster_of_its_own_and_a_handful_is_not():
    x, truth = two_groups()
    result = fit_select(np.concatenate([x, np.tile(x[0], (40, 1))]), KS)
    assert_finds(result, np.r_[2, truth[1:], [2] * 40])
    assert result.rows[0]["status"] == "regularized"
    result = fit_select(np.concatenate([x, np.tile(x[0], (4, 1))]), KS)
    assert_finds(result, np.r_[truth, [0] * 4])
    assert torch.linalg.eigvalsh(result.best.covariances).min() > 0.5


def test_every_row_repeated_is_the_weighted_fit():
    x, truth = two_groups(n=40)
    repeated, weighted = fit_select(x.repeat(3, 0), 2), fit_select(x, 2, sample_weight=np.full(80, 3))
    assert_finds(repeated, truth.repeat(3))
    assert repeated.rows[0]["bic"] == pytest.approx(weighted.rows[0]["bic"], abs=1e-3)


@pytest.mark.parametrize(
    "extra",
    [lambda x: np.full(len(x), 0.1), lambda x: np.arange(len(x)) % 2, lambda x: x.sum(1)],
    ids=["constant", "0/1", "total"],
)
def test_a_column_that_no_gaussian_describes_is_left_out_and_named(extra):
    x, truth = two_groups()
    frame = pd.DataFrame(x, columns=["a", "b", "c"])
    result = fit_select(frame.assign(odd=extra(x)), KS, column_types="continuous")
    assert_finds(result, truth)
    assert list(result.left_out) == ["odd"] and "Left out odd" in result.summary()
    assert result.rows[0]["bic"] == pytest.approx(fit_select(frame, KS).rows[0]["bic"], abs=1e-6)


def test_proportions_that_sum_to_one():
    x, truth = two_groups(0)
    parts = 50 + x + 20 * np.eye(3)[truth]
    result = fit_select(parts / parts.sum(1, keepdims=True), KS)
    assert_finds(result, truth)
    assert len(result.left_out) == 1


@pytest.mark.parametrize("d", [45, 200])
def test_more_columns_than_rows(d):
    x, truth = two_groups(4, n=20, d=d)
    result = fit_select(x, KS)
    assert_finds(result, truth)
    assert_exact(result, x)


def test_fewer_distinct_rows_than_components():
    x = np.tile([[0.0, 1], [2, 5], [3, -1], [7, 2]], (25, 1))
    result = fit_select(x)
    assert_finds(result, np.tile(range(4), 25))
    assert torch.linalg.eigvalsh(result.best.covariances).min() > 0.01
    assert_exact(result, x)
    result = fit_select(x, 6, "VVI", init="kmeans++")
    assert adjusted_rand_score(np.tile(range(4), 25), result.labels) == 1
    assert "No row has 2 of the 6 components" in result.summary()


@pytest.mark.parametrize("typo", [1e3, 1e9])
def test_one_wild_typing_error_gets_its_own_cluster_and_is_named(typo):
    x, truth = two_groups()
    x[17, 1], truth[17] = typo, 2
    result = fit_select(x, KS)
    assert_finds(result, truth)
    assert "only row 17" in result.summary()


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64, torch.float16, torch.bfloat16])
def test_integer_and_half_precision_tensors(dtype):
    x, truth = two_groups()
    x = torch.tensor(x * 10).round().to(dtype)
    result = fit_select(x, KS)
    assert_finds(result, truth)
    assert_exact(result, x.double())


def test_a_tensor_that_requires_grad_is_fitted_and_left_alone():
    x, truth = two_groups()
    rows = torch.tensor(x, requires_grad=True)
    result = fit_select(rows * 1, KS)
    assert_finds(result, truth)
    assert rows.grad is None
    result.best.log_prob(rows).sum().backward()
    assert rows.grad.isfinite().all()


def test_labels_equal_predict_and_clusters_keep_their_order():
    x, _ = two_groups(20)
    results = [fit_select(x, KS, seed=seed, init=init) for seed in (0, 1) for init in ("search", "kmeans++")]
    for result in results:
        assert_array_equal(result.labels, result.best.predict(x))
        assert_array_equal(result.labels, results[0].labels)


@pytest.mark.parametrize("typos", [[1e7], [1e12], [1e5, -1e7]])
def test_typing_errors_that_the_first_sample_misses(typos):
    x, truth = two_groups(n=10_001)
    x[-len(typos) :, 0], truth[-len(typos) :] = typos, 2 + np.arange(len(typos))
    result = fit_select(x, KS, ["EII", "EEE", "VVV"], seed=1)
    assert_finds(result, truth)
    assert result.best.model == "EII"


@pytest.mark.parametrize("init", ["search", "kmeans++"])
@pytest.mark.parametrize("seed", range(3))
def test_a_column_that_is_constant_in_the_first_sample(init, seed):
    x = np.c_[np.random.default_rng(0).standard_normal((120_000, 2)), np.zeros(120_000)]
    x[-4:, 2] = 1, 2, 3, 4
    best = fit_select(x, 1, "EEE", init=init, seed=seed).best
    assert_allclose(best.covariances[0], np.cov(x.T, bias=True), atol=1e-12)


@pytest.mark.parametrize("name", ["id", "Unnamed: 0"])
def test_a_frames_id_column_is_left_out_and_named(name):
    x, truth = two_groups()
    frame = pd.DataFrame(x, columns=["a", "b", "c"]).assign(**{name: np.random.default_rng(0).permutation(300)})
    result = fit_select(frame, KS)
    assert_finds(result, truth)
    assert list(result.left_out) == [name]


def test_a_typing_error_in_wide_data():
    x, truth = make_blobs(400, 60, centers=3, random_state=4)
    x[5, 1], truth[5] = 99, 3
    result = fit_select(x, range(1, 6))
    assert_finds(result, truth)
    assert "only row 5" in result.summary()


def test_a_shared_subspace_parts_wide_clusters_whose_noise_is_not_round():
    x, truth = make_blobs(600, 100, centers=6, random_state=1)
    assert_finds(fit_select(x + np.random.default_rng(0).normal(size=(600, 1)), range(1, 9), "AjBQD"), truth)


@pytest.mark.parametrize("seed", range(8))
def test_reducing_to_the_rank_beside_a_constant_column_changes_no_likelihood(seed):
    labels = np.arange(300) % 3
    x = np.random.default_rng(seed).normal(size=(300, 6)) + 2 * labels[:, None]
    x[:, 2] = 0
    plain = fit_select(np.delete(x, 2, 1), models="EEE", init=labels)
    reduced = fit_select(x, models="EEE", init=labels, reduce=5)
    assert reduced.rows[0]["log_likelihood"] == pytest.approx(plain.rows[0]["log_likelihood"], abs=1e-3)
