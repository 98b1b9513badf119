import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm
from sklearn.decomposition import PCA

from torchgmm.data import pca
from torchgmm.data.prepare import make_source, source_for


def table(n, d):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(n, d)) * np.geomspace(10, 0.1, d)) @ np.linalg.qr(rng.normal(size=(d, d)))[0] + 50


@pytest.mark.parametrize("shape", [(300, 8), (400, 150), (30, 200)])
@pytest.mark.parametrize("reduce", [3, 0.9])
@pytest.mark.parametrize("streamed", [False, True])
def test_scores_match_scikit_learn(shape, reduce, streamed):
    x = table(*shape)
    weight = np.arange(len(x)) % 3
    if streamed:
        source = make_source(
            list(zip(np.split(x, 5), np.split(weight, 5), strict=True)), sample_weight=1, reduce=reduce
        )
    else:
        source = make_source(x, sample_weight=weight, reduce=reduce)
    scores = PCA(reduce, svd_solver="full").fit(np.repeat(x, weight, 0)).transform(x)
    unit = float(source.transform.scale[0])
    assert_allclose(source.rows().x * unit, scores, atol=1e-8)
    assert_allclose(source.variance * unit**2, np.repeat(scores, weight, 0).var(0))


@pytest.mark.parametrize("shape", [(400, 150), (100, 300)])
def test_iteration_on_large_tables_finds_the_same_axes(shape, monkeypatch):
    monkeypatch.setattr(pca, "DIRECT_SIZE", 8)
    for x in (table(*shape), np.random.default_rng(2).normal(size=shape)):
        assert_allclose(
            make_source(x, reduce=3).transform.projection.T, PCA(3, svd_solver="full").fit(x).components_, atol=1e-7
        )
    with pytest.raises(ValueError, match="reduce=2 or less"):
        make_source(x[:, :2] @ x[:2], reduce=3)
    monkeypatch.setattr(pca, "LARGEST_SIZE", 50)
    with pytest.raises(ValueError, match="Pass a number of components"):
        make_source(x, reduce=0.9)


@pytest.mark.parametrize("standardize", [False, True])
def test_densities_are_those_of_probabilistic_pca(standardize):
    x = table(300, 8)
    unit = x.std(0) if standardize else np.ones(8)
    values, axes = np.linalg.eigh(np.cov((x / unit).T, bias=True))
    values[:5] = values[:5].mean()
    want = multivariate_normal(x.mean(0), (axes * values) @ axes.T * np.outer(unit, unit)).logpdf(x)
    source = make_source(x, reduce=3, standardize=standardize)
    working = norm(0, source.variance.sqrt()).logpdf(source.rows().x).sum(1)
    assert_allclose(working + source.transform.log_offset(torch.tensor(x)).numpy(), want)
    assert_allclose(working.sum() + source.log_offset, want.sum())
    assert_allclose(source_for(x, source.transform).log_offset, source.log_offset)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n", [10, 200])
def test_data_that_fill_the_subspace_leave_no_residual(n, dtype):
    x = (table(n, 3) @ np.random.default_rng(1).normal(size=(3, 20))).astype(dtype)
    source = make_source(x, reduce=3)
    assert source.transform.residual_variance is None
    assert_allclose(source.log_offset, -n * 3 * np.log(float(source.transform.scale[0])))
    assert make_source(x, reduce=1 - 1e-16).d == 3
    with pytest.raises(ValueError, match="reduce=3 or less"):
        make_source(x, reduce=4)


@pytest.mark.parametrize("reduce", [0, -1, 1.0, 2.5, True, "3", np.nan])
def test_a_bad_size_is_explained(reduce):
    with pytest.raises(ValueError, match="fraction of the variance"):
        make_source(table(30, 4), reduce=reduce)


def test_missing_cells_are_refused():
    x = table(30, 4)
    transform = make_source(x, reduce=2).transform
    x[3, 1] = np.nan
    for prepare in (lambda: make_source(x, reduce=2), lambda: source_for(x, transform)):
        with pytest.raises(ValueError, match="has no projection"):
            prepare()
