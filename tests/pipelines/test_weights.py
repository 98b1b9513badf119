"""Frequencies are repeated rows, and of sampling weights only the ratios count."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, zscore
from sklearn.metrics import silhouette_score
from torch.utils.data import DataLoader, TensorDataset

import torchgmm
from tests.oracles import clusters
from torchgmm import fit_select, metrics, plot
from torchgmm.data import devices

X, GROUPS = clusters(300, 3, 2)
RNG = np.random.default_rng(1)
SURVEY, COUNTS = RNG.lognormal(0, 0.7, 300), RNG.integers(4, size=300)
KISH = SURVEY.sum() ** 2 / np.square(SURVEY).sum()
SCALED = SURVEY * KISH / SURVEY.sum()
FIT = {"models": "VVV", "init": GROUPS}


@pytest.mark.parametrize("total", [1e-200, 1, 300, 5e6])
def test_sampling_weights_sum_to_the_effective_n(total):
    result = fit_select(X, 1, "VVV", sample_weight=SURVEY / SURVEY.sum() * total)
    density = multivariate_normal(np.average(X, 0, SURVEY), np.cov(X.T, aweights=SURVEY, ddof=0)).logpdf(X)
    assert result.n == pytest.approx(KISH)
    assert result.rows[0]["bic"] == pytest.approx(9 * np.log(KISH) - 2 * SCALED @ density)
    assert f"Kish's effective sample size, {KISH:.1f}" in result.summary()


def test_the_type_can_be_given():
    sampling = fit_select(X, sample_weight=1000 * COUNTS, weight_type="sampling", **FIT)
    assert sampling.n == pytest.approx(COUNTS.sum() ** 2 / np.square(COUNTS).sum())
    assert metrics.fit_indices(sampling, X, sample_weight=COUNTS).bic == pytest.approx(sampling.rows[0]["bic"])
    frequency = fit_select(X, sample_weight=SURVEY, weight_type="frequency", **FIT)
    assert [frequency.n, sum(frequency.sizes)] == pytest.approx([SURVEY.sum()] * 2)


@pytest.mark.parametrize("options", [{"reduce": 2}, {"standardize": True}])
def test_preprocessing_sees_the_scaled_weights(options):
    got = fit_select(X, sample_weight=1e4 * SURVEY, **FIT, **options)
    want = fit_select(X, sample_weight=SCALED, weight_type="frequency", **FIT, **options)
    assert got.rows[0]["bic"] == pytest.approx(want.rows[0]["bic"])


def test_rows_with_nothing_observed_are_no_part_of_the_effective_n():
    x = np.c_[np.r_[X, np.full((5, 3), np.nan)], np.ones(305)]  # the constant column is left out
    assert fit_select(x, 1, "VVV", sample_weight=np.r_[SURVEY, [40.0] * 5]).n == pytest.approx(KISH)


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize(("given", "counted"), [(COUNTS, COUNTS), (7 * SURVEY, SCALED)])
def test_sizes_count_the_weights_of_tables_and_streams(given, counted, resident, monkeypatch, tmp_path):
    if not resident:
        monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(given)), 64)
    for x, weight in (X, given), (loader, 1):
        result = fit_select(x, sample_weight=weight, **FIT)
        assert_allclose(result.sizes, np.bincount(result.labels, counted))
        assert {type(size) for size in result.sizes} == {int if given is COUNTS else float}
    result.save(tmp_path / "result")
    assert torchgmm.load(tmp_path / "result").summary() == result.summary()


def test_a_few_heavy_rows_are_no_tiny_cluster():
    x = np.r_[np.linspace(0, 1, 100), 50, 51]
    assert "holds only" not in fit_select(x, 2, "E", sample_weight=np.r_[[1] * 100, 40, 40]).summary()
    assert "holds only rows 100, 101" in fit_select(x, 2, "E", sample_weight=np.r_[[9] * 100, 1, 1]).summary()


def test_metrics_agree_with_the_fit_whatever_the_total():
    x = np.random.default_rng(2).normal(size=(300, 2)) + 2 * GROUPS[:, None]
    result = fit_select(x, sample_weight=SURVEY, **FIT)
    small, large = ({"sample_weight": SURVEY * unit} for unit in (1e-3, 1e3))
    assert metrics.fit_indices(result, x, **small).icl == pytest.approx(result.rows[0]["icl"])
    assert_allclose(metrics.confusion(result.labels, GROUPS, **large).sum(axis=1), result.sizes)
    for measure in (
        lambda **weights: metrics.ari(result.labels, GROUPS, **weights),
        lambda **weights: metrics.silhouette(result, x, **weights).mean,
        lambda **weights: torchgmm.merge_components(result, x, **weights).entropy,
        lambda **weights: metrics.stability(result, x, 5, **weights).jaccard,
    ):
        assert_allclose(measure(**small), measure(**large), rtol=1e-6)


def test_the_bootstrap_of_sampling_weights_gives_the_sandwich_error():
    x = X[:, :1] * np.sqrt(SURVEY)[:, None]  # heavy rows vary more, so that drawing by weight would be wrong
    found = metrics.stability(fit_select(x, 1, "E", sample_weight=SURVEY), x, 800, sample_weight=SURVEY)
    want = np.linalg.norm(SURVEY * (x[:, 0] - np.average(x[:, 0], weights=SURVEY))) / SURVEY.sum()
    assert found.standard_error("means").item() == pytest.approx(want, rel=0.1)


def test_silhouettes_count_frequencies():
    result = fit_select(X, sample_weight=COUNTS, **FIT)
    want = silhouette_score(zscore(X.repeat(COUNTS, 0)), result.labels.repeat(COUNTS))
    assert metrics.silhouette(result, X, sample_weight=COUNTS).mean == pytest.approx(want)


def test_plots_and_the_report_count_the_weights():
    x, counts = X[:, 0], 40 * COUNTS
    result = fit_select(x, 2, "E", sample_weight=counts)
    heights, _, _ = plot.density(result, x, sample_weight=counts, ax=Figure().add_subplot()).patches[0].get_data()
    assert_allclose(heights, np.histogram(x.repeat(counts), len(heights), density=True)[0])
    assert f">{result.sizes[0]:,}<" in plot.report(result, x, sample_weight=counts)
