"""Latent classes, the trait and items beside continuous columns, against other programs and a generic optimiser."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

from tests.items.cases import TYPES, customers, likert, log_joint, log_likelihood, one_scale
from torchgmm import GaussianMixture, fit_select
from torchgmm.search import confirm


@pytest.mark.parametrize("name", ["carcinoma", "values", "gss82", "election", "heart"])
def test_every_k_matches_polca_and_rmixmod(shared, name):
    wanted = shared.reference("latent_classes")[name]
    x = pd.read_csv(shared.path(f"items/{name}.csv")).iloc[:, :12]
    types = {column: "nominal" for column in x if column not in wanted.get("continuous", ())}
    result = fit_select(x, [fit["k"] for fit in wanted["fits"]], wanted.get("model", "LCA"), column_types=types)
    table = result.table.sort_values("n_components")
    assert table.n_parameters.tolist() == [fit["n_parameters"] for fit in wanted["fits"]]
    assert (table.log_likelihood - [fit["loglik"] for fit in wanted["fits"]]).min() > -0.01


def highest(log_likelihood, start):
    def loss(values):
        values = torch.tensor(values, requires_grad=True)
        (value := -log_likelihood(values)).backward()
        return value.item(), values.grad.numpy()

    return -minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-13}).fun


def ordinal_mixture(x, log_weights, intercepts, slopes):
    """The log-likelihood of levels x (n, J) from 1, with NaN for none, under slopes (K, J)."""
    logs = (intercepts + slopes[..., None] * torch.arange(5)).log_softmax(2)
    return (
        (log_weights + torch.einsum("njc,kjc->nk", (x[..., None] == torch.arange(1, 6)).double(), logs))
        .logsumexp(1)
        .sum()
    )


def test_no_ordinal_classes_are_likelier():
    x, labels = likert()
    x = torch.tensor(np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x))
    result = fit_select(x, 3, column_types="ordinal")

    def at(v):
        return ordinal_mixture(x, v[:3].log_softmax(0), v[3:43].view(8, 5), v[43:].view(3, 8))

    slopes = np.stack([np.nanmean(x.numpy()[labels == k], 0) - 3 for k in range(3)])
    assert result.rows[0]["log_likelihood"] == pytest.approx(highest(at, np.r_[np.zeros(43), slopes.ravel()]), abs=5e-3)
    assert result.rows[0]["n_parameters"] == 2 + 8 * (4 + 2)
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, pd.DataFrame(x.numpy())))
    assert (np.diff(result.history) > -1e-9).all()


def test_one_scale_is_one_group_and_no_trait_is_likelier():
    x, trait = one_scale()
    result = fit_select(x, range(1, 5), column_types="ordinal")
    assert (result.best.model, result.sizes, result.rows[0]["n_parameters"]) == ("trait", [400], 30)
    assert "single scale" in result.summary() and result["lca"].n_components > 1
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(15))

    def at(v):
        return ordinal_mixture(
            torch.tensor(x), (weights / weights.sum()).log(), v[:30].view(6, 5), nodes[:, None] * v[30:]
        )

    assert result.rows[0]["log_likelihood"] == pytest.approx(highest(at, np.r_[np.zeros(30), np.ones(6)]), abs=5e-3)
    assert result.best.log_prob(x).sum() == pytest.approx(result.rows[0]["log_likelihood"])
    assert np.corrcoef(result.best.trait_scores(x), trait)[0, 1] > 0.85


def test_real_classes_beat_the_trait():
    x, labels = likert(600)
    result = fit_select(x, range(1, 5), column_types="ordinal")
    assert (result.best.model, result.best.n_components) == ("LCA", 3) and "trait" in set(result.table.model)
    assert adjusted_rand_score(labels, result.labels) > 0.8 and "correlated" not in result.summary()


@pytest.mark.parametrize("holes", [0.0, 0.3])
def test_the_likelihood_beside_each_kind_of_continuous_model_is_its_definition(holes):
    x, _ = customers(120, holes=holes)
    x = x.dropna(how="all")
    models = ["EII", "VVI", "EEE", "VVE", "VVV+t", "VEI+log", "AkjBkQkD"]
    result = fit_select(x, 2, models, column_types=TYPES, dims=1, init="kmeans++")
    assert not holes or x[["age", "spend"]].isna().all(axis=1).any()
    for row in result.rows:
        gmm = result[row["model"]]
        assert row["log_likelihood"] == pytest.approx(log_likelihood(gmm, x))
        assert row["log_likelihood"] == pytest.approx(gmm.log_prob(x).sum())
    assert result["VVI"].n_parameters == 1 + 8 + 2 * 2 + 2 * 1 + (3 + 1)


def test_a_mixed_leader_that_one_start_reached_is_searched_again(monkeypatch):
    x, calls, shuffled = customers(150, holes=0.1)[0], [], confirm._shuffled
    monkeypatch.setattr("torchgmm.search.config.SAME_OPTIMUM", -10.0)
    monkeypatch.setattr(confirm, "_shuffled", lambda *arguments: calls.append(1) or shuffled(*arguments))
    result = fit_select(x, 2, "VVI", column_types=TYPES)
    assert calls and result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x.dropna(how="all")))


def test_no_mixed_fit_is_likelier():
    x, labels = customers(200, holes=0.25)
    measured = torch.tensor(x[["age", "spend"]].to_numpy()) / 10
    plan, member = (torch.tensor(pd.get_dummies(x[name]).to_numpy(float)) for name in ("plan", "member"))

    def at(v):
        mean, sd = v[2:6].view(2, 1, 2), v[6:10].view(2, 1, 2).exp()
        normal = torch.distributions.Normal(mean, sd).log_prob(measured.nan_to_num()) - np.log(10)
        items = plan @ v[10:16].view(3, 2).log_softmax(0) + member @ v[16:20].view(2, 2).log_softmax(0)
        return (v[:2].log_softmax(0) + (normal * ~measured.isnan()).sum(2).T + items).logsumexp(1).sum()

    means = [measured[labels == k].nanmean(0).numpy() for k in range(2)]
    found = fit_select(x.drop(columns="rating"), 2, "VVI", column_types={"member": "nominal"}).rows[0]
    assert found["log_likelihood"] == pytest.approx(highest(at, np.r_[0, 0, *means, np.zeros(14)]), abs=2e-3)


@pytest.mark.parametrize("columns", [["plan", "member", "rating"], ["age", "plan", "spend", "member", "rating"]])
def test_weights_and_streams_give_the_fit_of_the_repeated_rows(columns, monkeypatch):
    x, times = customers(150, holes=0.05)[0][columns], np.arange(150) % 3
    x.loc[0, "plan"] = "only in a row of weight 0"
    options = {"n_components": 2, "models": "LCA" if len(columns) == 3 else "VVV", "column_types": TYPES, "tol": 1e-7}
    repeated = x.loc[x.index.repeat(times)]
    wanted = fit_select(repeated, **options)
    assert fit_select(x, sample_weight=times, **options).rows[0]["bic"] == pytest.approx(
        wanted.rows[0]["bic"], abs=1e-3
    )
    for module in ("prepare", "reader"):  # so that no row is kept
        monkeypatch.setattr(f"torchgmm.data.{module}.copy_budget", lambda device: 0)
    streamed = fit_select([repeated[:3], repeated[3:80], repeated[80:][columns[::-1]]], **options)
    assert streamed.rows[0]["bic"] == pytest.approx(wanted.rows[0]["bic"], abs=1e-3)
    assert (streamed.labels == wanted.labels).all()


@pytest.mark.parametrize("models", ["LCA", ["EII", "EEE", "VVV"]])
def test_many_rows_go_by_samples_and_float32(models):
    x, labels = customers(20_000)
    if models == "LCA":
        x, labels = likert(20_000)
        x = pd.DataFrame(x)
    k = labels.max() + 1
    result = fit_select(x, [k - 1, k], models, column_types={} if models == "LCA" else TYPES)
    assert adjusted_rand_score(labels, result.labels) > 0.8
    assert result.rows[0]["log_likelihood"] == pytest.approx(result.best.log_prob(x).sum(), abs=1e-5)
    assert result.history[-1] == pytest.approx(result.rows[0]["log_likelihood"], abs=0.01)


@pytest.mark.parametrize("model", ["LCA", "VVI"])
def test_other_starts_and_cem_find_the_clusters(model):
    x, labels = customers()
    if model == "LCA":
        x = np.random.default_rng(0).random((300, 8)) < 0.2 + 0.6 * labels[:, None]
    options = {"models": model, "column_types": {} if model == "LCA" else TYPES}
    wanted = fit_select(x, 2, **options).rows[0]["bic"]
    for init in ("hierarchical", "kmeans++", "random", labels):
        assert fit_select(x, 2, init=init, **options).rows[0]["bic"] == pytest.approx(wanted, abs=0.01)
    hard = fit_select(x, 2, method="cem", equal_weights=True, **options)
    assert adjusted_rand_score(labels, hard.labels) > 0.5
    assert_allclose(hard.best.weights, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "VVV+noise"}, "takes no discrete columns"),
        ({"models": "LCA"}, "these are continuous: age, spend"),
        ({"models": ["LCA", "VVV"]}, "Name it alone"),
        ({"models": "subspace", "dims": "bic"}, "Give dims a number"),
        ({"column_types": {"plan": "ordinal"}}, "levels have no order"),
        ({"column_types": {"plan": "continuous"}}, "holds text"),
        ({"column_types": {"plans": "nominal"}}, "no column of x"),
        ({"column_types": "categorical"}, "no type"),
    ],
)
def test_what_cannot_be_fitted_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_select(customers(60)[0], 2, **{"column_types": TYPES} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "VVV"}, "every column of x is discrete"),
        ({"reduce": 1}, "reduce= is for continuous"),
        ({"models": "trait"}, "needs ordered levels, which plan lack"),
    ],
)
def test_what_needs_continuous_or_ordered_columns_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_select(customers(60)[0][list(TYPES)], column_types=TYPES, **options)


@pytest.mark.parametrize("copied", [False, True])
def test_k_grows_unless_more_classes_would_only_stand_in_for_correlation(copied):
    rng, labels = np.random.default_rng(0), np.arange(720) % 12
    x = (rng.random((12, 24)) < 0.5)[labels] ^ (rng.random((720, 24)) < 0.08)
    twins = np.tile(rng.random((720, 8)) < 0.5, 2)[:, : 16 * copied]
    result = fit_select(np.c_[x, twins])
    assert result.best.n_components == (9 if copied else 12) and ("correlated" in result.summary()) == copied
    assert copied or adjusted_rand_score(labels, result.labels) > 0.95


def test_items_that_are_noise_do_not_hide_many_clusters():
    rng, labels = np.random.default_rng(0), np.arange(480) % 16
    x = np.c_[6 * np.c_[labels // 4, labels % 4] + rng.normal(size=(480, 2)), rng.random((480, 2)) < 0.3]
    result = fit_select(x)
    assert result.best.n_components == 16 and adjusted_rand_score(labels, result.labels) > 0.95


def test_known_labels_give_each_class_its_own_shares():
    x, labels = customers(holes=0.1)
    names = np.array(["old", "new"])[labels]
    gmm = fit_select(x, models="VVI", labels=names, column_types=TYPES).best
    assert gmm.classes.tolist() == ["new", "old"]
    assert_allclose(gmm.probabilities["plan"], pd.crosstab(names, x.plan, normalize="index"), atol=1e-6)
    assert_allclose(gmm.means, x.groupby(names)[["age", "spend"]].mean(), rtol=1e-3)


def test_some_labels_give_the_likelihood_of_rows_and_labels_and_leave_room_for_a_new_class():
    x, labels = likert(600)
    known = (np.arange(600) % 2 == 0) & (labels != 1)
    result = fit_select(x, labels=np.where(known, 5 - labels, -1))
    joint = log_joint(result.best, pd.DataFrame(x))
    assert result.best.classes.tolist() == [3, 5, 6] and adjusted_rand_score(labels, result.labels) > 0.8
    wanted = joint[known, 1 - labels[known] // 2].sum() + logsumexp(joint[~known], 1).sum()
    assert result.rows[0]["log_likelihood"] == pytest.approx(wanted)


@pytest.mark.parametrize("columns", [list(TYPES), ["age", "spend", *TYPES]])
def test_a_fitted_mixture_is_a_start_and_keeps_its_types_and_piles(columns):
    x = customers(holes=0.05)[0].assign(spend=lambda x: x.spend * (x.index % 3 > 0))[columns]
    start = fit_select(x, 2, init="kmeans++", max_iter=2).best
    step = fit_select([x[:99], x[99:]], models=start.model, init=start, max_iter=1, tol=0).best
    r = start.predict_proba(x.dropna(how="all"))
    assert_allclose(step.weights, np.sort(r.mean(0))[::-1], rtol=1e-6)
    assert step.transform.items.listed == start.transform.items.listed
    other = x[x.plan != "pro"][columns[::-1]]  # other levels, so the start is the mixture's partition
    assert fit_select(other, models=start.model, init=start).best.column_types == start.column_types
    with pytest.raises(ValueError, match="takes other columns"):
        fit_select(x.drop(columns="plan"), init=start)


def test_a_gaussian_start_is_refused_with_its_remedy():
    x = customers(60)[0][["age", "plan"]]
    with pytest.raises(ValueError, match=r"discrete: plan. Pass its predict"):
        fit_select(x, init=GaussianMixture(2, 2))
