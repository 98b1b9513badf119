import numpy as np

from torchgmm import fit_select


def test_a_tiny_cluster_is_named_by_its_rows_unless_they_are_sharded():
    x = np.random.default_rng(0).normal(size=(100, 2))
    x[[7, 80]] += 100
    result = fit_select(x, 2, "EII")
    assert "Cluster 1 holds only rows 7, 80 (counting from 0)." in result.summary()
    result.labels = result.labels[:50]  # as on one of two ranks
    assert "Cluster 1 holds only 2 rows." in result.summary()
