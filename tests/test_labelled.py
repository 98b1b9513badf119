import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from torchgmm import GaussianMixture
from torchgmm.data.labels import label_codes
from torchgmm.data.prepare import make_source
from torchgmm.families.gaussian.starts import partition_statistics

NUMBERS = np.array([5, 0, 5, 2, 2, 0, 5])


@pytest.mark.parametrize(
    "labels",
    [
        *(NUMBERS.astype(dtype) for dtype in (np.int8, np.uint64, int, float, bool, str)),
        NUMBERS - 1,
        NUMBERS * 10**15,
    ],
)
def test_codes_are_places_among_the_sorted_labels(labels):
    codes, classes = label_codes(labels, len(labels))
    want_classes, want_codes = np.unique(labels, return_inverse=True)
    assert_array_equal(codes, want_codes)
    assert_array_equal(classes, want_classes)
    assert (codes.dtype, classes.dtype) == (torch.long, labels.dtype)


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ks", [[3], [2, 3]])
def test_partitions_have_their_groups_moments(ks, cross, weighted):
    rng, n = np.random.default_rng(0), 100_000
    labels = np.stack([rng.integers(0, k, n) for k in ks])
    weight = rng.integers(0, 3, n) if weighted else None
    source = make_source(rng.normal(size=(n, 3)) + 1e7 * labels[0, :, None], sample_weight=weight)
    got = partition_statistics(source, torch.tensor(labels), ks, cross)
    rows = source.rows().x.numpy()
    groups = [own == group for own, k in zip(labels, ks, strict=True) for group in range(k)]
    for inside, mass, mean, scatter in zip(groups, *got[:3], strict=True):
        own = rows[inside].repeat(weight[inside] if weighted else 1, 0)
        want = len(own) * np.cov(own.T, bias=True)
        assert mass == len(own)
        assert_allclose(mean, own.mean(0), atol=1e-11)
        assert_allclose(scatter, want if cross else want.diagonal(), atol=1e-9 * want.max())


@pytest.mark.parametrize("model", ["VVI", "VVV"])
def test_a_column_that_is_constant_in_a_large_group_is_singular(model):
    x, labels = np.random.default_rng(0).normal(size=(200_000, 2)), np.arange(200_000) % 2
    x[labels == 1, 0] = 7.1
    with pytest.raises(ValueError, match="singular covariance"):
        GaussianMixture.from_labels(x, labels, model, reg_covar=0)


def test_a_group_with_as_many_rows_as_columns_is_singular_at_any_scale():
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = rng.normal(size=(60, 30)) * 10 ** rng.uniform(-5, 5, 30)
        with pytest.raises(ValueError, match="singular covariance"):
            GaussianMixture.from_labels(x, np.arange(60) % 2, reg_covar=0)
