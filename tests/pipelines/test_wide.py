import os
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import multivariate_normal
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score, silhouette_samples
from sklearn.preprocessing import normalize

from tests.pipelines.cases import X
from torchgmm import GaussianMixture, fit_select, load
from torchgmm.data.prepare import make_source
from torchgmm.search.wide.lumps import has_lumps
from torchgmm.search.wide.silhouettes import cosine_widths
from torchgmm.search.wide.units import units_differ

WIDE_MODELS = ["AkjBkQkD", "EII", "VII", "EEI", "VVI"]


def clusters(noise, rows=30, d=60, k=6, spread=1.5):
    """Separate clusters with few rows each, and noise that is not round."""
    rng = np.random.default_rng(0)
    truth = np.arange(rows * k) % k
    n, white = len(truth), rng.normal(size=(len(truth), d))
    noises = {
        "offset": white + rng.normal(size=(n, 1)),
        "three factors": white + rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)),
        "unequal scales": white * np.exp(0.7 * rng.normal(size=d)),
        "AR(1)": lfilter([0.19**0.5], [1, -0.9], white),
        "own factors": white + rng.normal(size=(n, 1)) * rng.normal(size=(k, d))[truth],
        "own volumes": (white + rng.normal(size=(n, 1))) * np.linspace(0.6, 1.6, k)[truth, None],
    }
    return spread * rng.normal(size=(k, d))[truth] + noises[noise], truth


def test_blobs_with_an_offset_per_row_are_not_merged():
    x, truth = make_blobs(600, 100, centers=6, random_state=1)
    x += np.random.default_rng(0).normal(size=(600, 1))
    result = fit_select(x)
    best = result.best
    assert (best.model, best.fit_spec.dims) == ("AjBQD", (1,) * 6)
    assert adjusted_rand_score(truth, result.labels) == 1
    parts = zip(best.weights.numpy(), best.means.numpy(), best.covariances.numpy(), strict=True)
    dense = np.logaddexp.reduce([np.log(w) + multivariate_normal(m, c).logpdf(x) for w, m, c in parts])
    assert result.rows[0]["log_likelihood"] == pytest.approx(dense.sum(), abs=1e-5)


@pytest.mark.parametrize(
    ("noise", "shape"),
    [
        ("offset", {"d": 768, "k": 3}),
        ("offset", {"k": 2}),
        ("offset", {"k": 1}),
        ("three factors", {}),
        ("three factors", {"d": 256}),
        ("unequal scales", {}),
        ("unequal scales", {"rows": 100}),
        ("AR(1)", {}),
        ("own factors", {}),
        ("own factors", {"spread": 8}),
        ("own volumes", {}),
    ],
)
def test_separate_clusters_are_found_whatever_their_noise(noise, shape):
    x, truth = clusters(noise, **shape)
    assert adjusted_rand_score(truth, fit_select(x, range(1, 10)).labels) == 1


def test_a_typo_gets_its_own_cluster_and_merges_no_others():
    x, truth = clusters("offset")
    x[0, 0], truth[0] = 1e4, -1
    assert adjusted_rand_score(truth, fit_select(x, range(1, 10)).labels) == 1


@pytest.mark.parametrize(
    "options", [{"method": "cem"}, {"init": "kmeans++"}, {"sample_weight": np.arange(180) % 5 > 0}]
)
def test_other_options_part_the_clusters_too(options):
    x, truth = clusters("offset")
    assert adjusted_rand_score(truth, fit_select(x, range(1, 8), **options).labels) == 1


@pytest.mark.parametrize("options", [{"dims": 4}, {"models": WIDE_MODELS}])
def test_no_model_is_added_to_named_models_or_sizes(options):
    assert set(fit_select(clusters("offset")[0], range(1, 8), **options).table.model) == set(WIDE_MODELS)


def test_no_k_is_added_to_those_asked_for():
    assert set(fit_select(clusters("offset")[0], [2, 9]).table.n_components) == {2, 9}


@pytest.mark.parametrize("noise", ["offset", "unequal scales"])
def test_units_do_not_matter_and_densities_stay_in_them(noise):
    x, truth = clusters(noise, rows=60, k=3)
    x *= 10 ** np.random.default_rng(1).uniform(-2, 2, 60)
    x[:, 3] = 1 if noise == "offset" else x[:, 3]
    x[0, 0] = np.nan
    result = fit_select(x)
    assert adjusted_rand_score(truth, result.labels) == 1 and "z-scores" in result.summary()
    assert result.rows[0]["log_likelihood"] == pytest.approx(result.best.log_prob(x).sum())


