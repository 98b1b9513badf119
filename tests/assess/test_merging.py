from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import entr
from sklearn.datasets import make_circles, make_moons

from torchgmm import GaussianMixture, fit_select, merge_components, metrics


def mixture(means, n=400):
    means = np.array(means, float).reshape(len(means), -1)
    k, d = means.shape
    gmm = GaussianMixture.from_parameters(np.full(k, 1 / k), means, np.tile(np.eye(d), (k, 1, 1)))
    return gmm, gmm.sample(n, seed=0)[0].numpy()


def test_matches_mclust(shared):
    want, x = shared.reference("merging")["ex41"], shared.table("ex41")[0]
    found = merge_components(GaussianMixture.from_parameters(want["weights"], want["means"], want["covariances"]), x)
    assert [sorted(np.bincount(found.predict(x, k))) for k in range(1, 7)] == want["sizes"]
    assert_allclose(found.entropy, want["entropy"], rtol=0.01, atol=1e-12)
    assert found.suggested == want["suggested"]


@pytest.mark.parametrize("n", [300, 20_000])
def test_every_level_matches_trying_every_pair(n):
    gmm, x = mixture(2.5 * np.random.default_rng(1).normal(size=(8, 2)), n)
    found, posterior = merge_components(gmm, x), gmm.predict_proba(x)
    for k in range(8, 1, -1):
        assert found.entropy[k - 1] == pytest.approx(entr(posterior).sum())
        assert_allclose(found.predict_proba(x, k), posterior, atol=1e-12)
        options = []
        for first, second in combinations(range(k), 2):
            options.append(np.delete(posterior, second, 1))
            options[-1][:, first] += posterior[:, second]
        posterior = min(options, key=lambda option: entr(option).sum())
    assert_array_equal(found.predict(x, 8), gmm.predict(x))


@pytest.mark.parametrize(
    "rows, k",
    [(make_moons(600, noise=0.08, random_state=0), 8), (make_circles(600, noise=0.05, factor=0.5, random_state=1), 12)],
)
def test_bent_clusters_are_suggested_whole(rows, k):
    x, truth = rows
    found = merge_components(fit_select(x, k, "VVV"), x)
    assert found.suggested == 2 and metrics.ari(found.predict(x), truth) > 0.98


def test_clusters_that_lie_apart_are_kept_and_join_nearest_first():
    found = merge_components(*mixture([0, 60, 17, 80, 200]))
    assert found.suggested == 5
    assert found.components(3) == [[0, 2], [1, 3], [4]]


def test_only_the_overlapping_pair_is_merged():
    assert merge_components(*mixture([0, 20, 21, 40])).components() == [[0], [1, 2], [3]]


@pytest.mark.parametrize("d", [1, 2, 6])
@pytest.mark.parametrize("share", [0.02, 0.15])
def test_a_component_of_outliers_joins_no_clusters(d, share):
    means = np.outer([-8, 0, 8, 0], np.eye(d)[0])
    covariances = np.multiply.outer([1, 1, 1, 200 / d**2], np.eye(d))
    gmm = GaussianMixture.from_parameters([(1 - share) / 3] * 3 + [share], means, covariances)
    groups = merge_components(gmm, gmm.sample(900, seed=0)[0]).components()
    assert all(len({0, 1, 2} & set(group)) <= 1 for group in groups)


def test_chains_of_components_are_merged_in_any_units():
    gmm, x = mixture([0, 3, 6, 9, 30, 33, 36, 39], 2000)
    x = np.c_[x, np.where(np.arange(len(x)) % 2, np.nan, np.random.default_rng(0).normal(size=len(x)))]
    for unit in (1e-6, 1e6):
        means, covariances = np.c_[gmm.means, np.zeros(8)], np.tile(np.diag([1, unit**2]), (8, 1, 1))
        found = merge_components(GaussianMixture.from_parameters(gmm.weights, means, covariances), x * [1, unit])
        assert found.components() == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("k", [1, 2])
def test_too_few_levels_for_a_break(k):
    found = merge_components(*mixture(range(k)))
    assert (found.suggested, len(found.entropy), found.entropy[0]) == (k, k, 0)


def test_weights_streams_and_tensors():
    gmm, x = mixture([0, 1, 4, 6])
    weight = np.arange(len(x)) % 3
    want = merge_components(gmm, np.repeat(x, weight, 0)).entropy
    assert_allclose(merge_components(gmm, x, sample_weight=weight).entropy, want)
    found = merge_components(gmm, [(x[:99], weight[:99]), (x[99:], weight[99:])], sample_weight=1)
    assert_allclose(found.entropy, want)
    assert torch.equal(found.predict(torch.tensor(x), 2), torch.tensor(found.predict(x, 2)))


def test_bad_input():
    gmm, x = mixture([0, 1, 4])
    for level in (0, 4, 1.5, True):
        with pytest.raises(ValueError, match="from 1 to 3"):
            merge_components(gmm, x).predict(x, level)
    with pytest.raises(ValueError, match="no row"):
        merge_components(gmm, x[:0])
    with pytest.raises(ValueError, match="first argument"):
        merge_components(x, gmm)
