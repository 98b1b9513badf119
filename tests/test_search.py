"""The default search: better optima than mclust's, the truth on simulated data, and an honest summary."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import adjusted_rand_score

import torchgmm
from benchmarks import truth as simulated
from tests.oracles import clusters, log_likelihood
from torchgmm import fit_select
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.search import partitions
from torchgmm.search.candidates import Candidates

TABLES = ["iris", "wine", "faithful", "banknote", "crabs", "ex41", "acidity", "gvhd_pos", "usarrests", "ukm"]


def test_optima_beat_mclusts_default_table(shared):
    gains = []
    for name in TABLES:
        reference = shared.reference("default_bic")[name]
        theirs = np.array(reference["bic"], float)
        ours = fit_select(shared.table(name)[0], models="all").bic_table(sign="mclust")[reference["models"]].to_numpy()
        assert np.nanmax(ours) > np.nanmax(theirs) - 0.05, name
        gains.append((ours - theirs)[np.isfinite(ours - theirs)])
    gains = np.concatenate(gains)
    assert (gains > 1).mean() >= 0.5
    assert (gains < -1).mean() <= 0.02


def test_the_search_finds_the_optimum_that_mclusts_default_misses(shared):
    result = fit_select(shared.table("ukm")[0], 4, "EEE")
    assert -result.rows[0]["bic"] > 151.55


@pytest.mark.parametrize(
    ("case", "models", "expected"),
    [
        (simulated.bands(600), "auto", "EEE"),
        (simulated.many(1500), ["EII", "VII", "VVV"], "EII"),
        (simulated.rare(40_000), ["EII", "VII", "EEE"], "EII"),
    ],
    ids=["parallel bands", "15 clusters", "0.05% of the rows"],
)
def test_the_truth_is_found(case, models, expected):
    x, truth, ks = case
    result = fit_select(x, ks or range(1, 7), models)
    assert (result.best.model, result.best.n_components) == (expected, truth.max() + 1)
    assert adjusted_rand_score(truth, result.labels) > 0.98
    assert min(result.sizes) == pytest.approx(np.bincount(truth).min(), rel=0.1)


@pytest.mark.parametrize(("n", "dtype"), [(200, "float64"), (30_000, "float64"), (30_000, "float32")])
def test_the_winner_is_converged_and_its_likelihood_exact(n, dtype):
    x = simulated.overlapping(n)[0].astype(dtype)
    result = fit_select(x, range(2, 6), ["EEE", "VVE", "VVV"])
    reported, best = result.rows[0]["log_likelihood"], result.best
    further = fit_select(x.astype(float), models=best.model, init=best, tol=1e-9)
    assert reported == pytest.approx(log_likelihood(best, x), abs=1e-6)
    assert np.diff(result.history).min() > -1e-8 and result.history[-1] == pytest.approx(reported, abs=1e-6)
    assert -1e-6 < further.rows[0]["log_likelihood"] - reported < 0.01


@pytest.mark.parametrize("seed", range(4))
def test_one_gaussian_is_one_cluster_under_its_simplest_name(seed):
    rng = np.random.default_rng(seed)
    best = fit_select(rng.standard_normal((200, 3)) @ np.triu(np.ones((3, 3))), range(1, 5)).best
    assert (best.model, best.n_components) == ("EEE", 1)


@pytest.mark.parametrize("seed", range(4))
def test_a_single_requested_cell_is_never_refused_as_degenerate(seed):
    x = np.random.default_rng(seed).standard_normal((300, 2))
    result = fit_select(x, 2, "VVV")
    assert result.rows[0]["status"] == "ok"
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-6)


def test_starts_are_counted_and_a_lone_best_is_reported(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 2)) + 9 * (np.arange(300) % 3)[:, None]
    clear = fit_select(x, range(1, 5), "VVV")
    assert clear.winner.n_starts >= clear.winner.n_best_starts > 2
    assert "only once" not in clear.summary()
    clear.winner.n_best_starts = 1
    clear.save(tmp_path / "result")
    assert f"only once in {clear.winner.n_starts} starts" in torchgmm.load(tmp_path / "result").summary()
    single = fit_select(x, 3, "VVV", init="kmeans++")
    assert (single.winner.n_starts, single.winner.n_best_starts) == (1, 1)
    assert "only once" not in single.summary()


def test_the_search_goes_on_while_one_start_leads(monkeypatch):
    def fits():
        tables = (np.random.default_rng(seed).normal(size=(200, 10)) for seed in range(3, 6))
        return np.array([fit_select(x, 4, "VII").winner.log_likelihood for x in tables])

    further = fits()
    monkeypatch.setattr("torchgmm.search.config.CONFIRMING_ROUNDS", 0)
    assert (gains := further - fits()).min() > -1e-6
    assert gains.max() > 1


def test_a_cell_whose_winner_collapses_falls_back_on_a_steady_fit(monkeypatch):
    tables = [clusters(40, 3, 2, seed=seed)[0] for seed in range(5)]
    results = [fit_select(x) for x in tables]
    monkeypatch.setattr(Candidates, "_use_fallbacks", lambda _: None)
    saved = 0
    for x, result in zip(tables, results, strict=True):
        without = {(row["model"], row["n_components"]) for row in fit_select(x).trusted_rows}
        for row in result.trusted_rows:
            if (key := (row["model"], row["n_components"])) not in without:
                assert row["log_likelihood"] == pytest.approx(log_likelihood(result[key], x), abs=1e-6)
                saved += 1
    assert saved >= 3


@pytest.mark.parametrize("seed", range(3))
def test_one_kmeans_start_misses_none_of_many_distant_clusters(seed):
    x, truth = clusters(1500, 30, 25, spread=18, seed=seed, stretch=0)
    assert adjusted_rand_score(truth, fit_select(x, 25, "EII", init="kmeans++", max_iter=1).labels) == 1


def test_quantiles_of_weighted_rows_are_those_of_repeated_rows():
    x, weight = np.random.default_rng(0).normal(size=60), np.tile([1.0, 2, 3], 20)
    [labels] = partitions.quantiles(torch.tensor(x)[:, None], torch.tensor(weight), [4])
    edges = np.quantile(x.repeat(weight.astype(int)), [0.25, 0.5, 0.75])
    clear = ~np.isin(x, edges)
    assert (labels.numpy() == np.searchsorted(edges, x))[clear].all()


def test_a_cluster_of_ten_rows_in_a_thousand():
    x = np.random.default_rng(0).standard_normal((1000, 2))
    x[:10] = x[:10] * 0.3 + 7
    assert fit_select(x, range(1, 5)).sizes == [990, 10]


def test_raw_digits_pixels():
    x, truth = load_digits(return_X_y=True)
    result = fit_select(x)
    assert result.best.model == "AkjBkQkD" and "subspace models were fitted" in result.summary()
    assert 9 <= result.best.n_components <= 20
    assert adjusted_rand_score(truth, result.labels) >= 0.70


@pytest.mark.parametrize("criterion", ["bic", "icl", "aic"])
def test_the_table_is_ranked_by_the_criterion(criterion):
    result = fit_select(clusters(200, 2, 3, spread=3)[0], range(1, 5), criterion=criterion)
    assert (np.diff([row[criterion] for row in result.trusted_rows]) > -1e-6).all()
    assert (result.best.model, result.best.n_components) == tuple(result.table.iloc[0, :2])


def test_the_summary_names_an_edge_a_close_call_and_cells_without_a_fit():
    x = load_iris().data
    assert "K = 2 is at the edge of the range" in fit_select(x, [1, 2]).summary()
    summary = fit_select(x, [1, 2, 3, 40], "VEV", reg_covar=0).summary()
    assert "A close call: VEV with K = 3" in summary and "1 of 4 cells have no fit" in summary
    assert "edge" not in summary


def test_a_long_run_can_show_progress(capsys):
    fit_select(load_iris().data, 2, progress=True)
    assert "Fitting" in capsys.readouterr().err
    fit_select(load_iris().data, 2)
    assert capsys.readouterr().err == ""


def test_cells_far_behind_on_a_sample_are_not_run_on_all_rows_but_are_scored_there():
    x, labels = clusters(60_000, 8, 3, seed=2)
    result = fit_select(x, range(1, 4), ["EII", "VVI", "VVV"])
    assert result.best.n_components == 3 and adjusted_rand_score(labels, result.labels) > 0.9
    carried = [row for row in result.rows if row["n_iter"] == 1 and row["n_components"] > 1]
    assert carried
    for row in carried:
        gmm = result[row["model"], row["n_components"]]
        assert row["log_likelihood"] == pytest.approx(log_likelihood(gmm, x), abs=1e-4)
        gain = fit_select(x, models=gmm.model, init=gmm, tol=0.1).winner.log_likelihood - row["log_likelihood"]
        assert gain < 0.05 * (row["bic"] - result.rows[0]["bic"]) / 2


def test_a_cell_that_wins_because_the_leaders_degenerate_on_all_rows_is_run_there(monkeypatch):
    x, handicaps = clusters(60_000, 8, 3, seed=2)[0], Gaussian.handicaps

    def degenerate_above_two(self, source, fits, final=True):
        return handicaps(self, source, fits, final) + 1e7 * (fits.layout.sizes > 2) * (source.n_rows == len(x))

    monkeypatch.setattr(Gaussian, "handicaps", degenerate_above_two)
    result = fit_select(x, range(1, 4), "EII")
    assert result.best.n_components == 2
    assert fit_select(x, models=result.best.model, init=result.best).rows[0]["bic"] > result.rows[0]["bic"] - 0.02


def test_many_stretched_clusters_are_not_cut_into_round_slices():
    rng, k, d = np.random.default_rng(0), 25, 6
    labels, x = rng.integers(k, size=1500), rng.normal(size=(1500, d))
    for c in range(k):
        axes = np.exp(0.8 * rng.normal(size=d))[:, None] * np.linalg.qr(rng.normal(size=(d, d)))[0]
        x[labels == c] = x[labels == c] @ axes + 8 * rng.normal(size=d)
    result = fit_select(x)
    assert abs(result.best.n_components - k) <= 1 and adjusted_rand_score(labels, result.labels) > 0.97


@pytest.mark.parametrize("seed", [0, 1])
def test_k_grows_although_the_first_winner_is_not_at_the_edge(seed):
    labels = np.arange(640) % 16
    x = 6 * np.c_[labels // 4, labels % 4] + np.random.default_rng(seed).normal(size=(640, 2))
    assert fit_select(x, range(1, 10), "all").best.n_components < 9
    assert fit_select(x).best.n_components == 16


def test_many_small_clusters_are_found_although_few_components_win_at_first():
    rng = np.random.default_rng(55)
    labels, x = rng.integers(30, size=900), rng.normal(size=(900, 20))
    x = (x + 2 * rng.normal(size=(30, 20))[labels]) * np.logspace(0, 3, 20)
    assert fit_select(x, range(1, 10), ["EEI", "VVV"]).best.n_components < 6
    result = fit_select(x, models=["EEI", "VVV"])
    assert result.best.n_components == 30 and adjusted_rand_score(labels, result.labels) > 0.98
