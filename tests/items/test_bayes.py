"""MAP and VI with discrete columns, against closed forms, enumeration and a generic optimiser."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import betaln, comb, gammaln, log_softmax, logsumexp, polygamma, softmax

import torchgmm
from tests.items.cases import TYPES, customers, likert, log_joint, log_likelihood
from tests.items.test_fits import highest, ordinal_mixture
from tests.saved_files import contents
from torchgmm import Prior, fit_select
from torchgmm.bayes.results import joined
from torchgmm.bayes.target import Target
from torchgmm.data.column_types import ColumnTypes
from torchgmm.data.prepare import make_source

pytest.importorskip("pyro")
X = customers(150, holes=0.1)[0]
PILED = X.assign(spend=X.spend * (np.arange(150) % 3 > 0))
CLIPPED = X.drop(columns="spend").assign(age=X.age.clip(37))


def multinomial_evidence(frame, concentration):
    counts = [frame[name].value_counts().to_numpy() for name in frame]
    log_beta = lambda a: gammaln(a).sum() - gammaln(a.sum())  # noqa: E731
    return sum(log_beta(own + concentration) - log_beta(np.full(len(own), concentration)) for own in counts)


@pytest.mark.parametrize("columns", [["plan", "member", "rating"], list(X)])
def test_the_mode_is_the_fixed_point_of_em_with_pseudo_rows(columns):
    x, weight, prior = X[columns], 1.0 + np.arange(150) % 3, Prior(concentration=3, level_concentration=0.4)
    options = {"column_types": dict.fromkeys(TYPES, "nominal"), "sample_weight": weight, "prior": prior, "tol": 1e-10}
    gmm = fit_select(x, 2, "LCA" if len(columns) == 3 else "VVV", "map", **options).best
    r = softmax(log_joint(gmm, x), 1) * (weight * x.notna().any(axis=1).to_numpy())[:, None]
    assert_allclose(gmm.weights, (r.sum(0) + 3) / (r.sum() + 6), atol=1e-5)
    for name, found in gmm.probabilities.items():
        counts = r.T @ np.stack([x[name] == level for level in found], 1) + 0.4
        assert_allclose(found, counts / counts.sum(1, keepdims=True), atol=1e-5)


def test_no_ordinal_classes_have_a_higher_posterior():
    x, labels = likert(200)
    x, sd = torch.tensor(x).double(), (2 * polygamma(1, 0.5)) ** 0.5

    def at(v):
        log_weights, intercepts, slopes = v[:3].log_softmax(0), v[3:43].view(8, 5), v[43:].view(3, 8)
        slopes = slopes - slopes.mean(0)
        prior = log_weights.sum() + intercepts.log_softmax(1).sum() / 2 - (slopes / sd).square().sum() / 2
        return ordinal_mixture(x, log_weights, intercepts, slopes) + prior

    gmm = fit_select(x, 3, "LCA", "map", column_types="ordinal").best
    logs = np.log(np.stack(list(gmm.probabilities.values()), 1))
    found = np.r_[np.log(gmm.weights.numpy()), logs.mean(0).ravel(), (logs[..., 1] - logs[..., 0]).ravel()]
    start = np.r_[np.zeros(43), np.stack([x.numpy()[labels == k].mean(0) for k in range(3)]).ravel()]
    assert float(at(torch.tensor(found))) == pytest.approx(highest(at, start), abs=2e-3)


def test_one_class_has_the_dirichlet_multinomial_evidence_and_beta_intervals():
    x, prior = X[list(TYPES)], Prior(level_concentration=2)
    result = fit_select(x, 1, "LCA", "vi", column_types=TYPES, prior=prior)
    assert result.rows[0]["elbo"] == pytest.approx(multinomial_evidence(x, 2.0), abs=0.06)
    found = result.best.posterior.summary().set_index("column")
    for name in "plan", "rating":
        counts = x[name].value_counts().sort_index() + 2
        wanted = stats.beta(counts, counts.sum() - counts).interval(0.9)
        assert_allclose(found[found.index.str.startswith(name, na=False)][["lower", "upper"]].T, wanted, atol=0.01)


def test_one_cluster_has_the_evidence_of_its_two_parts():
    both = fit_select(X, 1, "EEE", "vi", column_types=TYPES).rows[0]["elbo"]
    measured = fit_select(X[["age", "spend"]], 1, "EEE", "vi").rows[0]["elbo"]
    assert both == pytest.approx(measured + multinomial_evidence(X[list(TYPES)], 0.5), abs=0.1)


def test_the_elbo_of_two_classes_is_just_below_the_enumerated_evidence():
    patterns, counts = np.array([[0, 0, 0], [1, 1, 1], [0, 0, 1], [1, 0, 1], [0, 1, 0]]), np.array([22, 14, 3, 2, 2])
    first = np.array(list(product(*map(range, counts + 1))))  # how many rows of each pattern are in class 0
    terms = np.log(comb(counts, first)).sum(1) + betaln(first.sum(1) + 1, (counts - first).sum(1) + 1)
    terms += sum(betaln(own @ patterns + 1, own @ (1 - patterns) + 1).sum(1) for own in (first, counts - first))
    result = fit_select(patterns, 2, "LCA", "vi", sample_weight=counts, prior=Prior(level_concentration=1))
    assert 0 < logsumexp(terms) - result.rows[0]["elbo"] < 1


def test_ordinal_classes_have_the_evidence_of_draws_from_their_prior():
    patterns, counts = np.array([[0, 0], [2, 2], [1, 1], [0, 1], [2, 1]]), np.array([9, 7, 2, 2, 1])
    rng, m, prior = np.random.default_rng(0), 200_000, Prior(concentration=4, level_concentration=2)
    slopes = rng.normal(0, (2 * polygamma(1, 2)) ** 0.5, (m, 2, 2, 1))
    logits = np.log(rng.dirichlet([2] * 3, (m, 1, 2))) + (slopes - slopes.mean(1, keepdims=True)) * np.arange(3)
    joint = log_softmax(logits, 3)[:, :, [0, 1], patterns].sum(3) + np.log(rng.dirichlet([4, 4], m))[..., None]
    evidence = logsumexp(logsumexp(joint, 1) @ counts) - np.log(m)
    result = fit_select(patterns, 2, "LCA", "vi", column_types="ordinal", sample_weight=counts, prior=prior)
    assert result.rows[0]["elbo"] + result.best.posterior.shortfall == pytest.approx(evidence, abs=0.25)


@pytest.mark.parametrize(("x", "model"), [(PILED, "EVE"), (X, "VVV+t"), (CLIPPED, "V")], ids=["pile", "t", "censored"])
def test_the_gradient_is_that_of_the_likelihood(x, model):
    like = fit_select(x, 1, init="kmeans++").transform
    result = fit_select(x, 2, model, column_types=like, init="kmeans++", max_iter=2)
    assert bool(like.items.piles) == (x is not X) and bool(like.items.censored) == (x is CLIPPED)
    target = Target.of(make_source(x, types=ColumnTypes(None, False, like=like)), Prior(), [result.winner.spec])
    layout, origin = joined(target, [result.winner])
    one = target.around(layout, type(origin)(*(None if own is None else own.clone() for own in origin)))
    assert one.width == result.best.n_parameters
    z = torch.tensor(np.random.default_rng(0).normal(0, 0.5, (1, one.width)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda z: sum(target.terms(one, z, True).values()), z, atol=1e-4, fast_mode=True)


@pytest.fixture(scope="module")
def piled():
    return fit_select(PILED, 2, "VVI+log", "vi", column_types=fit_select(PILED, 1, init="kmeans++").transform)


def test_draws_are_about_the_fit_with_its_piles(piled):
    gmm, draws = piled.best, piled.best.posterior.sample(2000, seed=0)
    assert piled.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(gmm, PILED))
    assert_allclose(draws["probabilities"].mean(0), np.hstack(list(gmm.probabilities.values())), atol=0.02)
    assert_allclose(draws["means"].mean(0), gmm.means, rtol=0.02)
    assert_allclose(draws["covariances"].mean(0), gmm.covariances, rtol=0.1)
    assert_allclose(gmm.posterior.predict_proba(PILED), gmm.predict_proba(PILED), atol=0.15)
    assert gmm.posterior.log_predictive(PILED).mean() == pytest.approx(gmm.log_prob(PILED).mean(), abs=0.02)
    assert not gmm.impute(PILED).isna().any(axis=None) and list(gmm.sample(5)[0]) == list(PILED)


def test_the_predictive_of_one_class_is_laplaces_rule():
    x = pd.DataFrame({"a": list("xxxxxxxxyyz" * 2), "b": list("uv" * 11)})
    posterior = fit_select(x, 1, "LCA", "vi", prior=Prior(level_concentration=1)).best.posterior
    assert_allclose(np.exp(posterior.log_predictive(x[7:11], 4000)), np.array([17, 5, 5, 3]) / 25 / 2, rtol=0.05)


def test_the_posterior_is_saved(piled, tmp_path):
    wanted = piled.best.posterior.summary(draws=20)
    for saved in piled, piled.best:
        saved.save(tmp_path / "file")
        gmm = getattr(loaded := torchgmm.load(tmp_path / "file"), "best", loaded)
        pd.testing.assert_frame_equal(gmm.posterior.summary(draws=20), wanted)
    gmm.posterior = None
    gmm.load_state_dict(piled.best.state_dict())
    pd.testing.assert_frame_equal(gmm.posterior.summary(draws=20), wanted)


def test_the_pyro_program_has_the_same_elbo(piled):
    from pyro.infer import Trace_ELBO

    torch.manual_seed(0)
    elbo = Trace_ELBO(num_particles=64, vectorize_particles=True, max_plate_nesting=0)
    assert -elbo.loss(*piled.best.posterior.to_pyro(PILED)) == pytest.approx(piled.rows[0]["elbo"], abs=0.4)


def test_a_stream_gives_the_mode_of_its_table(monkeypatch):
    options = {"n_components": 2, "models": "EEE", "method": "map", "column_types": TYPES, "tol": 1e-7}
    wanted = fit_select(X, **options).rows[0]["bic"]
    for module in ("prepare", "reader"):  # so that no row is kept
        monkeypatch.setattr(f"torchgmm.data.{module}.copy_budget", lambda device: 0)
    assert fit_select([X[:3], X[3:80], X[80:]], **options).rows[0]["bic"] == pytest.approx(wanted, abs=0.01)


def test_the_trait_has_no_prior():
    assert set(fit_select(likert(100)[0], 1, method="map").table.model) == {"LCA"}
    with pytest.raises(ValueError, match=r"no prior.*method='map'.*LCA"):
        fit_select(likert(100)[0], 1, "trait", "map")


def test_the_report_has_credible_intervals_and_sorting_keeps_them():
    result = fit_select(X, 2, "VVI", "vi", column_types=TYPES, max_iter=30)
    gmm, page = result.best, torchgmm.plot.report(result, X)
    for name in "weight", "age, mean", "member = True":
        assert "[" in page.partition(f"<th>{name}</th>")[2].partition("</tr>")[0]
    for column in "age", "member", "rating", "plan":
        twin = gmm.sorted_by(column)
        order = [0, 1] if torch.equal(twin.weights, gmm.weights) else [1, 0]
        assert_allclose(twin.posterior.predict_proba(X), gmm.posterior.predict_proba(X)[:, order])


@pytest.mark.parametrize("name", ["result_items_vi", "mixed_posterior", "mixed_classes"])
def test_files_of_version_3_open(name):
    """Never write a fixture again."""
    path = Path(__file__).parents[1] / "fixtures" / f"{name}_v3.safetensors"
    expected = json.loads(path.with_name("expected_items_v3.json").read_text())[name]
    gmm, rows = getattr(loaded := torchgmm.load(path), "best", loaded), pd.DataFrame(expected["rows"])
    assert contents(path).metadata["version"] == "3"
    assert_allclose(gmm(rows), expected["logits"], rtol=1e-9)
    if name == "mixed_classes":
        assert gmm.classes.tolist() == expected["classes"]
    else:
        assert_allclose(gmm.posterior.summary(draws=8)[["lower", "upper"]], expected["intervals"], rtol=1e-7)