def test_only_measurements_are_taken_to_differ_in_units():
    rng = np.random.default_rng(0)
    falling = rng.normal(size=(200, 60)) / np.arange(1, 61)
    dead = rng.normal(size=(200, 60)) * np.where(np.arange(60) % 5, 1, 1e-9)
    counts = rng.poisson(rng.lognormal(-2, 2, 60), (200, 60)).astype(float)
    tables = rng.permutation(falling, axis=1), falling, dead, counts
    assert [units_differ(make_source(x, keep_columns=True)) for x in tables] == [True, False, False, False]


def test_diagonal_clusters_get_a_diagonal_model():
    rng, truth = np.random.default_rng(0), np.arange(300) % 3
    result = fit_select(rng.normal(size=(300, 51)) * rng.lognormal(0, 0.7, (3, 51))[truth] + 3 * np.eye(3, 51)[truth])
    assert result.best.model == "VVI" and adjusted_rand_score(truth, result.labels) == 1


def test_forty_wide_clusters_are_found():
    x, truth = clusters("own volumes", rows=12, k=40, spread=3)
    assert adjusted_rand_score(truth, fit_select(x).labels) == 1


def test_one_group_with_heavy_tails_stays_whole():
    rng = np.random.default_rng(0)
    assert fit_select(rng.normal(size=(300, 60)) / np.sqrt(rng.chisquare(5, (300, 1)) / 5)).best.n_components == 1


def test_gaussians_of_any_covariance_have_no_lumps_until_they_are_merged():
    x, truth = map(torch.tensor, clusters("own factors"))
    assert not has_lumps(x, truth) and has_lumps(x, truth // 3)


def test_the_cosine_silhouette_is_scikit_learns():
    x, truth = clusters("offset")
    truth[0] = 6
    ours = cosine_widths(torch.tensor(normalize(x)), torch.ones(len(x)).double(), torch.tensor(truth))
    assert ours.numpy() == pytest.approx(silhouette_samples(x, truth, metric="cosine"))


@pytest.mark.parametrize(("k", "rows"), [(10, 50), (40, 7)])
def test_intents_are_found_as_well_as_by_k_means_that_is_told_k(tmp_path, k, rows):
    if not (root := os.environ.get("TORCHGMM_SHARED")):
        pytest.skip("TORCHGMM_SHARED is not set")
    intents = np.load(Path(root) / "data" / "intents.npz")
    truth = np.unique(intents["y"], return_inverse=True)[1]
    chosen = np.concatenate([np.flatnonzero(truth == intent)[:rows] for intent in range(k)])
    x, truth = intents["x"][chosen].astype(np.float32), truth[chosen]
    result, theirs = fit_select(x), KMeans(k, n_init=3, random_state=0).fit_predict(x)
    assert adjusted_rand_score(truth, result.labels) > 0.85 * adjusted_rand_score(truth, theirs)
    assert result.summary().count("passed over") == 1 and "silhouette" in result.summary()
    result.save(tmp_path / "result")
    assert load(tmp_path / "result").summary() == result.summary()


def test_ways_to_write_a_digit_are_not_taken_for_separate_clusters():
    x, digits = load_digits(return_X_y=True)
    assert fit_select(x[digits < 2], range(1, 13)).best.model == "AkjBkQkD"


@pytest.mark.parametrize("rule", ["bic", "scree"])
def test_a_shared_subspace_gets_its_size_from_all_clusters_together(rule):
    x, truth = clusters("three factors", rows=10, d=200, k=12)
    assert GaussianMixture.from_labels(x, truth, "AjBQD", dims=rule).fit_spec.dims == (3,) * 12
    x, truth = clusters("three factors", rows=4, d=200, k=30)
    assert GaussianMixture.from_labels(x, truth, "ABQD", dims=rule).fit_spec.dims == (3,) * 30


def test_a_bare_call_finds_the_digits_in_their_pixels():
    x, digits = load_digits(return_X_y=True)
    result = fit_select(x)
    assert 9 <= result.best.n_components <= 20
    assert adjusted_rand_score(digits, result.labels) >= 0.70


def test_an_encoders_dead_output_is_left_out_and_named():
    x = np.c_[X, 1e-33 * np.random.default_rng(1).normal(size=len(X))].astype(np.float32)
    result = fit_select(x, 3, "VVI")
    assert list(result.left_out) == ["column 4"]
    assert result.table.bic[0] == pytest.approx(fit_select(x[:, :4], 3, "VVI").table.bic[0])
    assert fit_select(x, 3, "VVI", standardize=True).best.columns == [0, 1, 2, 3, 4]
