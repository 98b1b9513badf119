"""The default call finds the real groups when they are not Gaussian, and says what it found."""

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

from torchgmm import fit_select

KS = range(1, 7)


def groups(shape, k, n=450, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(n) % k
    x = rng.normal(size=(n, 3))
    if shape == "+t":
        x /= np.sqrt(rng.chisquare(3, (n, 1)) / 3)
    x += 7 * np.eye(3)[labels]
    if shape == "+noise":
        x[: n // 20] = rng.uniform(-25, 30, (n // 20, 3))
    return np.exp(0.6 * x) if shape == "+log" else x, labels


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(
    ("shape", "words"),
    [("+t", "heavy tails: Student's t"), ("+log", "on the log scale"), ("+noise", "scattered noise")],
)
def test_a_group_of_any_shape_is_one_cluster(shape, words, k):
    x, labels = groups(shape, k)
    result = fit_select(x, KS)
    assert result.best.n_components == k and result.best.model.endswith(shape)
    assert adjusted_rand_score(labels[25:], result.labels[25:]) > 0.9
    plain = next(row for row in result.trusted_rows if "+" not in row["model"])
    assert plain["n_components"] > k and words in result.summary()
    assert f"best plain Gaussian mixture is {plain['model']} with K = {plain['n_components']}" in result.summary()


@pytest.mark.parametrize("shape", ["", "+t", "+log", "+noise"])
def test_on_many_rows_only_contenders_are_fitted_to_them_all(shape):
    x, _ = groups(shape, 2, 9000, seed=1)
    result = fit_select(x, range(1, 4))
    assert result.best.n_components == 2 and result.best.model[3:] == shape
    assert result.table.model.str.contains("+", regex=False).sum() <= (20 if shape else 0)
    assert result.rows[0]["log_likelihood"] == pytest.approx(result.best.log_prob(x).sum())


@pytest.mark.parametrize("k", [1, 3])
def test_gaussian_groups_keep_their_gaussian_answer(k):
    x = groups("", k)[0] + 20
    assert fit_select(x, KS).rows[0] == fit_select(x, KS, "all").rows[0]


def test_with_one_k_the_rivals_compete_at_that_k():
    x, labels = groups("+noise", 3)
    result = fit_select(x, 3)
    assert set(result.table.n_components) == {3} and adjusted_rand_score(labels[25:], result.labels[25:]) > 0.95


def test_named_models_and_given_starts_have_no_rivals():
    x, labels = groups("+t", 3, 150)
    assert len(fit_select(x, [2, 3], "all").table) == 28 and len(fit_select(x, init=labels).table) == 14


def test_one_misplaced_decimal_adds_no_clusters():
    x = load_iris().data
    x[17, 0] *= 10
    assert fit_select(x).best.n_components in (2, 3)


def test_few_rows_of_correlated_scores_are_one_group():
    rng = np.random.default_rng(5)
    tables = [rng.normal(size=(60, 8)) + rng.normal(size=(60, 1)) for _ in range(3)]
    assert [fit_select(x, range(1, 4)).best.n_components for x in tables] == [1, 1, 1]
    assert max(fit_select(x, range(1, 4), "all").best.n_components for x in tables) > 1


def test_noise_does_not_stand_in_for_a_small_group(shared):
    x, labels = shared.table("groups/coffee")
    result = fit_select(x, range(1, 3))
    assert adjusted_rand_score(labels, result.labels) == 1


def test_a_few_rows_in_a_heavy_tail_are_no_cluster():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(600, 3)) / np.sqrt(rng.chisquare(4, (600, 1)) / 4) + 7 * np.eye(3)[np.arange(600) % 3]
    assert fit_select(x).best.n_components == 3
