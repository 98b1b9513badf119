"""One-step estimates and their standard errors, against a generic optimiser, poLCA and simulation."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import softmax
from torch.distributions import Normal

from tests.covariates.cases import CENTRES, ODDS, answers, design, figures, simulated
from torchgmm import fit_select


def by_brute_force(log_density, start, z, weight):
    """The log-likelihood, coefficients (2, 4) and their standard errors, from BFGS and the whole Hessian."""
    scale, matrix, weight = np.array([1, 10, 1, 1]), design(z), torch.tensor(weight)

    def loss(theta):
        odds = torch.tensor(matrix / scale) @ torch.cat([theta.new_zeros(1, 4), theta[:8].view(2, 4)]).T
        return -weight @ (odds.log_softmax(1) + log_density(theta[8:])).logsumexp(1)

    def with_gradient(theta):
        gradient, value = torch.func.grad_and_value(loss)(torch.tensor(theta))
        return float(value), gradient.numpy()

    best = minimize(with_gradient, np.r_[(ODDS[1:] * scale).ravel(), start], jac=True, method="BFGS")
    hessian = torch.autograd.functional.hessian(loss, torch.tensor(best.x)).numpy()
    return (
        -best.fun,
        best.x[:8].reshape(2, 4) / scale,
        np.linalg.inv(hessian).diagonal()[:8].reshape(2, 4) ** 0.5 / scale,
    )


def check(result, expected, n_parameters):
    log_likelihood, coefficients, errors = expected
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood, abs=1e-3)
    assert result.rows[0]["n_parameters"] == result.best.n_parameters == n_parameters
    assert_allclose(figures(result.best) / errors, coefficients / errors, atol=0.03)
    assert_allclose(figures(result.best, "se"), errors, rtol=0.005)


def test_gaussians_with_weights_and_missing_cells_agree_with_a_generic_optimiser():
    x, z, _ = simulated(600, spread=2.5)
    x[::7, 0], weight = np.nan, 1.0 + np.arange(len(x)) % 3
    rows, observed = torch.tensor(np.nan_to_num(x))[:, None], torch.tensor(~np.isnan(x))[:, None]

    def log_density(theta):
        return (Normal(theta[:6].view(3, 2), theta[6:].exp()).log_prob(rows) * observed).sum(2)

    expected = by_brute_force(log_density, np.r_[2.5 * CENTRES.ravel(), 0, 0], z, weight)
    check(fit_select(x, 3, "EEI", covariates=z, sample_weight=weight), expected, 16)


def test_latent_classes_agree_with_a_generic_optimiser():
    _, z, truth = simulated(900)
    x = answers(truth)

    def log_density(theta):
        return torch.tensor(x) @ theta.view(3, 6).T - theta.view(3, 6).exp().log1p().sum(1)

    expected = by_brute_force(log_density, np.r_[[1] * 6, [-1] * 6, [1, -1] * 3], z, np.ones(len(x)))
    check(fit_select(x, 3, covariates=z), expected, 26)


def test_the_election_has_polcas_coefficients(shared):
    expected = shared.reference("latent_classes")["election_party"]
    table = pd.read_csv(shared.path("items/election.csv"))
    x = table.iloc[:, :12].dropna()
    result = fit_select(x, 3, covariates=table["PARTY"][x.index])  # which leaves out those without a party
    assert (result.n, result.best.n_parameters) == (expected["n_rows"], expected["n_parameters"])
    assert result.rows[0]["log_likelihood"] == pytest.approx(expected["loglik"], abs=0.01)
    assert_allclose(result.best.weights, expected["weights"], atol=1e-3)
    assert_allclose(figures(result.best), np.c_[expected["intercept"], expected["slope"]][1:], atol=0.01)


def test_intervals_cover_the_true_odds():
    covered = []
    for seed in range(30):
        x, z, truth = simulated(400, seed, spread=2.0, k=2)
        mixture = fit_select(x, models="EII", covariates=z, init=truth).best.sorted_by(0)
        covered.append(abs(figures(mixture) - ODDS[1]) < 1.96 * figures(mixture, "se"))
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize(
    "model, options",
    [
        ("VVV", {}),
        ("EVE+t", {"standardize": True}),
        ("VVI+log+noise", {}),
        ("AkBkQkD", {"dims": 1}),
        ("EEI", {"reduce": 2}),
        ("VVI+log", {"column_types": {2: "nominal", 3: "ordinal"}}),
    ],
)
def test_every_family_climbs_to_where_the_coefficients_have_no_gradient(model, options):
    x, z, truth = simulated(400)
    x = np.c_[x + 10, answers(truth)[:, :2]] if "column_types" in options else x + 10
    result = fit_select(x, models=model, covariates=z, init=truth, tol=1e-7, **options)
    mixture, matrix = result.best, design(z)
    assert (np.diff(result.history) > -1e-9).all()
    assert mixture.log_prob(x, z).sum() == pytest.approx(result.rows[0]["log_likelihood"], abs=1e-6)
    prior = softmax(np.c_[np.zeros(len(x)), matrix @ figures(mixture).T], 1)
    clustered = 1 - mixture.noise_probability(x, z)[:, None] if "noise" in model else 1
    assert_allclose((clustered * (mixture.predict_proba(x, z) - prior)).T @ (matrix / matrix.max(0)), 0, atol=0.01)
    assert_allclose(figures(mixture, "se")[:, 1], 0.018, atol=0.006)


def test_a_search_by_way_of_samples_keeps_each_row_with_its_covariates():
    x, z, truth = simulated(14_000)
    weight = np.arange(len(x)) % 5 > 0
    found, expected = (
        fit_select(x, 3, "EEE", covariates=z, sample_weight=weight, init=own) for own in ("search", truth)
    )
    assert_allclose(figures(found.best), figures(expected.best), atol=2e-3)
    assert (abs(figures(found.best) - ODDS[1:]) < 3 * figures(found.best, "se")).all()


def test_bic_counts_the_slopes_and_finds_the_clusters():
    x, z, _ = simulated(300)
    result, plain = (fit_select(x, range(1, 5), "EII", covariates=own) for own in (z, None))
    both = result.table.merge(plain.table, on="n_components")
    assert (both["n_parameters_x"] - both["n_parameters_y"] == 3 * (both["n_components"] - 1)).all()
    assert result.best.n_components == 3 and result[("EII", 1)].coefficients.empty
    assert result["EII", 2].coefficients["se"].isna().all()


def test_rows_that_repeat_are_told_apart_by_their_covariates():
    _, z, truth = simulated(200, k=2)
    x, counts = answers(truth), 1 + np.arange(200) % 3
    weighted = fit_select(x, 2, covariates=z, sample_weight=counts)
    repeated = fit_select(x.repeat(counts, 0), 2, covariates=z.loc[z.index.repeat(counts)])
    pd.testing.assert_frame_equal(weighted.best.coefficients, repeated.best.coefficients, rtol=0.01, atol=2e-3)


@pytest.mark.parametrize("code", [None, -99])
def test_a_row_that_lacks_a_covariate_is_labelled_but_not_fitted(code):
    x, z, _ = simulated(200, k=2)
    holes = z.assign(age=z["age"].mask(z.index < 10, code), region=z["region"].mask(z.index.isin(range(5, 20))))
    result, rest = (
        fit_select(x, 2, "EII", covariates=holes, missing=code),
        fit_select(x[20:], 2, "EII", covariates=z[20:]),
    )
    assert (result.n, result.sizes) == (180, rest.sizes) and "20 of 200" in result.summary()
    assert "weights" not in result.summary()
    assert_allclose(figures(result.best), figures(rest.best), atol=5e-3)
    assert (result.labels == np.r_[result.best.predict(x[:20]), rest.labels]).all()


def test_only_the_odds_of_a_level_that_a_cluster_lacks_are_unbounded():
    x, z, truth = simulated(300, spread=8, k=2)
    z.loc[(truth == 1) & (z["region"] == "c"), "region"] = "a"
    result = fit_select(x, 2, "EII", covariates=z)
    assert np.isinf(figures(result.best, "se")[0]).tolist() == [False, False, False, True]
    assert "no limit to some odds for region = c" in result.summary()


def test_a_covariate_that_parts_the_clusters_has_no_finite_error():
    x, _, truth = simulated(200, spread=8, k=2)
    result = fit_select(x, 2, "EII", covariates=truth + np.random.default_rng(0).uniform(0, 0.8, 200))
    assert (result.labels == truth).all() and np.isinf(figures(result.best, "se")).all()
