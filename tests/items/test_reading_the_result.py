"""Measures, figures and the command, on fits with discrete columns."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.stats import chi2_contingency

import torchgmm
from tests.items.cases import TYPES, customers, likert
from torchgmm import fit_select, metrics, plot
from torchgmm.cli import main

X, LABELS = customers()


@pytest.fixture(scope="module")
def result():
    return fit_select(X, [1, 2], "VVI", column_types={"rating": "ordinal"})


@pytest.mark.parametrize("name", ["carcinoma", "values"])
def test_g2_is_polca_s(shared, name):
    x, fits = pd.read_csv(shared.path(f"items/{name}.csv")), shared.reference("latent_classes")[name]["fits"][:2]
    result = fit_select(x, [1, 2], "LCA")
    found = [metrics.goodness_of_fit(result["LCA", k], x) for k in (1, 2)]
    assert_allclose([fit.g2 for fit in found], [fit["g2"] for fit in fits], atol=0.01)
    assert np.isnan(found[1].p_value) == (name == "carcinoma")  # 118 rows in 128 patterns


def test_with_one_class_the_residuals_are_tests_of_independence():
    x = X[["plan", "rating"]]
    result, table = fit_select(x, 1, "LCA"), pd.crosstab(x.plan, x.rating)
    wanted, fit = chi2_contingency(table), metrics.goodness_of_fit(result, x)
    [pair] = metrics.bivariate_residuals(result, x).itertuples()
    assert (pair.residual * pair.df, pair.df, pair.p_value) == pytest.approx((wanted.statistic, 6, wanted.pvalue))
    assert (fit.chi2, fit.g2, fit.df) == pytest.approx(
        (wanted.statistic, chi2_contingency(table, lambda_=0).statistic, 6)
    )


def test_the_summary_names_a_pair_that_the_classes_leave_correlated(result):
    assert "correlated" not in result.summary() and metrics.bivariate_residuals(result, X).p_value.min() > 0.01
    x = likert()[0]
    x[:200, 1] = x[:200, 0]
    assert "most of all column 0 with column 1" in fit_select(x, 3).summary()


def test_measures_that_need_only_scores_work_and_the_others_refuse(result):
    assert metrics.fit_indices(result, X).bic == pytest.approx(result.rows[0]["bic"])
    assert metrics.fit_table(result, X).entropy[1] > 0.7
    assert (torchgmm.merge_components(result, X).predict(X, 2) == result.labels).all()
    for call in metrics.silhouette, plot.clusters, metrics.discriminant_directions:
        with pytest.raises(ValueError, match="every column to be continuous"):
            call(result, X)
    with pytest.raises(ValueError, match="no table of patterns"):
        metrics.goodness_of_fit(result, X)


def test_compare_scores_held_out_rows():
    found = torchgmm.compare(X[:200], ("em", "cem"), held_out=X[200:], n_components=2, models="VVI")
    assert found.table.held_out[0] == pytest.approx(found.results["em"].best.log_prob(X[200:]).mean())


def test_compare_cross_validates_with_the_same_types_and_piles():
    x = X.assign(spend=X.spend * (np.arange(len(X)) % 3 > 0), label=np.arange(len(X)) % 2)
    found = torchgmm.compare(x, "em", n_components=1, init="kmeans++")
    folds, model = np.random.default_rng(0).permutation(len(x)) % 5, found.table.model[0]
    refits = (torchgmm.fit_select(x[folds != f], 1, init="kmeans++")[model] for f in range(5))
    wanted = np.concatenate([gmm.log_prob(x[folds == f]) for f, gmm in enumerate(refits)]).mean()
    assert found.results["em"].transform.items.piles and found.table.held_out[0] == pytest.approx(wanted)


def test_the_profile_plot_draws_the_probabilities(result):
    ax, tables = plot.item_profiles(result, ax=Figure().add_subplot()), result.best.probabilities
    wanted = np.c_[tables["plan"], tables["member"][True], tables["rating"] @ (np.arange(4) / 3)]
    assert_allclose([line.get_ydata() for line in ax.lines], wanted)
    assert ax.get_xticklabels()[-1].get_text() == "rating (1 to 4)"


def test_the_command_fits_reports_and_predicts_a_raw_file(tmp_path, capsys):
    X.assign(churn=np.where(LABELS, "gone", "kept"), id=range(300)).to_csv(tmp_path / "old.csv", index=False)
    fit = [
        "fit",
        tmp_path / "old.csv",
        "--exclude=churn",
        "--components=2",
        "--init=kmeans++",
        "--out",
        tmp_path / "out",
    ]
    assert main([*map(str, fit), "--column-types", "rating=nominal"]) == 0
    assert "Nominal: plan, member, rating" in capsys.readouterr().out
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert all(text in page for text in ("plan = pro", "churn = gone", "<th>id</th><td>an id", "plan with"))

    new = X[:6].assign(plan=["gold", *X.plan[1:6]]).iloc[:, ::-1]
    new.to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(["predict", str(tmp_path / "out"), str(tmp_path / "new.csv"), "--out", str(tmp_path / "new_out.csv")]) == 0
    )
    assert "never saw, which say nothing of the cluster: 1 in 'plan'" in capsys.readouterr().err
    best = torchgmm.load(tmp_path / "out/model.safetensors").best
    assert_allclose(pd.read_csv(tmp_path / "new_out.csv").log_density, best.log_prob(new))
    assert (best.predict(X) == pd.read_csv(tmp_path / "out/assignments.csv").cluster).all()


@pytest.mark.parametrize("option", [{"standardize": True}, {"reg_covar": 0.1}])
def test_an_option_for_continuous_columns_is_named_where_there_are_none(option):
    x = customers(60)[0]
    [note] = [note for note in fit_select(x[list(TYPES)], 1, **option).notes if "no effect" in note]
    assert note.startswith(*option)
    assert "no effect" not in str(fit_select(x, 1, "VVI", **option)) + str(fit_select(x[list(TYPES)], 1))
