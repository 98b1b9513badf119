"""`torchgmm fit`, `compare` and `demo`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import torchgmm

QUICK = "fit blobs.csv --models EII,VVV --components 1-3"


def test_json_holds_the_fit(command, blobs):
    found = command(QUICK, "--json", "--labels", "kind").json
    assert (found["n_rows"], found["columns"], found["left_out"]) == (80, ["a", "b", "c"], {"id": "an id"})
    assert found["best"] == found["table"][0]
    assert (found["best"]["model"], found["best"]["n_components"], len(found["table"])) == ("EII", 2, 6)
    x = blobs[["a", "b", "c"]]
    single = next(row for row in found["table"] if (row["model"], row["n_components"]) == ("VVV", 1))
    assert single["log_likelihood"] == pytest.approx(multivariate_normal(x.mean(), x.cov(ddof=0)).logpdf(x).sum())
    assert [(row["model"], row["mismatch"]) for row in found["by_model"]] == [("EII", 0), ("VVV", 0)]


def test_suffixed_models_and_each_rows_chance_of_being_noise(command, blobs):
    blobs.loc[:3, ["a", "b", "c"]] = [[40, -30, 5], [-30, 9, 40], [0, 40, -30], [25, 25, -20]]
    blobs.to_csv("blobs.csv", index=False)
    out = command("fit blobs.csv --models EII,EII+noise --components 2 --labels kind --refits 0 --out run").out
    assert "Best by BIC: EII+noise" in out
    assert "noise_probability in assignments.csv" in out
    assert_array_equal(pd.read_csv("run/assignments.csv")["noise_probability"] > 0.5, np.arange(80) < 4)
    assert "noise_probability" in command("predict run blobs.csv").out


def test_outcomes_and_predictors_are_not_fitted(command, blobs):
    rng = np.random.default_rng(1)
    blobs = blobs.assign(age=rng.normal(40, 9, 80).round(1), sex=rng.choice(["f", "m", None], 80))
    blobs.to_csv("blobs.csv", index=False, sep=";", decimal=",", na_rep="NA")
    flags = "--outcomes Age,sex,kind --predictors age,sex --labels kind --fit-table --refits 20 --out run --json"
    found = command(f"{QUICK} {flags}").json
    assert found["columns"] == ["a", "b", "c"]
    assert [row["n_components"] for row in found["fit_table"]] == [1, 2, 3]
    means, by_kind = pd.read_csv("run/outcomes.csv"), blobs.groupby("kind")
    assert_allclose(means.query("outcome == 'age'")["mean"], by_kind["age"].mean())
    assert_allclose(means.query("level == 'm'")["mean"], by_kind["sex"].value_counts(normalize=True)[:, "m"])
    assert [row["covariate"] for row in found["predictors"]] == ["intercept", "age", "sex = m"]
    assert "sex = m" in Path("run/report.html").read_text("utf-8")
    assert command(f"{QUICK} --outcomes age --refits 0").refused("--refits")
    assert command(f"{QUICK} --outcomes height").refused("height")


def test_a_cell_without_a_fit_is_null_in_json(command, blobs):
    last = command("fit blobs.csv --models VVV --components 2,30 --reg-covar 0 --json").json["table"][-1]
    assert (last["n_components"], last["bic"]) == (30, None)
    assert last["status"] != "ok"


def test_the_output_says_what_was_left_out(command, blobs):
    out = command(QUICK).out
    assert "80 rows, 3 features (a, b, c)" in out
    assert "Left out: id (an id), kind (text)" in out


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--standardize --criterion icl", {"standardize": True, "criterion": "icl"}),
        ("--reduce 2 --equal-weights --device cpu", {"reduce": 2, "equal_weights": True}),
        ("--init random --seed 5 --max-iter 2 --tol 0", {"init": "random", "seed": 5, "max_iter": 2, "tol": 0}),
        ("--method cem --init kmeans++", {"method": "cem", "init": "kmeans++"}),
        ("--models AkjBkQkD --dims 1", {"models": "AkjBkQkD", "dims": 1}),
    ],
)
def test_options_reach_the_library(command, blobs, flags, options):
    models = "" if "models" in options else "--models VII"
    got = pd.DataFrame(command(f"fit blobs.csv --components 2-3 --json {models} {flags}").json["table"])
    want = torchgmm.fit_select(blobs[["a", "b", "c"]], [2, 3], **{"models": "VII", **options}).table
    assert_allclose(got[["n_components", "bic"]].astype(float), want[["n_components", "bic"]].astype(float))


def test_reg_covar_is_added_to_every_variance(command, blobs):
    assert command("fit blobs.csv --models VVI --components 1 --reg-covar 2.5 --out run").status == 0
    variances = torchgmm.load("run/model.safetensors").best.covariances[0].diagonal()
    assert_allclose(variances, blobs[["a", "b", "c"]].var(ddof=0) + 2.5)


def test_a_weight_of_two_is_the_row_twice(command, blobs):
    blobs.loc[:4, "kind"] = "odd"
    blobs.assign(n=[3] * 10 + [1] * 70).to_csv("counted.csv", index=False)
    pd.concat([blobs, blobs[:10], blobs[:10]]).to_csv("repeated.csv", index=False)
    options = "--models VVV --components 2 --labels kind --json"
    counted = command(f"fit counted.csv --weights n {options}").json["by_model"][0]
    repeated = command(f"fit repeated.csv {options}").json["by_model"][0]
    assert counted == pytest.approx(repeated)
    assert counted["mismatch"] == pytest.approx(15)


def test_starts_from_labels_and_from_a_saved_model(command, blobs):
    line = "fit blobs.csv --models VVV --components 2 --labels kind --json"
    start = torchgmm.GaussianMixture.from_labels(blobs[["a", "b", "c"]], blobs["kind"])
    start.save("start.safetensors")
    for init in ("labels", "start.safetensors"):
        best = command(line, "--init", init, "--max-iter", 1).json["best"]
        assert best["log_likelihood"] == pytest.approx(start.log_prob(blobs).sum())


def test_rows_without_a_label_are_fitted_but_not_scored(command, blobs):
    blobs.loc[:9, "kind"] = None
    blobs.to_csv("blobs.csv", index=False)
    assert "rows without a label: 10" in command(QUICK, "--labels", "kind", "--out", "run").out
    assert command(QUICK, "--labels", "kind", "--json").json["by_model"][0]["mismatch"] == 0


def test_out_writes_rows_that_line_up(command, blobs):
    assert command(QUICK, "--out", "new/run").status == 0
    run = Path("new/run")
    assert {path.name for path in run.iterdir()} == {"model.safetensors", "assignments.csv", "table.csv", "report.html"}
    rows = pd.read_csv(run / "assignments.csv", dtype={"id": str})
    assert rows["id"].tolist() == blobs["id"].tolist()
    assert rows["file_row"].tolist() == list(range(2, 82))
    assert_array_equal(rows["cluster"], blobs["kind"] == "small")
    assert_allclose(rows["probability_0"] + rows["probability_1"], 1)
    table = pd.read_csv(run / "table.csv")
    assert rows["log_density"].sum() == pytest.approx(table["log_likelihood"][0])
    assert_allclose(torchgmm.load(run / "model.safetensors").table["bic"], table["bic"])


def test_a_row_with_nothing_observed_keeps_its_place(command, blobs):
    blobs.loc[3, ["a", "b", "c"]] = blobs.loc[5, "a"] = np.nan
    blobs.to_csv("blobs.csv", index=False)
    assert command("fit blobs.csv --models EII --components 2 --out run").status == 0
    rows = pd.read_csv("run/assignments.csv", dtype={"id": str})
    assert rows["id"].tolist() == blobs["id"].tolist()
    assert rows["probability_0"][3] == pytest.approx((blobs["kind"].drop(3) == "big").mean())


@pytest.mark.parametrize(("flag", "n_clusters"), [("--merge 2", 2), ("--merge 1", 1)])
def test_merge(command, blobs, flag, n_clusters):
    line = f"fit blobs.csv --models EII --components 5 --labels kind {flag}"
    facts = command(line, "--json", "--out", "run").json["merge"]
    assert (facts["n_clusters"], len(facts["entropy"]), sum(facts["sizes"])) == (n_clusters, 5, 80)
    assert facts["mismatch"] == (0 if n_clusters == 2 else 37.5)
    rows = pd.read_csv("run/assignments.csv")
    assert (rows["cluster"].nunique(), rows["merged_cluster"].nunique()) == (5, n_clusters)
    assert f"Merged 5 components into {n_clusters}" in command(line).out


def test_merge_without_a_number_takes_the_suggestion(command, blobs):
    facts = command("fit blobs.csv --models EII --components 5 --merge --json").json["merge"]
    x = blobs[["a", "b", "c"]]
    assert facts["n_clusters"] == torchgmm.merge_components(torchgmm.fit_select(x, 5, "EII").best, x).suggested


def test_compare(command, blobs):
    pytest.importorskip("pyro")
    line = "compare blobs.csv --models EII --components 1-2 --methods em,map --labels kind"
    table = command(line, "--json", "--out", "run").json["table"]
    assert [(row["method"], row["n_components"]) for row in table] == [("em", 2), ("map", 2)]
    assert pd.read_csv("run/comparison.csv")["method"].tolist() == ["em", "map"]
    assert torchgmm.load("run/map.safetensors").best.n_components == 2
    assert "EII" in command(line).out


def test_a_prior_from_the_config(command, blobs):
    pytest.importorskip("pyro")
    line = "fit blobs.csv --models EII --components 2 --method map --config c.toml --json"
    Path("c.toml").write_text("[prior]\nrate = 5")
    want = torchgmm.fit_select(blobs[["a", "b", "c"]], 2, "EII", "map", prior=torchgmm.Prior(rate=5))
    assert command(line).json["best"]["bic"] == pytest.approx(want.table["bic"][0])
    Path("c.toml").write_text("[prior]\nrat = 5")
    assert command(line).refused("'rat'")


def test_demo(command):
    found = command("demo --json").json
    assert (found["n_rows"], len(found["columns"])) == (178, 13)
    assert next(row for row in found["by_model"] if row["model"] == found["best"]["model"])["mismatch"] < 10


def test_an_encoding_is_named(command, blobs):
    blobs.rename(columns={"a": "рост"}).to_csv("old.csv", index=False, encoding="cp1251")
    line = "fit old.csv --models EII --components 2 --json"
    assert "--encoding cp1251" in " ".join(command(line).json["notes"])
    assert command(f"{line} --encoding cp1251").json["columns"] == ["рост", "b", "c"]
