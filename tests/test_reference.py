"""The paper's table, and mclust's and HDclassif's values. Those for iris and wine need no file from outside."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

from tests.oracles import MODELS, log_likelihood
from torchgmm import GaussianMixture, fit_select
from torchgmm.search import partitions

MCLUST = json.loads(Path(__file__).with_name("mclust_values.json").read_text())
BUNDLED = {"iris": load_iris, "wine": load_wine}
PAPER = {"EEE": (4, 151.57, 31.78), "EEV": (3, 86.87, 30.62), "VEV": (3, 78.24, 31.78), "VVV": (3, 46.47, 31.40)}


def test_the_papers_table(shared):
    x, truth = shared.table("ukm")
    result = fit_select(x, models=list(PAPER), init="hierarchical")
    bic = result.bic_table(sign="mclust")
    for model, (k, value, mismatch) in PAPER.items():
        labels = result[model].predict(x)
        matched = sum(np.unique(truth[labels == c], return_counts=True)[1].max() for c in range(k))
        assert bic[model].idxmax() == result[model].n_components == k
        assert bic[model][k] == pytest.approx(value, abs=0.03)
        assert 100 * (1 - matched / len(x)) == pytest.approx(mismatch, abs=0.005)


@pytest.mark.parametrize("table", ["ukm", "banknote"])
@pytest.mark.parametrize("columns", ["raw", "svd"])
def test_agglomeration_gives_mclusts_partitions(shared, table, columns):
    x = torch.tensor(shared.table(table)[0].to_numpy())
    if columns == "svd":
        z = (x - x.mean(0)) / x.std(0)
        _, values, axes = torch.linalg.svd(z, full_matrices=False)
        x = z @ axes.T / values.sqrt()
    ours = partitions.model_based(x, torch.ones(len(x)).double(), list(range(2, 10)))
    for labels, theirs in zip(ours, shared.reference("hierarchical")[table][columns], strict=True):
        assert adjusted_rand_score(labels, theirs) == 1


@pytest.mark.parametrize("table", BUNDLED)
def test_the_default_call_is_as_good_as_mclusts(table):
    reference = MCLUST["default_bic"][table]
    theirs = np.array(reference["bic"], float)
    ours = fit_select(BUNDLED[table]().data).bic_table(sign="mclust")[reference["models"]].to_numpy()
    assert_allclose(ours[0], theirs[0], rtol=0, atol=1e-3)  # one component has one optimum
    assert np.nanmax(ours) > np.nanmax(theirs) - 0.05


@pytest.mark.parametrize("table", [*BUNDLED, "banknote", "crabs", "ukm"])
def test_labelled_mle_and_em_from_there_match_mclust(request, table):
    if table in BUNDLED:
        (x, labels), reference = BUNDLED[table](return_X_y=True), MCLUST["from_labels"][table]["models"]
    else:
        shared = request.getfixturevalue("shared")
        (x, labels), reference = shared.table(table), shared.reference("from_labels")[table]["models"]
    rows = fit_select(x, init=labels, tol=1e-8).table.set_index("model")
    for model in MODELS:
        theirs, mixture = reference[model], GaussianMixture.from_labels(x, labels, model)
        own = np.searchsorted(mixture.classes, labels)
        labelled = mixture(x)[np.arange(len(x)), own].sum()
        assert rows.n_parameters[model] == mixture.n_parameters == theirs["n_parameters"]
        gains = {
            "labelled": labelled - theirs["from_labels"]["labelled_log_likelihood"],
            "em": rows.log_likelihood[model] - theirs["em"]["log_likelihood"],
        }
        if model == "VVE" or (table, model) == ("crabs", "VEE"):  # mclust stops short of the maximum
            assert min(gains.values()) > -1e-4, model
        else:
            gains["mixture"] = mixture.log_prob(x).sum() - theirs["from_labels"]["log_likelihood"]
            assert gains == pytest.approx(dict.fromkeys(gains, 0), abs=1e-4), model
            assert rows.icl[model] - rows.bic[model] == pytest.approx(theirs["em"]["icl_penalty"], abs=0.05)


def test_one_column_matches_mclust(shared):
    x = shared.table("acidity")[0]["acidity"]
    result = fit_select(x, init=x > 5, tol=1e-10)
    rows = result.table.set_index("model")
    for model, theirs in shared.reference("univariate")["models"].items():
        assert rows.log_likelihood[model] == pytest.approx(theirs["log_likelihood"], abs=1e-6)
        assert rows.n_parameters[model] == theirs["n_parameters"]
        assert_allclose(result[model].means[:, 0], theirs["means"], atol=1e-4)
        assert_allclose(result[model].covariances.flatten(), theirs["variances"], atol=1e-4)


@pytest.mark.parametrize("table", ["crabs", "wine27_scaled"])
def test_subspace_models_reach_hdclassif(shared, table):
    x, labels = shared.table(table.removesuffix("_scaled"))
    x = ((x - x.mean()) / x.std() if table.endswith("_scaled") else x).to_numpy()
    reference = shared.reference("hddc")
    codes = [reference["about"]["component_order"][table.removesuffix("_scaled")].index(label) for label in labels]
    fits = [fit for fit in reference["fits"] if fit["data"] == table and fit["converged"]]
    assert len({fit["model"] for fit in fits}) == 14
    for theirs in fits:
        result = fit_select(x, models=theirs["model"], init=codes, dims=theirs["dims"], tol=1e-6)
        ours = result.rows[0]
        assert ours["n_parameters"] == theirs["n_parameters"], theirs["model"]
        assert ours["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-6)
        assert ours["log_likelihood"] > theirs["loglik_dense"] - 1e-3, (theirs["model"], theirs["dims"])
