"""K finds itself when n_components is not given."""

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score

from torchgmm import fit_select
from torchgmm.search.growth import next_ks
from torchgmm.search.tree import Tree


def blobs(k, d, rows):
    rng, truth = np.random.default_rng(0), np.arange(k * rows) % k
    return 30 * rng.normal(size=(k, d))[truth] + rng.normal(size=(k * rows, d)), truth


def test_the_tree_is_wards_with_a_weight_for_a_repeated_row():
    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=(150, 4)), rng.integers(1, 4, 150)
    rows = x.repeat(counts, 0)
    tree, theirs = Tree(torch.tensor(x), torch.tensor(counts).double()), linkage(rows, "ward")
    within = tree.profile(60)[0]
    for k in 1, 2, 7, 60:
        labels = fcluster(theirs, k, "maxclust")
        assert adjusted_rand_score(labels, tree.cut(k).numpy().repeat(counts)) == 1
        squares = sum(rows[labels == own].var(0).sum() * (labels == own).mean() for own in set(labels))
        assert within[k - 1] == pytest.approx(squares)


@pytest.mark.parametrize(("peak", "found"), [(3, 3), (10, 10), (137, 137), (5000, 2000)])
def test_a_climb_reaches_the_peak_in_few_steps(peak, found):
    merits = {k: -abs(k - peak) for k in range(1, 10)}
    while ks := next_ks(merits, 2000, fine=True):
        merits |= {k: -abs(k - peak) for k in ks}
    assert max(merits, key=merits.get) == found and len(merits) < 50


def test_sixteen_clusters_on_a_grid_are_found_but_not_by_mclusts_search():
    truth = np.arange(320) % 16
    x = 8 * np.c_[truth // 4, truth % 4] + np.random.default_rng(0).normal(size=(320, 2))
    assert adjusted_rand_score(truth, fit_select(x).labels) > 0.98
    assert fit_select(x, models="all").table.n_components.max() == 9


def test_named_models_grow_to_hundreds_of_clusters():
    x, truth = blobs(230, 6, 8)
    result = fit_select(x, models="EII")
    assert adjusted_rand_score(truth, result.labels) == 1
    assert "edge of the range" not in result.summary()


def test_components_that_only_stand_in_for_shape_are_not_added():
    x = np.random.default_rng(0).normal(size=(1500, 1)) * [10, 10] + np.random.default_rng(1).normal(size=(1500, 2)) * 4
    assert fit_select(np.c_[x, x[:, 0] ** 2 / 400], models="EII").table.n_components.max() == 9


def test_copies_of_a_row_are_not_a_cluster_each():
    x, _ = blobs(12, 3, 10)
    assert fit_select(np.tile(x, (2, 1)), models="EII").best.n_components == 12


def test_a_fixed_fit_with_many_components_misses_no_cluster():
    x, truth = blobs(150, 8, 12)
    assert adjusted_rand_score(truth, fit_select(x * np.logspace(-3, 3, 8), 150, "VVI").labels) == 1
