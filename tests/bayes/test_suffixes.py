"""+t, +log and +noise models under a prior, against SciPy's densities and the prior's recipe in docs/bayes.md."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, logit, logsumexp

from tests.bayes.evidence import MEAN_SD, RATE, covariance_scale
from tests.oracles import clusters
from torchgmm import GaussianMixture, Prior, fit_select
from torchgmm.bayes.results import joined
from torchgmm.bayes.target import Target
from torchgmm.data.prepare import make_source
from torchgmm.mixing.base import Mixing
from torchgmm.mixing.noise import WithNoise

pyro = pytest.importorskip("pyro")

RNG = np.random.default_rng(0)
X, LABELS = clusters(120, 2, 2, spread=8)
X = X + RNG.standard_t(3, X.shape) / 2
COLUMN = np.r_[RNG.standard_t(4, 30), 7 + RNG.standard_t(4, 20) / 2, RNG.uniform(-12, 18, 6)]


def dof_at(place):
    return 1 / (1 / 200 + place * (1 / 2.1 - 1 / 200))


def one_column_log_likelihood(x, weights, means, variances, dof, share):
    """(m,) for m mixtures. The first three are (m, K), and the others (m, 1) or None."""
    z = (x[:, None] - means[:, None]) / variances[:, None] ** 0.5
    density = stats.norm.pdf(z) if dof is None else stats.t.pdf(z, dof[..., None])
    density = (density * (weights / variances**0.5)[:, None]).sum(2)
    return np.log(density if share is None else (1 - share) * density + share / np.ptp(x)).sum(1)


@pytest.mark.parametrize(
    ("model", "missing", "equal"),
    [("VVV+t", 0, False), ("EVE+t+noise", 0.1, False), ("VVI+t", 0.1, True), ("EEE+noise", 0, True)],
)
def test_the_gradient_from_the_statistics_is_the_derivative(model, missing, equal):
    rng = np.random.default_rng(0)
    x, weight = np.where(rng.random(X.shape) < missing, np.nan, X), rng.uniform(0.5, 2, len(X))
    source = make_source(x, sample_weight=weight)
    [cell] = fit_select(x, models=model, method="map", init=LABELS, equal_weights=equal, max_iter=1).cells
    mixing = WithNoise.around(source, equal) if "noise" in model else Mixing(equal)
    target = Target.of(source, Prior(concentration=3), [cell.spec], mixing)
    one = target.around(*joined(target, [cell]))
    assert one.width == cell.spec.n_parameters(2, equal) - ("noise" in model)

    def density(parameterisation, z):
        return sum(target.terms(parameterisation, z, integrate=True).values())

    z = torch.tensor(rng.standard_normal((1, one.width)), requires_grad=True)
    steps, many = 1e-5 * torch.eye(one.width, dtype=z.dtype), one.repeat(one.width)
    differences = (density(many, z.detach() + steps) - density(many, z.detach() - steps)) / 2e-5
    torch.testing.assert_close(torch.autograd.grad(density(one, z), z)[0][0], differences, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("suffix", ["+t", "+noise", "+log+t+noise"])
def test_map_is_a_generic_optimisers_mode(suffix):
    x, student, noise = COLUMN, "+t" in suffix, "noise" in suffix

    def log_likelihood(v):
        dof, share = dof_at(expit(v[None, 5:6])) if student else None, expit(v[None, 6:]) if noise else None
        return one_column_log_likelihood(x, expit([[-v[0], v[0]]]), v[None, 1:3], np.exp(v[None, 3:5]), dof, share)[0]

    def loss(v):
        u = RATE * covariance_scale(x[:, None]) / np.exp(v[3:5])
        density = 3 * np.log(expit([-v[0], v[0]])) + stats.norm.logpdf(v[1:3], x.mean(), 2 * x.std()) + np.log(u) - u
        return -log_likelihood(v) - density.sum() - stats.logistic.logpdf(v[5:]).sum()

    want = minimize(loss, [-0.5, 0, 7, 0, -1, 0, -2], tol=1e-9).x
    rows, jacobian = (np.exp(x), -x.sum()) if "log" in suffix else (x, 0)
    result = fit_select(rows, 2, "V" + suffix, "map", prior=Prior(concentration=3), tol=1e-10)
    best = result.best
    np.testing.assert_allclose(np.r_[best.weights.log().diff(), best.locations[:, 0]], want[:3], atol=1e-4)
    np.testing.assert_allclose(best.volume.log(), want[3:5], atol=1e-4)
    assert float(best.dof) == pytest.approx(dof_at(expit(want[5])) if student else np.inf, rel=1e-3)
    assert float(best.noise_weight) == pytest.approx(expit(want[6]) * noise, rel=1e-3)
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(want) + jacobian, abs=1e-3)


@pytest.mark.parametrize(("suffix", "k"), [("+t", 1), ("+noise", 1), ("+log+t+noise", 1), ("+t+noise", 2)])
def test_the_elbo_is_just_below_the_evidence(suffix, k):
    """The evidence is the likelihood's average over draws of the prior, with most means drawn near the clusters."""
    x, rng, m = np.r_[COLUMN[:9], COLUMN[30:36] if k == 2 else [], 14], np.random.default_rng(0), 150_000
    proposal = stats.t(3, np.array([0, 7])[:k], 0.6)
    means = proposal.rvs((m, k), random_state=rng)
    ratios = (stats.norm.logpdf(means, x.mean(), MEAN_SD * x.std()) - proposal.logpdf(means)).sum(1)
    variances = RATE * covariance_scale(x[:, None]) / rng.exponential(size=(m, k))
    dof = dof_at(rng.random((m, 1))) if "+t" in suffix else None
    share = rng.random((m, 1)) if "noise" in suffix else None
    logs = ratios + one_column_log_likelihood(x, rng.dirichlet(np.ones(k), m), means, variances, dof, share)
    evidence = logsumexp(logs) - np.log(m / k)  # the proposal covers one of the K! orders
    rows, jacobian = (np.exp(x), -x.sum()) if "log" in suffix else (x, 0)
    elbo = fit_select(rows, k, "V" + suffix, "vi").rows[0]["elbo"]
    print(elbo - evidence - jacobian)
    assert -0.4 * k < elbo - (evidence + jacobian) < 0.1


def test_a_flat_prior_gives_the_fit_of_em():
    options = {"models": ["VVV+t", "VVI+noise"], "init": LABELS}
    assert fit_select(X, method="map", prior=Prior.flat(), **options).rows == fit_select(X, **options).rows


def test_weights_and_streams_are_the_rows_they_stand_for():
    rng = np.random.default_rng(0)
    x, counts = np.where(rng.random(X.shape) < 0.05, np.nan, np.exp(X / 3)), rng.integers(0, 3, len(X))
    options = {"models": "VVV+log+t+noise", "method": "vi", "tol": 0, "max_iter": 10}
    [weighted] = fit_select(x, sample_weight=counts, init=LABELS, **options).rows
    [streamed] = fit_select(np.array_split(x.repeat(counts, 0), 3), init=LABELS.repeat(counts), **options).rows
    assert streamed["elbo"] == pytest.approx(weighted["elbo"], abs=0.05)


def test_a_prior_fits_cells_that_em_cannot():
    x, models = np.repeat(RNG.random((4, 2)) + 1, 5, 0), ["VVV+t", "VVI+log+noise"]
    assert fit_select(x, [1, 5], models, init="kmeans++", reg_covar=0).table["bic"].isna().any()
    assert fit_select(x, [1, 5], models, "map", init="kmeans++", reg_covar=0, max_iter=5).table["bic"].notna().all()
