"""Which column gets which type, in frames, arrays and files; and piles."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_expit, logsumexp
from scipy.stats import norm
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import adjusted_rand_score

from tests.items.cases import TYPES, customers, likert, log_likelihood
from torchgmm import GaussianMixture, fit_select, load, metrics, plot, read_table

X, LABELS = customers()
ALL_TYPES = {"age": "continuous", "spend": "continuous"} | TYPES


def types(x, **options):
    """None for a fit without discrete columns."""
    best = fit_select(x, 1, init="kmeans++", **options).best
    return None if isinstance(best, GaussianMixture) else best.column_types


def test_dtypes_and_values_give_the_types_and_the_rest_is_left_out_with_a_reason():
    rng = np.random.default_rng(0)
    x = X.assign(
        size=pd.Categorical(rng.choice(["S", "M", "L"], 300), ["S", "M", "L", "XL"], ordered=True),
        region=pd.Categorical(rng.integers(6, size=300)),
        flag=rng.integers(2, size=300),
        visits=rng.poisson(30, 300),
        customer_id=[f"c{i}" for i in range(300)],
        remark=[f"said {i % 200}" for i in range(300)],
        joined=pd.date_range("2020-01-01", periods=300),
        species=np.where(LABELS, "a", "b"),
        label=LABELS,
        country="NL",
    )
    result = fit_select(x, 1, init="kmeans++")
    more = {"size": "ordinal", "region": "nominal", "flag": "nominal", "visits": "continuous"}
    assert result.best.column_types == ALL_TYPES | more and list(result.best.probabilities["size"]) == ["S", "M", "L"]
    assert set(result.left_out) == {"customer_id", "remark", "joined", "species", "label", "country"}
    assert len(result.best.predict(x)) == 300 and "Left out label: its name" in result.summary()
    assert (
        types(x, column_types={"species": "nominal", "rating": "continuous"}).items()
        >= {"species": "nominal", "rating": "continuous"}.items()
    )


def test_plain_numbers_are_typed_only_where_the_call_leaves_the_model_open():
    x = X.drop(columns="plan").astype(float)
    assert types(x) == {key: kind for key, kind in ALL_TYPES.items() if key != "plan"}
    for options in {"models": "all"}, {"column_types": "continuous"}, {"reduce": 2}:
        assert types(x, **options) is None
    start = fit_select(x, 2, "VVI").best
    assert fit_select(x.astype({"member": bool}), init=start).left_out.keys() == {"member"}
    assert fit_select(x, 2, labels=LABELS).best.column_types["member"] == "nominal"
    assert types(X, models="VVV") == ALL_TYPES | {"rating": "continuous"}
    assert set(types(likert()[0], models="LCA").values()) == {"nominal"}


def test_pixels_and_one_rating_stay_continuous_and_a_long_questionnaire_does_not():
    assert types(load_digits().data[:400]) is None and types(X.rating) is None
    assert types(np.random.default_rng(0).normal(size=(200, 16)).clip(0)) is None
    assert set(types(np.tile(likert()[0], 7)).values()) == {"ordinal"}


def test_a_value_beyond_the_first_look_counts():
    x = np.random.default_rng(0).integers(2, size=(20_000, 4)).astype(float)
    x[-1, :2] = 2, 0.5
    assert types(x) == {0: "ordinal", 1: "continuous", 2: "nominal", 3: "nominal"}


def test_a_frame_of_measurements_and_species_is_a_gaussian_mixture():
    x = load_iris(as_frame=True).data.assign(species=np.repeat(list("abc"), 50))
    result = fit_select(x, 2, "VEV")
    assert isinstance(result.best, GaussianMixture) and (result.best.predict(x) == result.labels).all()


def test_a_stray_word_among_numbers_is_an_error():
    with pytest.raises(ValueError, match=r"'age' holds text, such as 'n/a'"):
        fit_select(X.assign(age=["n/a", *map(str, X.age[1:])]), 1)


def test_the_numbering_of_categories_and_no_data_codes_do_not_matter():
    codes = pd.factorize(X.plan)[0]
    tables = [X, X.assign(plan=pd.Categorical(codes + 5)), X.assign(plan=pd.Categorical(np.array([7, 20, 9])[codes]))]
    assert np.ptp([fit_select(x, 2, "VVI", missing=[0.5, -1]).rows[0]["bic"] for x in tables]) < 0.01


def test_skew_beside_items_is_one_group():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.lognormal(0, 0.7, (300, 2))).assign(plan=rng.choice(list("abc"), 300))
    result = fit_select(x, [1, 2])
    assert result.best.n_components == 1 and result.best.log_columns == [0, 1] and "skewed" in result.summary()


def test_a_pile_is_a_hurdle_and_no_cluster():
    rng = np.random.default_rng(0)
    x = X[["age", "spend"]].assign(spend=rng.normal(30 + 20 * LABELS, 4) * (rng.random(300) > 0.3))
    result = fit_select(x, [2, 3], init="kmeans++")
    gmm = result.best
    assert gmm.n_components == 2 and adjusted_rand_score(LABELS, result.labels) > 0.8
    assert "spend (with a pile at 0)" in result.summary() and types(x, column_types={"spend": "continuous"}) is None
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(gmm, x))
    rows, clusters = gmm.sample(100_000, seed=0)
    for k in range(2):
        assert_allclose(rows[clusters == k].mean(0), gmm.means[k], rtol=0.02)
        assert_allclose(rows[clusters == k].T.cov(), gmm.covariances[k], rtol=0.03, atol=1.5)
    aged = rows[(rows[:, 0] - 50).abs() < 1, 1].mean().item()
    assert gmm.impute(np.array([[50, np.nan], [np.nan, 0]]))[:, 1] == pytest.approx([aged, 0], rel=0.03)


def test_a_file_gives_its_categories_unless_it_is_mostly_measurements(tmp_path):
    X.assign(plan=X.plan.mask(X.index == 3)).to_csv(file := tmp_path / "t.csv", index=False)
    table = read_table(file)
    assert list(table.features) == list(X) and table.features.plan.isna().sum() == 1 and not table.left_out
    assert list(read_table(file, column_types="continuous").features) == ["age", "spend", "rating"]
    table = read_table(file, exclude=["member", "rating"])
    assert list(table.features) == ["age", "spend"] and table.unused_categories == ["plan"]
    table = read_table(file, exclude=["member", "rating"], column_types={"PLAN": "nominal"})
    assert list(table.features) == ["age", "plan", "spend"] and table.column_types == {"plan": "nominal"}
    assert list(read_table(file, ["plan", "age"]).features) == ["plan", "age"]


def test_a_file_without_numbers_and_declared_orders_are_read(tmp_path):
    words = pd.DataFrame(
        np.array(["never", "some days", "3 or more", "often", "always"])[likert()[0][:, :3] - 1], columns=list("abc")
    )
    words.to_csv(tmp_path / "t.csv", index=False)
    assert read_table(tmp_path / "t.csv").features.astype(str).equals(words.astype(str))
    order = pd.CategoricalDtype(["never", "some days", "3 or more", "often", "always"], ordered=True)
    words.astype(order).to_parquet(tmp_path / "t.parquet")
    assert (read_table(tmp_path / "t.parquet").features.dtypes == order).all()


def test_public_files_keep_to_their_measurements_or_use_every_column(shared):
    assert list(read_table(shared.path("as_saved/penguins_na.csv")).features.columns.str[-2:]) == ["mm"] * 3 + ["_g"]
    assert read_table(shared.path("items/churn.csv"), labels="churn").features.shape == (7043, 19)
    assert read_table(shared.path("items/gss82.csv")).features.shape == (1202, 4)


def test_clipped_readings_are_censored_and_no_fit_is_likelier(tmp_path):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(2000) < 0.4, rng.normal(3700, 450, 2000), rng.normal(500, 400, 2000)).clip(0, 4095).round()
    result = fit_select(x, [1, 2, 3])
    assert result.best.n_components == 2 and "(censored at 0) (censored at 4095)" in result.summary()

    def log_prob(v):
        part = norm(1000 * v[1:3], 1000 * np.exp(v[3:]))
        logs = np.select(
            [x[:, None] == 0, x[:, None] == 4095], [part.logcdf(0), part.logsf(4095)], part.logpdf(x[:, None])
        )
        return logsumexp(logs + log_expit([v[0], -v[0]]), 1)

    wanted, gmm = minimize(lambda v: -log_prob(v).sum(), [0, 0.5, 3.7, -1, -1]), result["V", 2]
    assert_allclose(gmm.log_prob(x), log_prob(wanted.x), atol=0.03)
    assert gmm.log_prob(x).sum() == pytest.approx(-wanted.fun, abs=0.01) and gmm.n_parameters == 5
    rows, clusters = gmm.sample(100_000, seed=0)
    assert_allclose([rows[clusters == k].mean() for k in range(2)], gmm.means[:, 0], rtol=0.01)
    assert_allclose([rows[clusters == k].var() for k in range(2)], gmm.covariances[:, 0, 0], rtol=0.03)
    assert gmm.impute(np.array([np.nan, 0])) == pytest.approx([x.mean(), 0], rel=0.01)
    result.save(tmp_path / "result")
    assert_allclose(load(tmp_path / "result").best.log_prob(x), result.best.log_prob(x))
    assert metrics.stability(result, x, 3).jaccard.min() > 0.9 and "censored" in plot.report(result, x)
