"""What a mixture with covariates predicts, saves and shows, and what is refused."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import multivariate_normal

import torchgmm
from tests.covariates.cases import answers, design, figures, simulated
from tests.saved_files import altering, contents
from torchgmm import GaussianMixture, fit_select, metrics

X, Z, TRUTH = simulated(300, spread=3)
MIXED = np.c_[X, answers(TRUTH)[:, :2]]
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def result():
    return fit_select(X, [2, 3], "EEE", covariates=Z)


@pytest.fixture(scope="module")
def mixed():
    return fit_select(MIXED, models="EEI", covariates=Z, init=TRUTH, column_types={2: "nominal", 3: "nominal"})


def test_scores_follow_the_formula_with_and_without_covariates(result):
    gmm = result.best
    density = np.stack(
        [multivariate_normal(m, c).logpdf(X) for m, c in zip(gmm.means, gmm.covariances, strict=True)], 1
    )
    prior = log_softmax(np.c_[np.zeros(len(X)), design(Z) @ figures(gmm).T], 1)
    for covariates, joint in (Z, density + prior), (None, density + np.log(np.exp(prior).mean(0))):
        tolerance = 1e-9 if covariates is Z else 0.01  # the weights are that average only at the very optimum
        assert_allclose(gmm(X, covariates), joint, atol=tolerance)
        assert_allclose(gmm.log_prob(X, covariates), logsumexp(joint, 1), atol=tolerance)
        assert_allclose(gmm.predict_proba(X, covariates), softmax(joint, 1), atol=tolerance)
        assert_allclose(gmm.uncertainty(X, covariates), 1 - softmax(joint, 1).max(1), atol=tolerance)
    assert (result.labels == (density + prior).argmax(1)).all() and (result.labels != gmm.predict(X)).any()


def test_new_covariates_go_by_name_or_position_and_may_lack_levels(result):
    gmm, expected = result.best, result.best.predict_proba(X, Z)
    for given in (
        Z[["region", "age"]].assign(other=1),
        Z.to_numpy(),
        Z.to_dict("list"),
        Z.astype({"region": "category"}),
    ):
        assert_allclose(gmm.predict_proba(X, given), expected)
    assert_allclose(gmm.predict_proba(X[:1], Z[:1]), expected[:1])
    assert_allclose(
        gmm.predict_proba(X.reshape(20, 15, 2), Z.to_numpy().reshape(20, 15, 2)), expected.reshape(20, 15, 3)
    )
    assert_allclose(gmm.predict_proba(X[:1], {"age": [None], "region": ["a"]}), gmm.predict_proba(X[:1]))
    assert gmm.predict(X[:0], Z[:0]).shape == (0,)


def test_gradients_reach_the_components_and_not_the_overall_weights(result):
    gmm, rows = copy.deepcopy(result.best), torch.tensor(X[:50])
    assert not gmm.predict_proba(rows, Z[:50]).requires_grad
    gmm.log_prob(rows, Z[:50]).sum().backward()
    assert gmm.weight_part.coordinates.grad.abs().max() < 1e-9 < gmm.mean_part.coordinates.grad.abs().min()


@pytest.mark.parametrize("name, x, column", [("result", X, 0), ("mixed", MIXED, 0), ("mixed", MIXED, 2)])
def test_sorted_clusters_keep_their_odds(name, x, column, request):
    gmm = request.getfixturevalue(name).best
    posterior = gmm.predict_proba(x, Z)
    twin, order = gmm.sorted_by(column), (x[:, column] @ posterior / posterior.sum(0)).argsort()
    assert order[0] != 0
    assert_allclose(twin.predict_proba(x, Z), posterior[:, order])
    place = order.tolist().index(0) - 1  # the two references against each other
    assert_allclose(figures(twin)[place], -figures(gmm)[order[0] - 1])
    assert_allclose(figures(twin, "se")[place], figures(gmm, "se")[order[0] - 1])


@pytest.mark.parametrize("name, x", [("result", X), ("mixed", MIXED)])
def test_files_and_state_dicts_hold_the_coefficients(name, x, request, tmp_path):
    fitted = request.getfixturevalue(name)
    fitted.save(tmp_path / "result")
    fitted.best.save(tmp_path / "mixture")
    assert "trained" not in contents(tmp_path / "result").header
    assert {contents(path).metadata["version"] for path in tmp_path.iterdir()} == {"3"}
    loaded = torchgmm.load(tmp_path / "result")
    assert loaded.summary() == fitted.summary() and loaded.table.equals(fitted.table)
    fresh = GaussianMixture(3, 2, "EEE").double() if name == "result" else copy.deepcopy(fitted.best)
    fresh.load_state_dict(fitted.best.state_dict())
    for mixture in loaded.best, torchgmm.load(tmp_path / "mixture"), fresh:
        pd.testing.assert_frame_equal(mixture.coefficients, fitted.best.coefficients)
        assert_allclose(mixture.log_prob(x, Z), fitted.best.log_prob(x, Z))
    with altering(tmp_path / "mixture") as file:
        file.header["covariates"][1]["levels"].append("d")
    with pytest.raises(ValueError, match="damaged"):
        torchgmm.load(tmp_path / "mixture")


def test_a_state_without_covariates_takes_them_away(result):
    gmm = copy.deepcopy(result.best)
    gmm.load_state_dict(GaussianMixture(3, 2, "EEE").state_dict())
    assert gmm.coefficients is None and gmm.covariates == []


@pytest.mark.parametrize("name", ["result_covariates", "mixed_covariates"])
def test_files_of_version_3_open(name):
    expected = json.loads((FIXTURES / "expected_covariates_v3.json").read_text())[name]
    loaded = torchgmm.load(FIXTURES / f"{name}_v3.safetensors")
    mixture = getattr(loaded, "best", loaded)
    assert_allclose(mixture(np.array(expected["rows"]), expected["covariates"]), expected["logits"], rtol=1e-9)
    assert_allclose(mixture.coefficients[["coefficient", "se"]], expected["coefficients"], rtol=1e-9)


def test_the_fit_table_classifies_with_the_covariates(result):
    holes = Z.assign(age=Z["age"].mask(Z.index % 4 == 0))
    posterior = result.best.predict_proba(X, Z)[Z.index % 4 > 0]
    row = metrics.fit_table(result, X, covariates=holes).iloc[1]
    assert row["entropy"] == pytest.approx(1 + (posterior * np.log(posterior)).sum(1).mean() / np.log(3))


@pytest.mark.parametrize("model, x", [("EEE", X), ("EII+noise", X), ("LCA", answers(TRUTH))])
def test_the_metrics_are_those_of_the_fit(model, x):
    holes = Z.assign(age=Z["age"].mask(Z.index % 4 == 0))
    fitted, kept = fit_select(x, models=model, covariates=holes, init=TRUTH), Z.index % 4 > 0
    indices = metrics.fit_indices(fitted, x, covariates=holes)._asdict()
    for name in "log_likelihood", "n_parameters", "aic", "bic", "icl":
        assert indices[name] == pytest.approx(fitted.rows[0][name])
    if model == "LCA":
        posterior, chances = fitted.best.predict_proba(x, holes)[kept], fitted.best.probabilities
        expected = np.einsum("k,ka,kb->ab", posterior.sum(0), chances[0], chances[1])
        pearson = (np.square(pd.crosstab(*x[kept, :2].T) - expected) / expected).to_numpy().sum()
        pairs = metrics.bivariate_residuals(fitted, x, covariates=holes).set_index(["first", "second"])
        assert pairs.residual[0, 1] == pytest.approx(pearson)
    else:
        widths = metrics.silhouette(fitted, x, covariates=holes)
        assert kept[widths.rows].all() and (widths.labels == fitted.labels[widths.rows]).all()


def test_the_fit_table_says_when_it_lacks_the_covariates(result):
    with pytest.warns(UserWarning, match="Pass covariates=") as caught:
        metrics.fit_table(result, X)
    assert caught[0].filename == __file__


def test_the_bootstrap_refits_with_the_covariates():
    x, _, truth = simulated(400, spread=1.5, k=2)
    z = truth + np.random.default_rng(0).normal(0, 0.3, 400)  # which says more of the cluster than x does
    informed, plain = (fit_select(x, models="EII", init=truth, covariates=own) for own in (z, None))
    errors = metrics.stability(informed, x, 30, covariates=z).standard_error("means")
    assert_allclose(errors, np.bincount(truth)[:, None].repeat(2, 1) ** -0.5, rtol=0.45)
    assert errors[:, 0].mean() < 0.7 * metrics.stability(plain, x, 30).standard_error("means")[:, 0].mean()
    assert metrics.class_means(informed, x, x[:, 1], covariates=z, n_refits=5)["se"].gt(0).all()


def test_the_summary_and_the_report_show_the_coefficients(mixed):
    page = torchgmm.plot.report(mixed, MIXED, covariates=Z, n_refits=3)
    for text in mixed.summary(), mixed._repr_html_(), page:
        assert "region = c" in text and f"{mixed.best.coefficients['odds_ratio'][1]:.4g}" in text
    assert "3 bootstrap refits" in page and "its refits need them" in torchgmm.plot.report(mixed, MIXED)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"method": "cem"}, "odds to infinity"),
        ({"method": "map"}, "method='map'"),
        ({"method": "vi"}, "method='vi'"),
        ({"x": answers(TRUTH), "models": "trait", "n_components": 1}, "covariates="),
        ({"labels": TRUTH}, "labels="),
        ({"equal_weights": True}, "equal_weights"),
        ({"x": [X[:100], X[100:]]}, "a stream"),
        ({"x": pd.DataFrame(X).assign(age=Z["age"])}, "both have 'age'"),
        ({"covariates": Z.assign(age=Z["age"].mask(Z.index % 9 == 0, -9999))}, "pass missing=-9999"),
        ({"x": pd.DataFrame(X), "covariates": Z[::-1]}, "another order"),
        ({"covariates": ["age", "region"]}, "holds names"),
        ({"covariates": Z[1:]}, "299 rows"),
        ({"covariates": Z.assign(one=1)}, "'one' is constant"),
        ({"covariates": Z.assign(one="a")}, "one value"),
        ({"covariates": Z.assign(months=12 * Z["age"])}, "'months' is constant or a combination"),
        ({"covariates": Z.assign(age=np.inf)}, "infinity"),
        ({"covariates": Z[["age", "age"]]}, "several columns of one name"),
        ({"covariates": Z.assign(age=Z["age"][:9], region=Z["region"][9:])}, "No row has every"),
    ],
)
def test_a_fit_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        fit_select(**{"x": X, "n_components": 2, "models": "EII", "covariates": Z} | options)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda gmm: gmm.predict(X, Z[["age"]]), "lacks 'region'"),
        (lambda gmm: gmm.predict(X, Z.assign(region="d")), "has 'd'"),
        (lambda gmm: gmm.predict(X, Z.assign(age="old")), "holds text"),
        (lambda gmm: gmm.predict(X[:5], Z), "x has 5 rows"),
        (lambda gmm: GaussianMixture(2, 2).predict(X, Z), "fitted without covariates"),
        (lambda gmm: gmm.predict(pd.DataFrame(X), Z[::-1]), "another order"),
        (lambda gmm: gmm.update(X), "would go stale"),
        (lambda gmm: metrics.stability(gmm, X), "refits need them"),
        (lambda gmm: metrics.fit_indices(gmm, X), "conditional on them"),
        (lambda gmm: metrics.class_predictors(gmm, X, Z), "already has covariates"),
    ],
)
def test_a_use_that_would_mislead_is_refused(result, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(result.best)
