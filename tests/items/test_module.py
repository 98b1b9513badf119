"""The fitted module of a table with discrete columns, and its files."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.special import logsumexp, softmax

import torchgmm
from tests.items.cases import TYPES, customers, likert, log_joint, one_scale
from torchgmm import fit_select

X = customers()[0]
HOLES = customers(80, seed=1, holes=0.3)[0].dropna(how="all")


@pytest.fixture(scope="module")
def result():
    return fit_select(X, [1, 2], ["VVI", "EEE", "VVV+log"], column_types=TYPES)


def test_it_says_which_column_got_which_type(result):
    gmm = result.best
    assert gmm.column_types == {"age": "continuous", "spend": "continuous"} | TYPES and gmm.columns == list(X)
    assert "Continuous: age, spend\nNominal: plan, member\nOrdinal: rating" in result.summary()
    assert list(gmm.probabilities["plan"]) == ["basic", "plus", "pro"] and list(gmm.probabilities["member"]) == [
        False,
        True,
    ]
    assert_allclose(gmm.probabilities["member"][True], [0.15, 0.85], atol=0.07)
    assert_allclose(gmm.means[:, 0], [40, 52], atol=1.2)


def test_scores_are_their_definitions_in_any_kind_of_table(result):
    gmm, wanted = result.best, log_joint(result.best, HOLES)
    assert_allclose(gmm(HOLES), wanted)
    assert_allclose(gmm.uncertainty(HOLES), 1 - softmax(wanted, 1).max(1), atol=1e-12)
    spelt = HOLES.assign(member=HOLES.member.map({True: "True", False: "False"}), rating=HOLES.rating.astype("string"))
    for rows in HOLES.iloc[:, ::-1].assign(note="x"), [HOLES[:7], HOLES[7:]], HOLES.astype({"plan": "category"}), spelt:
        assert_allclose(gmm.predict_proba(rows), softmax(wanted, 1))
    assert gmm.predict(X[:0]).shape == (0,)
    with pytest.raises(ValueError, match="as a data frame"):
        gmm.predict(np.ones((3, 5)))


def test_an_unseen_level_says_nothing_of_the_cluster_and_is_no_inlier(result):
    gmm, new, blank = result.best, X[:9].assign(plan="gold", rating=17), X[:9].assign(plan=None, rating=np.nan)
    assert_allclose(gmm.predict_proba(new), gmm.predict_proba(blank))
    assert_allclose(gmm.log_prob(new), gmm.log_prob(blank) + 2 * np.log(1e-12))
    empty = X[:1].mask(np.ones((1, 5), bool))
    assert gmm.log_prob(empty)[0] == -np.inf and np.allclose(gmm.predict_proba(empty)[0], gmm.weights)


def test_a_row_that_every_class_rules_out_still_gets_one():
    gmm = fit_select(np.repeat([[0, 0, 0], [1, 1, 1]], 20, 0), 2, "LCA").best
    rows = torch.tensor([[0, 0, 1], [1, 0, 1]])
    assert gmm.predict(rows).tolist() == gmm.predict(rows[:, :1].expand(-1, 3)).tolist()
    assert gmm.log_prob(rows.float().expand(4, 2, 3)).isfinite().sum() == 8


def test_imputed_cells_are_posterior_means_and_likeliest_levels(result):
    gmm, holes = result["VVI", 2], HOLES.astype({"plan": "category"})
    filled, posterior = gmm.impute(holes), softmax(log_joint(gmm, HOLES), 1)
    assert filled.dtypes.equals(holes.dtypes) and filled.mask(holes.isna()).astype(str).equals(holes.astype(str))
    assert_allclose(filled.age, holes.age.where(holes.age.notna(), posterior @ gmm.means[:, 0].numpy()))
    for name, table in gmm.probabilities.items():
        likeliest = table.columns[(posterior @ table.to_numpy()).argmax(1)]
        assert (filled[name].to_numpy() == likeliest)[holes[name].isna()].all()


def test_imputed_intervals_are_the_column_s_own():
    x = X.assign(age=pd.cut(X.age, 3).mask(X.index < 5))
    filled = fit_select(x, 1, "VVI").best.impute(x)
    assert filled.dtypes.equals(x.dtypes) and not filled.age.hasnans


def test_polars_frames_are_fitted_scored_and_imputed(result):
    polars = pytest.importorskip("polars")
    holes = polars.from_pandas(HOLES).with_columns(polars.col("plan").cast(polars.Enum(["basic", "plus", "pro"])))
    assert_allclose(result.best.log_prob(holes), result.best.log_prob(HOLES))
    filled = result.best.impute(holes)
    assert filled.schema == holes.schema and filled["plan"].to_list() == result.best.impute(HOLES).plan.tolist()
    found = fit_select(polars.from_pandas(X), 2, "EEE", column_types=TYPES).best
    assert_allclose(found.log_prob(X), result["EEE", 2].log_prob(X), atol=0.01)


def test_samples_have_the_fitted_shares_and_moments(result):
    gmm = result.best
    rows, clusters = gmm.sample(20_000, seed=0)
    assert rows.equals(gmm.sample(20_000, seed=0)[0]) and rows.rating.cat.ordered and len(gmm.sample(0)[0]) == 0
    for name, table in gmm.probabilities.items():
        assert_allclose(pd.crosstab(clusters.numpy(), rows[name], normalize="index"), table, atol=0.02)
    assert_allclose(rows.groupby(clusters.numpy())[["age", "spend"]].mean(), gmm.means, rtol=0.01)
    assert (gmm.predict(rows) == clusters.numpy()).mean() > 0.9


def test_a_trait_s_samples_are_correlated_as_its_rows_were():
    x, _ = one_scale(1000, 4)
    rows, clusters = fit_select(x, models="trait").best.sample(20_000, seed=0)
    assert not clusters.any() and np.allclose(np.corrcoef(rows.T), np.corrcoef(x.T), atol=0.06)


@pytest.mark.parametrize("table", ["customers", "likert"])
def test_files_and_copies_score_alike(result, table, tmp_path):
    x = HOLES if table == "customers" else likert(100)[0]
    result = result if table == "customers" else fit_select(x, [1, 2], ["LCA", "trait"], missing=9)
    result.save(tmp_path / "result")
    for loaded in torchgmm.load(tmp_path / "result"), pickle.loads(pickle.dumps(result)):
        assert loaded.summary() == result.summary() and loaded.table.equals(result.table)
        for row in result.rows:
            key = row["model"], row["n_components"]
            result[key].save(tmp_path / "mixture")
            for gmm in loaded[key], torchgmm.load(tmp_path / "mixture"), copy.deepcopy(result[key]):
                assert_allclose(gmm(x), result[key](x))
                assert gmm.column_types == result.best.column_types


def test_impossible_probabilities_and_other_levels_are_refused(result, tmp_path):
    for saved in result, result.best:
        saved.save(tmp_path / "good")
        with safe_open(tmp_path / "good", "pt") as file:
            tensors = {key: file.get_tensor(key) + ("log_probability" in key) for key in file.keys()}  # noqa: SIM118
            metadata = {key: value for key, value in file.metadata().items() if key != "crc32"}
        assert metadata["version"] == "2" and len(json.loads(metadata["header"])["preprocessing"]["items"]) == 3
        save_file(tensors, tmp_path / "bad", metadata)
        with pytest.raises(ValueError, match="do not sum to 1"):
            torchgmm.load(tmp_path / "bad")
    other = fit_select(X.replace("pro", "premium"), 2, "EEE", column_types=TYPES).best
    with pytest.raises(RuntimeError, match="levels"):
        other.load_state_dict(result["EEE", 2].state_dict())


def test_the_threshold_is_an_order_statistic_of_complete_rows():
    x = customers(199)[0].assign(spend=lambda x: x.spend * (x.index % 3 > 0))
    gmm = torchgmm.fit_select(x[:100], 2, init="kmeans++").best
    assert gmm.threshold(x[100:]) == pytest.approx(np.sort(logsumexp(log_joint(gmm, x[100:]), 1))[4])
    with pytest.raises(ValueError, match=r"missing cell in plan.*complete rows"):
        gmm.threshold(x.assign(plan=x.plan.mask(x.index == 5)))
