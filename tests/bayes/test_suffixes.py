"""+t, +log and +noise models under a prior, against SciPy's densities and the prior's recipe in docs/priors.md."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from tests.bayes.evidence import MEAN_SD, RATE, covariance_scale
from tests.oracles import clusters
from torchgmm import GaussianMixture, Prior, fit_select, load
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
    x, rng, m = np.r_[COLUMN[:9], COLUMN[30:36] if k == 2 else [], 14], np.random.default_rng(0), 60_000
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
    assert -0.4 * k < elbo - (evidence + jacobian) < 0.1


@pytest.mark.parametrize("model", ["E+t", "E+noise", "E+log+t+noise"])
def test_known_groups_give_a_generic_optimisers_mode(model):
    x, labels, student, noise = COLUMN, (np.arange(len(COLUMN)) >= 30).astype(int), "+t" in model, "noise" in model

    def loss(v):
        weights, sd, share = expit([-v[0], v[0]]), np.exp(v[3] / 2), expit(v[5]) * noise
        own = (stats.t(dof_at(expit(v[4]))) if student else stats.norm).pdf((x - v[1:3][labels]) / sd) / sd
        u = RATE * covariance_scale(x[:, None])[0] / sd**2
        density = np.sum(np.log(weights) + stats.norm.logpdf(v[1:3], x.mean(), 2 * x.std())) + np.log(u) - u
        likelihood = np.log((1 - share) * weights[labels] * own + share / np.ptp(x)).sum()
        return -likelihood - density - stats.logistic.logpdf(v[4:]).sum()

    want = minimize(loss, [0, 0, 7, 0, 0, -2], tol=1e-9).x
    found = GaussianMixture.from_labels(np.exp(x) if "log" in model else x, labels, model, prior=Prior())
    figures = np.r_[found.weights.log().diff(), found.locations[:, 0], found.volume[0].log()]
    np.testing.assert_allclose(figures, want[:4], atol=1e-3)
    assert float(found.dof) == pytest.approx(dof_at(expit(want[4])) if student else np.inf, rel=1e-3)
    assert float(found.noise_weight) == pytest.approx(expit(want[5]) * noise, rel=1e-3)


def test_known_groups_get_logs_of_their_skewed_column():
    x, labels = clusters(400, 2, 2)
    logs = np.c_[x[:, 0], x[:, 1] - x[:, 1].min() + 0.5]
    found = GaussianMixture.from_labels(np.c_[np.exp(logs[:, 0]), logs[:, 1]], labels, "EEE+log", prior=Prior())
    want = GaussianMixture.from_labels(logs, labels, "EEE", prior=Prior())
    assert found.log_columns == [0]
    np.testing.assert_allclose(found.locations, want.means, atol=1e-5)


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


@pytest.fixture(scope="module")
def result():
    models = ["VVV+t+noise", "VVI+log", "VVI+log+t"]
    return fit_select(np.exp(X / 8), models=models, method="vi", init=LABELS, max_iter=10)


@pytest.mark.parametrize("model", ["VVV+t+noise", "VVI+log"])
def test_draws_and_intervals_are_in_the_datas_units(result, model):
    best = result[model]
    draws, table = best.posterior.sample(4000, seed=0), best.posterior.summary(level=0.8)
    assert set(draws) - {"weights", "means", "covariances"} == (
        {"locations"} if "log" in model else {"dof", "noise_weight"}
    )
    for name, values in draws.items():
        assert ((values.median(0)[0] - getattr(best, name)).abs() <= 0.3 * values.std(0)).all()
        last = values.reshape(len(values), -1)[:, -1]
        bounds = table[table["parameter"] == name.removesuffix("s")].iloc[-1][["lower", "upper"]]
        np.testing.assert_allclose([(last < bound).double().mean() for bound in bounds], [0.1, 0.9], atol=0.025)


def test_a_log_t_has_intervals_for_its_locations_but_no_means(result):
    best = result["VVI+log+t"]
    table = best.posterior.summary(draws=200).query("column == @best.log_columns[0]").set_index("parameter")
    assert np.isposinf(table.loc[["mean", "covariance"], ["mean", "lower", "upper"]]).all(axis=None)
    assert np.isfinite(table.loc["location", ["mean", "sd", "lower", "upper"]]).all(axis=None)


def test_the_predictive_density_averages_over_dof_and_noise():
    x, new = np.r_[COLUMN[:12], 9], np.array([-2, 0, 3, 8])
    posterior = fit_select(x, 1, "V+t+noise", "vi", max_iter=10).best.posterior
    draws = {name: values.numpy().reshape(-1, 1) for name, values in posterior.sample(20_000, seed=1).items()}
    dof, share = draws["dof"], draws["noise_weight"]
    density = stats.t.pdf(new, dof, draws["means"], (draws["covariances"] * (dof - 2) / dof) ** 0.5)
    want = np.log(((1 - share) * density + share / np.ptp(x)).mean(0))
    np.testing.assert_allclose(posterior.log_predictive(new, draws=8000), want, atol=0.03)


@pytest.mark.parametrize("model", ["VVV+t+noise", "VVI+log+t"])
def test_a_saved_posterior_gives_pyro_the_same_elbo(result, model, tmp_path):
    x, old = np.exp(X / 8), result[model].posterior
    result.save(tmp_path / "result")
    load(tmp_path / "result")[model].save(tmp_path / "mixture")
    new = load(tmp_path / "mixture").posterior
    assert np.array_equal(new.log_predictive(x, 8), old.log_predictive(x, 8))
    np.testing.assert_allclose(new.predict_proba(x, 8).sum(1), 1)
    program, guide = new.to_pyro(x)
    elbo = pyro.infer.Trace_ELBO(num_particles=400, vectorize_particles=True, max_plate_nesting=0)
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        row = result.table.set_index("model").loc[model]
        assert -elbo.loss(program, guide) == pytest.approx(row["elbo"], abs=0.15 + 3 * row["elbo_se"])
        assert set(pyro.infer.Predictive(program, guide=guide, num_samples=2)()) >= set(new.sample(1))


@pytest.mark.parametrize(("method", "suffix"), [("map", "+t"), ("map", "+noise"), ("vi", "+log")])
def test_by_default_one_group_of_another_shape_is_one_cluster(method, suffix):
    rng = np.random.default_rng(1)
    x = {
        "+t": rng.standard_t(3, 600),
        "+log": rng.lognormal(0, 0.8, 300),
        "+noise": np.r_[rng.standard_normal(400), rng.uniform(-20, 20, 100)],
    }[suffix]
    result = fit_select(x, [1, 2, 3], method=method)
    assert (result.best.model, result.best.n_components) == ("E" + suffix, 1)
    assert result.table[~result.table["model"].str.contains("+", regex=False)].iloc[0]["n_components"] > 1


def test_logs_that_change_nothing_do_not_win_by_chance():
    for seed in range(3):
        x = 1000 + np.random.default_rng(seed).standard_normal(100)
        assert fit_select(x, 1, method="vi").best.model == "E"
