import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.metrics import confusion_matrix

from tests.oracles import MODELS
from torchgmm import GaussianMixture, fit_select
from torchgmm.assess import bootstrap
from torchgmm.metrics import stability


def blobs(n=300, gap=12.0, seed=0):
    rng = np.random.default_rng(seed)
    groups = rng.choice(2, n, p=[0.65, 0.35])
    return rng.normal(size=(n, 3)) * [1, 2, 0.5] + gap * groups[:, None] * [1, 0.5, 0] + [100, 0, -5], groups


def resamples(n, count, seed=0):
    """How often each row is drawn in each of the resamples that `stability` makes from this seed."""
    rng = np.random.default_rng([seed, int.from_bytes(b"torchgmm")])
    return [np.bincount(rows, minlength=n) for rows in rng.integers(n, size=(count, n))]


@pytest.mark.parametrize("seed", range(3))
def test_separated_clusters_are_stable_and_an_arbitrary_split_is_not(seed):
    x, groups = blobs(seed=seed)
    assert stability(fit_select(x, 2, "VVV", init=groups), x, 50).jaccard.min() > 0.99
    x = np.random.default_rng(seed).normal(size=(300, 2))
    halves = fit_select(x, 2, "EII", "cem", init="kmeans++", equal_weights=True)
    assert stability(halves, x, 50).jaccard.mean() < 0.85
    # With free weights EM tends to peel off a few outlying rows, and the bulk that is left does recur.
    assert stability(fit_select(x, 3, "EII", init="kmeans++"), x, 50).jaccard.min() < 0.75


def test_an_arbitrary_split_of_wide_data_is_unstable():
    x = np.random.default_rng(1).normal(size=(300, 384))
    result = fit_select(x, 2, "EII", init="kmeans++")
    assert stability(result, x, 8).jaccard.mean() < 0.6 < stability(result, x, 8, restarts=0).jaccard.mean()


def test_standard_errors_match_the_spread_over_fresh_samples():
    fresh = [blobs(500, 3.5, seed) for seed in range(80)]
    fits = [fit_select(x, 2, "EEE", init=groups).best for x, groups in fresh]
    found = [stability(gmm, x, 100) for gmm, (x, _) in zip(fits[:4], fresh, strict=False)]
    for name in ("weights", "means", "covariances"):
        spread = np.std([getattr(gmm, name).numpy() for gmm in fits], 0, ddof=1)
        assert_allclose(np.mean([one.standard_error(name) for one in found], 0), spread, rtol=0.25)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {}) for model in MODELS),
        ("AkjBkQkDk", {"dims": [1, 1]}),
        ("EII", {"standardize": True}),
        ("VVV", {"reduce": 2}),
        ("VEV", {"equal_weights": True}),
    ],
)
def test_a_refit_is_the_fit_to_its_resample(model, options):
    x, groups = blobs(gap=6)
    gmm = fit_select(x, 2, model, init=groups, **options).best
    found = stability(gmm, x, 2)
    # The preprocessing is held, so the oracle gets its output.
    rows = gmm.transform.apply(torch.tensor(x), gmm.means.dtype).numpy()
    unit = gmm.transform.scale.numpy()[: rows.shape[1]]
    plain = {name: value for name, value in options.items() if name not in ("standardize", "reduce")}
    weight = resamples(300, 2)[1]
    want = fit_select(np.repeat(rows, weight, 0), 2, model, init=np.repeat(gmm.predict(x), weight), **plain).best
    assert_allclose(found.draws("weights")[1], want.weights, atol=2e-3)
    assert_allclose(found.draws("covariances")[1], want.covariances.numpy() * np.outer(unit, unit), 0.01, 0.01)
    assert_allclose(found.draws("variances"), found.draws("covariances").diagonal(0, 2, 3))


def jaccard(labels, others, weight):
    shared = confusion_matrix(labels, others, sample_weight=weight)
    return (shared / (shared.sum(0) + shared.sum(1)[:, None] - shared)).max(1)


def test_jaccard_is_that_of_the_refits_on_their_resamples():
    x, groups = blobs(gap=2.5)
    result = fit_select(x, 2, "VVV", init=groups)
    found = stability(result, x, 10)
    refits = map(GaussianMixture.from_parameters, *map(found.draws, ("weights", "means", "covariances")))
    want = [jaccard(result.labels, gmm.predict(x), w) for gmm, w in zip(refits, resamples(300, 10), strict=True)]
    assert_allclose(found.jaccard, np.mean(want, 0))


