"""`fit_many` against the same fits made one at a time, and against SciPy's densities."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn.mixture import GaussianMixture

import torchgmm
from tests import oracles
from tests.test_families import Poisson
from torchgmm import fit_many, fit_select
from torchgmm.many import fitting, reading

RNG = np.random.default_rng(0)
PLAIN, LABELS = zip(*(oracles.clusters(n, 3, 2, 8, seed) for seed, n in enumerate((70, 90, 128))), strict=True)
TABLES = [x * 100.0**i + i for i, x in enumerate(PLAIN)]
HOLES = [np.where(RNG.random(x.shape) < 0.2, np.nan, x) for x in TABLES]
WEIGHTS = [RNG.random(70) + 0.1, RNG.integers(4, size=90), np.ones(128)]
ITEMS = [RNG.binomial(2, np.array([0.2, 0.75])[z][:, None], (len(z), 5)) for z in LABELS]
MIXED = [np.c_[x, items[:, :2]] for x, items in zip(HOLES, ITEMS, strict=True)]
# One cluster of each sits on a single value of its first column.
TIED = [np.c_[x[:, 0].round() * z, x[:, 1:]] * 3.0**i for i, (x, z) in enumerate(zip(PLAIN, LABELS, strict=True))]


@pytest.fixture
def batched(monkeypatch):
    """No data set may be left to fit_select, which is the oracle."""
    monkeypatch.setattr(fitting, "fit_select", None)


def alone(tables, place, *arguments, **options):
    own = {name: value[place] if isinstance(value, list | tuple) else value for name, value in options.items()}
    return fit_select(tables[place], *arguments, **own)


def by_cell(result):
    return result.table.set_index(["model", "n_components"]).sort_index()


@pytest.mark.parametrize(
    ("tables", "models", "options"),
    [
        (TABLES, "all", {}),
        (TABLES, ["VII", "EVI"], {"method": "cem", "equal_weights": True}),
        (TABLES, "VEV", {"reg_covar": 0.1, "standardize": True}),
        (TIED, ["VVI", "VVV", "EEE"], {}),
        (HOLES, "all", {"sample_weight": WEIGHTS}),
        (HOLES, ["VVI+t", "EEI+noise"], {}),
        (TABLES, ["VVE+t", "VEV+noise"], {}),
        (HOLES, ["VVV+t+noise"], {"sample_weight": WEIGHTS}),
        (ITEMS, "LCA", {"sample_weight": WEIGHTS}),
        (MIXED, ["VVV", "EEI+t"], {"column_types": {3: "nominal", 4: "ordinal"}}),
        (ITEMS, Poisson(), {}),
    ],
)
def test_each_fit_equals_the_same_fit_alone_from_the_same_start(tables, models, options, batched):
    options = options | {"init": LABELS, "tol": 0, "max_iter": 4}
    many = fit_many(tables, None, models, **options)
    scores = many.log_prob([x[:9] for x in tables])
    for i, x in enumerate(tables):
        want = alone(tables, i, None, models, **options)
        pd.testing.assert_frame_equal(by_cell(many[i]), by_cell(want), rtol=1e-8)
        pd.testing.assert_series_equal(many.table.loc[i], want.table.loc[0], check_names=False, rtol=1e-8)
        assert_array_equal(many.labels[i], want.labels)
        assert_allclose(scores[i], want.best.log_prob(x[:9]), rtol=1e-7, atol=1e-9)


def test_one_column_fits_are_scikit_learns_and_score_as_scipy_does(batched):
    x = np.stack([oracles.clusters(400, 1, 1, seed=seed)[0] for seed in range(4)])
    x[1:, :150] += 9 * x[1:].std(1, keepdims=True)
    many = fit_many(torch.tensor(x), [1, 2, 3], "V")
    assert many.table.n_components.tolist() == [1, 2, 2, 2]
    scores = many.log_prob(torch.tensor(x[:, :7]))
    for i, k in enumerate(many.table.n_components):
        peer, gmm = GaussianMixture(k, tol=1e-9, reg_covar=0, random_state=0).fit(x[i]), many[i].best
        assert many.table.bic[i] == pytest.approx(peer.bic(x[i]), abs=0.01)
        assert_allclose(scores[i], logsumexp(oracles.log_joint(gmm.weights, gmm.means, gmm.covariances, x[i, :7]), 1))
        assert torch.equal(many.labels[i], many[i].labels)


@pytest.mark.parametrize(
    ("tables", "winners"),
    [
        ([np.exp(RNG.normal(size=(100, 2))) for _ in range(2)], "+log"),
        ([RNG.standard_t(2.5, (300, 1)) for _ in range(2)], "+t"),
        ([np.r_[RNG.normal(size=170), RNG.uniform(-25, 25, 30)] for _ in range(2)], "+noise"),
        ([RNG.random((300, 6)) < 1 / (1 + np.exp(-1.5 * RNG.normal(size=(300, 1)))) for _ in range(2)], "trait"),
        ([RNG.normal(1, 1 + i, 200).clip(0) for i in range(2)], "E"),  # censored
    ],
)
def test_the_default_choice_is_fit_selects(tables, winners, batched):
    many = fit_many(tables, [1, 2])
    for i, x in enumerate(tables):
        want = fit_select(x, [1, 2])
        assert many.table.model[i] == many[i].best.model == want.best.model and want.best.model.endswith(winners)
        assert many.table.bic[i] < want.table.bic[0] + 0.05
        assert_allclose(many.log_prob(tables)[i], many[i].best.log_prob(x), rtol=1e-6)


def test_a_lone_k_finds_a_rare_cluster_and_a_wide_one(batched):
    z, rare = np.random.default_rng(2).normal(size=300), np.arange(300) < 8
    x = np.stack([np.where(rare, z / 4 + 4, z), z * np.where(np.arange(300) < 100, 4, 1)])
    assert_allclose(fit_many(x, 2, "V").table.bic, [fit_select(own, 2, "V").table.bic[0] for own in x], atol=0.02)


def test_a_bad_data_set_gets_a_status_and_spoils_no_other():
    x = TABLES[0]
    bad = [np.r_[x, [[np.inf, 0, 0]]], x * np.nan, x[:1], x[:0], np.ones_like(x), np.r_[x, [[-9999, 0, 0]]], None]
    good, many = fit_many(TABLES, [1, 2], "VVV"), fit_many([*bad, *TABLES], [1, 2], "VVV")
    assert_allclose(many.table.bic[len(bad) :], good.table.bic, rtol=1e-9)
    for i, cause in enumerate(["infinity", "missing", "one row", "no rows", "constant", "-9999", "NoneType"]):
        assert cause in many.table.status[i] and np.isnan(many.table.bic[i]) and (many.labels[i] == -1).all()
        with pytest.raises(ValueError, match=cause):
            many[i]
    assert pickle.loads(pickle.dumps(many))[-1].rows == many[-1].rows
    assert np.isnan(many.log_prob(np.zeros((10, 2, 3)))).all(1).tolist() == [True] * 7 + [False] * 3
    with pytest.raises(ValueError, match=r"No data set can be fitted.*infinity"):
        fit_many(bad)


def test_a_data_set_that_a_model_cannot_take_spoils_no_other():
    logs = fit_many([np.exp(PLAIN[0]), PLAIN[1], np.exp(PLAIN[2])], 2, "VVV+log").table.status
    assert logs[0] == logs[2] == "ok" and "positive" in logs[1]
    counts = fit_many([ITEMS[0], -1 - ITEMS[1], ITEMS[2]], 2, Poisson()).table
    assert counts.bic.isna().tolist() == [False, True, False]


def test_groups_name_the_data_sets(tmp_path):
    frame = pd.DataFrame(np.concatenate(TABLES), columns=list("abc")).assign(site=np.repeat(list("zxy"), [70, 90, 128]))
    frame = frame.sample(frac=1, random_state=0)
    frame.loc[frame.site == "y", "c"] = 1.0  # which leaves that column out of this group alone
    many = fit_many(frame, 2, "VVV", "site", sample_weight=(weight := 1 + np.arange(len(frame)) % 2))
    assert many.table.index.tolist() == list("xyz") and many[0] is many["x"] and len(list(many)) == 3
    for site in "xyz":
        own = (frame.site == site).to_numpy()
        want = fit_select(frame[own].drop(columns="site"), 2, "VVV", sample_weight=weight[own])
        assert many.table.bic[site] == pytest.approx(want.table.bic[0], abs=0.01)
        assert_array_equal(many.labels[site], want.labels)
        assert many[site].best.columns == want.best.columns
    many["x"].save(tmp_path / "x")
    assert torchgmm.load(tmp_path / "x").rows == many["x"].rows
    numbered = fit_many(frame[list("ab")].to_numpy(), 1, "VVV", frame.site.map({"x": 1, "y": 2, "z": 30}))
    assert len(numbered.labels[30]) == 70
    with pytest.raises(KeyError, match="no data set 0"):
        numbered[0]


def test_a_small_memory_budget_changes_nothing(monkeypatch, batched):
    whole = fit_many(TABLES, [1, 2], "VEV").table.bic
    monkeypatch.setattr(reading, "working_budget", lambda device: 1)
    assert_allclose(fit_many(TABLES, [1, 2], "VEV").table.bic, whole, atol=1e-3)


def test_options_that_rule_out_a_batch_still_work():
    many = fit_many(TABLES[:2], 2, "EEE", reduce=2, labels=LABELS[:2])
    assert many[1].rows == fit_select(TABLES[1], 2, "EEE", reduce=2, labels=LABELS[1]).rows
    assert_allclose(many.log_prob(TABLES[:2])[1], many[1].best.log_prob(TABLES[1]))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (pd.DataFrame(TABLES[0]), {}, "one table with groups="),
        ([], {}, "no data sets"),
        (TABLES[0], {"groups": [0, 1]}, "a group for each row"),
        (TABLES[0], {"groups": "site"}, "no column of x"),
        (TABLES[0], {"groups": [np.nan] * 70}, "missing at row 0"),
        (TABLES, {"sample_weight": WEIGHTS[0]}, "70 entries for 3 data sets"),
        (TABLES, {"models": "XYZ"}, "Unknown model"),
    ],
)
def test_bad_calls_say_what_to_do(x, options, message):
    with pytest.raises(ValueError, match=message):
        fit_many(x, **options)


def test_a_row_with_nothing_observed_is_not_the_likeliest():
    many, new = fit_many(PLAIN, 1, "EII"), np.stack([x[:2] for x in PLAIN])
    new[:, 0] = np.nan
    assert_allclose(many.log_prob(new), [own.best.log_prob(rows) for own, rows in zip(many, new, strict=True)])
    assert np.isneginf(many.log_prob(new)[:, 0]).all()
