"""Fitting +t, +log, +noise and factor models, against SciPy's densities and generic optimisers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logsumexp
from scipy.stats import multivariate_normal, multivariate_t
from sklearn.decomposition import PCA, FactorAnalysis

from tests.oracles import MODELS, clusters
from torchgmm import fit_select

SUFFIXES = ["+t", "+log", "+noise", "+log+t+noise"]


def awkward(n=150, d=2, seed=0, holes=0.0):
    """Two positive, skewed groups with heavy tails and a few strays."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 2
    x = 5 * labels[:, None] + rng.normal(size=(n, d)) / np.sqrt(rng.chisquare(5, (n, 1)) / 5)
    x[: n // 15] = rng.uniform(-12, 15, (n // 15, d))
    x[:, 1:][rng.random((n, d - 1)) < holes] = np.nan
    return np.exp(x / 5), labels


def log_likelihood(x, weights, locations, scales, dof=np.inf, share=0.0, logged=()):
    x, logged = x.copy(), list(logged)
    x[:, logged] = np.log(x[:, logged])
    total, widths = -np.nansum(x[:, logged]), np.nanmax(x, 0) - np.nanmin(x, 0)
    for seen in np.unique(~np.isnan(x), axis=0):
        rows = x[(np.isnan(x) != seen).all(1)][:, seen]
        parts = [(mean[seen], scale[np.ix_(seen, seen)]) for mean, scale in zip(locations, scales, strict=True)]
        laws = [multivariate_t(*part, df=dof) if np.isfinite(dof) else multivariate_normal(*part) for part in parts]
        density = np.array([np.atleast_1d(law.logpdf(rows)) for law in laws]) + np.log(weights)[:, None]
        total += np.log((1 - share) * np.exp(logsumexp(density, 0)) + share / widths[seen].prod()).sum()
    return total


def parameters(result, cell):
    """The arguments of `log_likelihood`, in the data's units or their logs."""
    p, transform = cell.parameters, cell.transform or result.transform
    scale = transform.scale.numpy()
    return {
        "weights": p.weight.numpy(),
        "locations": p.mean.numpy() * scale + transform.centre.numpy(),
        "scales": p.covariance().numpy() * np.outer(scale, scale),
        "dof": np.inf if p.dof is None else float(p.dof[0]),
        "share": 0.0 if cell.background is None else float(cell.background.share),
        "logged": np.flatnonzero(transform.log_columns),
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("d", "holes"), [(1, 0), (3, 0), (3, 0.2), (14, 0), (14, 0.02)])
def test_likelihoods_are_scipys_and_never_fall(suffix, d, holes):
    x, labels = awkward(d=d, holes=holes)
    models = [model + suffix for model in (MODELS if d == 3 else ["EII", "VVI", "EEE"])]
    result = fit_select(x, models=models, init=labels, max_iter=15)
    for cell in result.cells:
        assert cell.log_likelihood == pytest.approx(log_likelihood(x, **parameters(result, cell)), abs=1e-7)
        assert (np.diff(cell.history) > -1e-9).all()


@pytest.mark.parametrize("model", ["VVV+t", "VVI+t", "VVV+noise", "VVI+log+t+noise"])
@pytest.mark.parametrize("holes", [0, 0.25])
def test_the_fit_is_a_stationary_point(model, holes):
    x, labels = awkward(holes=holes)
    result = fit_select(x, models=model, init=labels, tol=1e-10)
    fitted = parameters(result, result.winner)

    def moved(v):
        change = np.eye(2) + v[:8].reshape(2, 2, 2) * (np.eye(2) if "I" in model else 1)
        share = expit(np.log(fitted["share"] / (1 - fitted["share"])) + v[15]) if "noise" in model else 0.0
        return log_likelihood(
            x,
            np.exp(log_softmax(np.log(fitted["weights"]) + v[8:10])),
            fitted["locations"] + v[10:14].reshape(2, 2),
            change @ fitted["scales"] @ change.swapaxes(1, 2),
            fitted["dof"] * np.exp(v[14] * (2.1001 < fitted["dof"] < 199)),
            share,
            fitted["logged"],
        )

    assert_allclose([(moved(step) - moved(-step)) / 2e-6 for step in 1e-6 * np.eye(16)], 0, atol=5e-3)


def test_one_t_is_what_a_generic_optimiser_finds():
    x = 3 + 2 * np.random.default_rng(1).standard_t(4, 400)
    best = minimize(lambda v: -multivariate_t(v[0], np.exp(v[1]), df=np.exp(v[2])).logpdf(x).sum(), [0, 0, 2])
    result = fit_select(x, 1, "V+t")
    assert result.rows[0]["log_likelihood"] == pytest.approx(-best.fun, abs=1e-3)
    assert float(result.best.dof) == pytest.approx(np.exp(best.x[2]), rel=0.01)


@pytest.mark.parametrize(("suffix", "more"), list(zip(SUFFIXES, [1, 1, 2, 4], strict=True)))
def test_parameter_counts(suffix, more):
    x, labels = awkward()
    table = fit_select(x, models=["VEV", "VEV" + suffix], init=labels, max_iter=1).table.set_index("model")
    assert table.n_parameters["VEV" + suffix] == 10 + more == table.n_parameters["VEV"] + more


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_weights_streams_and_repeated_rows_agree(suffix):
    x, labels = awkward(holes=0.1)
    times, options = np.arange(len(x)) % 3, {"models": "VVV" + suffix, "tol": 1e-9}
    rows, own = x.repeat(times, 0), labels.repeat(times)
    wanted = fit_select(rows, init=own, **options).rows[0]["bic"]
    assert fit_select(x, init=labels, sample_weight=times, **options).rows[0]["bic"] == pytest.approx(wanted, abs=1e-5)
    assert fit_select(np.array_split(rows, 4), init=own, **options).rows[0]["bic"] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("suffix", ["+t", "+noise"])
def test_float32_and_subsamples_reach_the_same_optimum(suffix):
    x, labels = awkward(12_000, 4)
    exact = fit_select(np.log(x), models="EEE" + suffix, init=labels, tol=1e-6).rows[0]["log_likelihood"]
    assert fit_select(np.log(x), 2, "EEE" + suffix).rows[0]["log_likelihood"] == pytest.approx(exact, abs=0.01)


def test_hard_assignments_and_equal_weights_leave_the_strays_to_the_noise():
    x, labels = clusters(200, 2, 2, 20, seed=3)
    x[:10] = np.random.default_rng(0).uniform(-200, 200, (10, 2))
    best = fit_select(x, models="VVV+noise", method="cem", init=labels, equal_weights=True).best
    assert float(best.noise_weight) == pytest.approx(0.05)
    assert_allclose(best.weights, 0.5)
    assert_allclose(sorted(best.means[:, 0]), sorted(x[10:][labels[10:] == c, 0].mean() for c in range(2)))


def test_only_the_skewed_column_gets_its_log():
    z = np.random.default_rng(0).normal(size=(1500, 3))
    frame = pd.DataFrame({"income": np.exp(z[:, 0]), "height": 5 + z[:, 1], "change": z[:, 2]})
    assert fit_select(frame, 1, "VVV+log").best.log_columns == ["income"]


@pytest.mark.parametrize("table", ["banknote", "bankruptcy", "ais_body", "penguins"])
def test_t_likelihoods_reach_teigens(shared, table):
    x, labels = shared.table(f"groups/{table}")
    found = fit_select(x, models="t", init=labels, tol=1e-6).table.set_index("model").log_likelihood
    for model, theirs in shared.reference("student")[table].items():
        if theirs and theirs["dof"] > 2.1:
            assert found[f"{model}+t"] > theirs["loglik"] - 1e-4, model


def test_noise_likelihoods_reach_mclusts(shared):
    x, labels = shared.table("groups/banknote")
    found = fit_select(x, models="noise", init=labels, tol=1e-5).table.set_index("model").log_likelihood
    for model, theirs in shared.reference("mclust_extras")["noise"]["fits"].items():
        assert found[f"{model}+noise"] > theirs["loglik"] - 1e-3, model


def test_factor_models_match_scikit_learn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2)) @ rng.uniform([[0.5], [-0.8]], 1, (2, 7)) + rng.normal(size=(300, 7)) * np.linspace(
        0.7, 1.3, 7
    )
    table = fit_select(x, 1, ["PC1", "FA1", "FA2"]).table.set_index("model")
    for factors in 1, 2:
        theirs = FactorAnalysis(factors, tol=1e-9, max_iter=10_000, svd_method="lapack").fit(x).score(x) * 300
        assert table.log_likelihood[f"FA{factors}"] == pytest.approx(theirs, abs=1e-3)
    ml = multivariate_normal(x.mean(0), PCA(1).fit(x).get_covariance() * 299 / 300)
    assert table.log_likelihood["PC1"] == pytest.approx(ml.logpdf(x).sum())
    assert table.n_parameters[["PC1", "FA1", "FA2"]].tolist() == [15, 21, 27]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "VVV+skew"}, "Unknown model"),
        ({"models": "AkjBkQkD+t"}, "takes no suffix"),
        ({"models": "VVV+log", "reduce": 2}, "no logarithm"),
        ({"models": "VVV+log"}, "positive throughout"),
        ({"models": "FA1"}, "one group"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_select(clusters(50, 4, 1, 0)[0], 2, **options)