def test_kmeans_is_as_unstable_as_under_scikit_learns_fresh_starts():
    x = np.random.default_rng(0).normal(size=(300, 2))
    result = fit_select(x, 2, "EII", "cem", equal_weights=True)
    peer = KMeans(2, n_init=5, random_state=0)
    want = np.mean([jaccard(result.labels, peer.fit(x, sample_weight=w).labels_, w) for w in resamples(300, 40)], 0)
    found = stability(result, x, 40).jaccard
    assert_allclose(found, want, atol=0.05)
    assert_array_equal(stability(result.best, x, 40, method="cem").jaccard, found)


@pytest.mark.parametrize("model", ["VVI", "VVE", "VVV", "AkjBkQkD"])
def test_fresh_starts_keep_the_components_in_order(model):
    x, groups = blobs(gap=7)
    result = fit_select(x, 2, model, "cem", init=groups)
    assert abs(stability(result, x, 20).draws("means") - result.best.means.numpy()).max() < 1


def test_slices_do_not_change_the_answer(monkeypatch):
    x, groups = blobs(gap=4)
    gmm = GaussianMixture.from_labels(x, groups)
    whole = stability(gmm, x, 12, seed=3)
    monkeypatch.setattr(bootstrap, "working_budget", lambda device: 110_000)
    assert_allclose(stability(gmm, x, 12, seed=3).draws("means"), whole.draws("means"))
    assert not np.allclose(stability(gmm, x, 12, seed=4).draws("means"), whole.draws("means"))


def test_a_regularized_winner_is_refitted_with_floors():
    rng = np.random.default_rng(0)
    x = np.r_[np.zeros(60), 1, 1, rng.integers(4, 12, 100)]
    result = fit_select(x, 2, "V")
    assert result.winner.floor
    assert stability(result, x, 40).n_failed == 0


def test_weights_are_frequencies_and_the_summary_names_its_columns():
    x = pd.DataFrame(blobs()[0], columns=list("abc"))
    weight = 8 * (np.arange(300) % 2)
    found = stability(fit_select(x, 1, "VVV", sample_weight=weight), x, 400, sample_weight=weight)
    means = found.summary(0.9).query("parameter == 'mean'")
    error = x[1::2].std().to_numpy() / np.sqrt(1200)
    assert_array_equal(means["column"], ["a", "b", "c"])
    assert_allclose(means["estimate"], x[1::2].mean())
    assert_allclose(means["se"], error, rtol=0.12)
    assert_allclose(means["upper"] - means["lower"], 2 * 1.645 * error, rtol=0.15)


@pytest.mark.parametrize("weight", [None, np.full(300, 2)])
def test_resamples_owe_nothing_to_data_simulated_from_the_same_seed(weight):
    groups = np.random.default_rng(0).random(300) < 0.5
    x = np.random.default_rng(1).normal(size=300) + 20 * groups
    found = stability(GaussianMixture.from_labels(x, groups), x, 2, sample_weight=weight, seed=0)
    assert_allclose(found.draws("weights")[:, 1], groups.mean(), atol=0.09)


def test_missing_cells_widen_the_errors_of_their_own_column():
    x, groups = blobs(600)
    gappy = x.copy()
    gappy[np.arange(600) % 4 > 0, 2] = np.nan
    whole, found = (stability(fit_select(rows, 2, "VVV", init=groups), rows, 100) for rows in (x, gappy))
    assert found.jaccard.min() > 0.99
    assert_allclose(found.standard_error("means") / whole.standard_error("means"), [[1, 1, 2]] * 2, rtol=0.3)


def test_collapsed_refits_are_counted():
    x, groups = blobs(60)
    keep = (groups == 0) | (groups.cumsum() <= 6)
    found = stability(GaussianMixture.from_labels(x[keep], groups[keep]), x[keep], 50)
    assert found.n_failed > 0 and found.n_failed + found.n_refits == 50
    assert np.isfinite(found.standard_error("covariances")).all()
    assert "collapsed" in repr(found)


def test_bad_input():
    x, groups = blobs()
    gmm = GaussianMixture.from_labels(x, groups)
    for call, message in [
        (lambda: stability(gmm, [x[:100], x[100:]]), "stream"),
        (lambda: stability(gmm, x, 1), "n_refits"),
        (lambda: stability(gmm, x, method="vi"), "method"),
        (lambda: stability(gmm, x[:3], 5), "collapsed"),
        (lambda: stability(gmm, x, 5).interval("means", 95), "level"),
        (lambda: stability(gmm, x, 5).draws("mu"), "means"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
