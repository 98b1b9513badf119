"""`fit_select` and `from_labels` under a prior."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import norm

import torchgmm
from tests.bayes.evidence import covariance_scale, simulate
from tests.oracles import MODELS, clusters, log_likelihood
from torchgmm import GaussianMixture, Prior, fit_select
from torchgmm.bayes import mode
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.tensors import each
from torchgmm.data.prepare import make_source
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.search.options import Options

pyro = pytest.importorskip("pyro")

X, LABELS = clusters(150, 3, 2, spread=4)
RNG = np.random.default_rng(0)
SINGULAR = {
    "more columns than rows": RNG.standard_normal((5, 6)),
    "four distinct rows": np.repeat(RNG.standard_normal((4, 2)), 10, 0),
    "a cluster on a line": np.r_[RNG.standard_normal((30, 2)), 20 + RNG.standard_normal((30, 1)) * [1, 2]],
}


def column(result, name):
    return result.table.set_index(["model", "n_components"])[name].sort_index()


@pytest.mark.parametrize("options", [{}, {"tol": 1.0}, {"tol": 0, "max_iter": 3, "init": "kmeans++"}])
def test_a_flat_prior_gives_the_mle(options):
    em, flat = fit_select(X, [1, 3], **options), fit_select(X, [1, 3], method="map", prior=Prior.flat(), **options)
    np.testing.assert_allclose(column(flat, "log_likelihood"), column(em, "log_likelihood"), atol=1e-3, rtol=0)


def test_a_loose_tol_stops_even_the_winner():
    assert fit_select(X[:60], 3, "VVV", "vi", tol=100.0).rows[0]["n_iter"] == 10


def test_svi_alone_climbs_to_the_mle_and_a_failed_cell_spoils_no_other(monkeypatch):
    monkeypatch.setattr(Target, "log_prior", lambda self, parameterisation, point: torch.zeros_like(parameterisation.k))
    mixtures = [GaussianMixture.from_labels(X, LABELS, model) for model in MODELS]
    cells = [FitResult(m.fit_spec, "ok", each(torch.Tensor.detach, m.working_parameters())) for m in mixtures]
    broken = {"VVI", "VEE", "EEV"}
    for cell in cells:
        if cell.spec.model.name in broken:
            cell.parameters = cell.parameters._replace(variance=cell.parameters.variance * torch.nan)
    mode.find_modes(Target.of(make_source(X), Prior(), []), cells, Options(Gaussian(), tol=1e-6))
    em = column(fit_select(X, init=LABELS, tol=1e-8), "log_likelihood")
    for cell in cells:
        if cell.spec.model.name in broken:
            assert (cell.status, cell.parameters) == ("singular covariance", None)
        else:
            assert cell.log_likelihood == pytest.approx(em[cell.spec.model.name, 2], abs=1e-4)


def test_map_is_a_generic_optimisers_mode():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 1, 12), rng.normal(4, 0.3, 5)]
    prior = Prior(concentration=3, mean_sd=0.7, rate=0.4)

    def loss(v):
        weights, means, variances = np.exp([0, v[0]]) / (1 + np.exp(v[0])), v[1:3], np.exp(v[3:])
        u = prior.rate * covariance_scale(x) / variances
        density = 3 * np.log(weights) + norm.logpdf(means, x.mean(), 0.7 * x.std()) + np.log(u) - u
        return -np.log(norm.pdf(x[:, None], means, variances**0.5) @ weights).sum() - density.sum()

    want = minimize(loss, [-1, 0, 4, 0, -1], tol=1e-9).x
    best = fit_select(x, 2, "V", "map", prior=prior, tol=1e-10).best
    found = np.r_[best.weights.log().diff(), best.means[:, 0], best.volume.log()]
    np.testing.assert_allclose(found, want, atol=1e-4)


@pytest.mark.parametrize("case", SINGULAR)
def test_every_cell_is_finite_where_em_has_no_fit(case):
    x, ks = SINGULAR[case], [1, 2, 5]
    assert fit_select(x, ks, init="kmeans++", reg_covar=0).table["bic"].isna().any()
    result = fit_select(x, ks, method="map", init="search" if len(x) < 10 else "kmeans++")
    assert set(result.table["status"]) <= {"ok", "regularized"}
    for key in (("VVV", 5), ("EVE", 2), ("VEI", 5)):
        assert column(result, "log_likelihood")[key] == pytest.approx(log_likelihood(result[key], x), abs=1e-6)


@pytest.mark.parametrize("method", ["map", "vi"])
def test_one_gaussian_with_a_collinear_column_is_one_cluster(method):
    x = np.random.default_rng(3).standard_normal((200, 2))
    assert fit_select(np.c_[x, x @ [1, 2]], [1, 2, 3], ["EII", "EEE", "VVV"], method).best.n_components == 1


@pytest.mark.parametrize("method", ["map", "vi"])
def test_round_models_keep_a_constant_column(method):
    x = np.c_[X, np.full(len(X), 0.1)]
    em, found = (fit_select(x, models=["EII", "VII"], method=own, init=LABELS) for own in ("em", method))
    np.testing.assert_allclose(column(found, "log_likelihood"), column(em, "log_likelihood"), atol=0.2, rtol=0)


def test_map_does_not_choose_a_fit_to_noise(tmp_path):
    result = fit_select(np.random.default_rng(0).standard_normal((12, 2)), [1, 5], ["EII", "EEV"], "map")
    assert result.table["bic"].min() < result.rows[0]["bic"] and "passed over" in result.summary()
    assert result.best.n_components == result["EEV"].n_components == 1 and result["EEV", 5].n_components == 5
    result.save(tmp_path / "result")
    assert torchgmm.load(tmp_path / "result").rows == result.rows


def test_the_elbo_picks_the_true_model():
    x, *_ = simulate("VEE", 600, 3, 2, seed=0)
    result = fit_select(x, [1, 2, 3], ["VII", "EEE", "VEE", "VVV"], "vi")
    assert (result.best.model, result.best.n_components) == ("VEE", 2)
    assert result.table["elbo"].is_monotonic_decreasing
    assert result.rows[0]["elbo_se"] < 0.05
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-6)
    assert "poor" not in result.summary()


@pytest.mark.parametrize("method", ["map", "vi"])
def test_weights_and_streams_are_the_rows_they_stand_for(method):
    rng = np.random.default_rng(0)
    x, counts = np.where(rng.random(X.shape) < 0.05, np.nan, X), rng.integers(0, 3, len(X))
    options = {"models": ["VVI", "VVV", "VEV"], "method": method, "tol": 0, "max_iter": 20}
    weighted = fit_select(x, sample_weight=counts, init=LABELS, **options)
    streamed = fit_select(np.array_split(x.repeat(counts, 0), 3), init=LABELS.repeat(counts), **options)
    name = weighted.criterion
    np.testing.assert_allclose(column(streamed, name), column(weighted, name), atol=1e-2, rtol=0)
    assert set(weighted.table["n_iter"]) == {20}
    assert set(weighted.table["status"]) == {"max_iter"}
    assert len(weighted.history) == 20


def test_known_groups_with_a_prior():
    x, labels = X[:7, :1], np.array(list("aaaaaab"))
    with pytest.raises(ValueError, match="singular"):
        GaussianMixture.from_labels(x, labels, "V", reg_covar=0)
    mixture = GaussianMixture.from_labels(x, labels, "V", prior=Prior(mean_sd=1e6))
    want = (np.array([6 * x[:6].var(), 0]) + 0.1 * covariance_scale(x)) / [8, 3]
    np.testing.assert_allclose(mixture.volume, want, rtol=1e-4)
    np.testing.assert_allclose(mixture.weights, [7 / 9, 2 / 9], rtol=1e-4)
    assert mixture.classes.tolist() == ["a", "b"]
    for model in ("VVV", "VVE"):
        assert GaussianMixture.from_labels(X[:5], [0, 0, 1, 1, 2], model, prior=Prior()).log_prob(X).max() < np.inf


def test_the_summary_warns_of_a_poor_approximation_and_of_a_strong_prior():
    assert "approximation is poor" in fit_select(X[:40], 6, "VVV", "vi", max_iter=10).summary()
    assert "prior shapes this fit" in fit_select(X, 2, "VVV", "map", prior=Prior(rate=50)).summary()


@pytest.mark.parametrize("rows", [10, 150])
def test_a_distant_cluster_does_not_widen_the_others(rows):
    x, labels = np.r_[X, X[:rows] + np.array([1e5, 0, -1e3])], np.r_[LABELS, [2] * rows]
    em, found = (fit_select(x, models="VVV", method=method, init=labels) for method in ("em", "map"))
    ratios = found.best.covariances.diagonal(0, 1, 2) / em.best.covariances.diagonal(0, 1, 2)
    np.testing.assert_allclose(ratios[em.best.weights * len(x) > 20], 1, atol=0.15)


@pytest.mark.parametrize("models", ["VVV", ["EII", "VVI", "VVV"]])
def test_a_typo_that_the_sample_misses_gets_its_own_component(models):
    x, labels = clusters(20_000, 2, 2, spread=8)
    want = fit_select(x, models="VVV", init=labels).best.covariances
    x[77, 1] = 1e7
    found = fit_select(x, [2, 3], models, "map")["VVV", 3]
    np.testing.assert_allclose(found.covariances[:2], want, atol=0.03)


def test_the_prior_does_not_charge_a_stray_row_by_the_number_of_rows():
    x = np.r_[np.random.default_rng(0).standard_normal(3000), 1e6]
    labels = np.r_[np.zeros(3000, int), 1]
    best = fit_select(x, models="E", method="vi", init=labels).rows[0]
    sd, offsets = (x[-1] - x.mean()) / 3, np.array([x[:-1].mean(), x[-1]]) - x.mean()

    def log_joint(log_variance):  # with the weights and means integrated out
        u, squares = (
            0.05 * covariance_scale(x[:, None])[0] / np.exp(log_variance),
            3000 * x[:-1].var() / np.exp(log_variance),
        )
        return np.log(u) - u - (squares + 2999 * (np.log(2 * np.pi) + log_variance) + np.log(3000)) / 2

    grid = np.linspace(-0.3, 0.3, 601)
    evidence = logsumexp(log_joint(grid), b=1e-3) + norm.logpdf(offsets, 0, sd).sum() + np.log(2 / (3001 * 3002))
    assert best["elbo"] == pytest.approx(evidence, abs=0.2)


def test_nearly_collinear_columns_keep_their_thin_directions():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 9)) @ rng.standard_normal((9, 10)) + 0.3 * rng.standard_normal((200, 10))
    ratios = np.linalg.eigvals(np.linalg.solve(np.cov(x.T), fit_select(x, 1, "VVV", "map").best.covariances[0]))
    np.testing.assert_allclose(ratios, 1, atol=0.06)


def test_global_state_is_left_alone_and_the_seed_decides():
    options = {"n_components": 2, "models": "EEE", "method": "vi", "init": "kmeans++", "max_iter": 10}
    with pyro.get_param_store().scope():
        mine, random, settings = pyro.param("loc", torch.ones(2)), torch.get_rng_state(), pyro.settings.get()
        with torch.inference_mode(), pyro.poutine.trace() as outer:
            first = fit_select(X, **options)
        assert list(pyro.get_param_store().keys()) == ["loc"] and pyro.param("loc") is mine
    assert not outer.trace.nodes and pyro.settings.get() == settings and torch.equal(torch.get_rng_state(), random)
    assert fit_select(X, **options).rows == first.rows != fit_select(X, seed=1, **options).rows


@pytest.mark.parametrize(
    ("width", "options", "remedy"),
    [
        (60, {"method": "vi", "models": "VVV"}, "too wide for VI.*reduce="),
        (20_000, {"method": "map", "models": "VVV"}, "GB.*reduce="),
        (60, {"method": "map"}, "reduce="),
        (3, {"method": "vi", "models": "subspace"}, "by EM"),
        (5, {"method": "map", "models": "FA1", "n_components": 1}, "FA1 have no prior.*by EM"),
        (3, {"method": "vi", "prior": Prior.flat()}, "no evidence"),
        (3, {"method": "map", "prior": {"rate": 1}}, "torchgmm.Prior"),
        (3, {"prior": Prior()}, "uses no prior"),
    ],
)
def test_refusals(width, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        fit_select(np.random.default_rng(0).standard_normal((80, width)), **options)


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, "1", True])
def test_a_prior_is_a_distribution(value):
    with pytest.raises(ValueError, match="rate="):
        torchgmm.Prior(rate=value)


def test_without_pyro_em_and_saved_posteriors_work(tmp_path):
    fit_select(X, 1, "EII", "vi").save(tmp_path / "result")
    script = f"""
import sys; sys.modules["pyro"] = None
import torchgmm
x = torchgmm.load({str(tmp_path / "result")!r}).best.posterior.sample(20)["means"][:, 0]
torchgmm.fit_select(x, 1, "EII")
torchgmm.fit_select(x, 1, "EII", "map")
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "method='map' needs Pyro" in error and "pip install pyro-ppl" in error
