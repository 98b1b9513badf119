"""Missing cells, against row-by-row formulas on dense covariances."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from tests.oracles import MODELS, clusters
from torchgmm import GaussianMixture, fit_select
from torchgmm.core import hardware
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.core.tensors import join
from torchgmm.data.prepare import make_source, source_for
from torchgmm.data.transform import Transform
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.e_step import e_step
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.missing import accumulators
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes import choice as routes

KINDS = ["VVI", "VVV", "AkjBkQkDk"]


def holed(x, share=0.2, seed=1):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def by_row(weights, means, covariances, x):
    """Log joint densities and squared distances (n, K), conditional means (n, K, d) and covariances (n, K, d, d)."""
    weights, means, covariances = map(np.asarray, (weights, means, covariances))
    joint, squares, filled, spread = [], [], [], []
    for row in np.asarray(x):
        seen = ~np.isnan(row)
        across, z = covariances[:, seen], (row - means)[:, seen, None]
        factor = np.linalg.cholesky(across[:, :, seen])
        unit = np.sqrt(np.einsum("kii->ki", across[:, :, seen]))[:, :, None]
        z, across = (np.linalg.solve(factor / unit, values / unit) for values in (z, across))
        squares.append((z**2).sum((1, 2)))
        peak = np.log(weights) - np.log(np.einsum("kii->ki", factor) * np.sqrt(2 * np.pi)).sum(1)
        joint.append(peak - squares[-1] / 2)
        filled.append(np.where(seen, row, means + (across * z).sum(1)))
        spread.append((covariances - across.transpose(0, 2, 1) @ across) * np.outer(~seen, ~seen))
    return tuple(map(np.array, (joint, squares, filled, spread)))


def oracle(gmm, x):
    return by_row(gmm.weights, gmm.means, gmm.covariances, x)


def log_likelihood(gmm, x):
    return logsumexp(oracle(gmm, x)[0], 1).sum()


def random_parameters(name, k, d, seed=0, far=0.0):
    """A subspace has one variance above its noise, one equal to it, and one below."""
    rng = np.random.default_rng(seed)
    weight, mean = rng.dirichlet(np.full(k, 5.0)), rng.normal(size=(k, d)) / d**0.5 + far
    variance, axes = rng.uniform(0.5, 2, (k, d)), np.linalg.qr(rng.normal(size=(k, d, d)))[0]
    fields = {
        "diagonal": (variance,),
        "full": (variance, axes),
        "subspace": (variance[:, :1] * [6, 1, 0.5], axes[..., :5], variance[:, 0]),
    }[get_model(name).kind]
    return Parameters(*map(torch.tensor, (weight, mean, *fields)))


def one_pass(x, name, parts, sample_weight=None, **options):
    source = source_for(x, Transform.identity(parts[0].mean.shape[1]), sample_weight)
    layout = Layout([ModelSpec(get_model(name), len(p.weight)) for p in parts], source.device)
    return e_step(source, Gaussian(), [EStepInput(layout, join(parts), **options)])[0]


def assert_expected(totals, parts, x, weights, labels=None, hard=False, tolerance=1e-9):
    start, s = 0, totals.statistics
    for f, p in enumerate(parts):
        joint, _, filled, spread = by_row(p.weight, p.mean, p.covariance(), x)
        weight, own = weights[f] * ~np.isnan(x).all(1), slice(start, start := start + len(p.weight))
        r, density = softmax(joint, 1), logsumexp(joint, 1)
        if hard or labels is not None:
            r = np.eye(len(p.weight))[joint.argmax(1) if labels is None else labels[f]]
            density = (r * joint).sum(1)
        r = r * weight[:, None]
        mean = np.einsum("nk,nkd->kd", r, filled) / r.sum(0)[:, None]
        scatter = np.einsum("nk,nkij->kij", r, spread + (filled - mean)[..., None] * (filled - mean)[:, :, None])
        found = s.scatter[own].numpy()
        if p.axes is None:
            scatter = np.einsum("kii->ki", scatter)
        elif p.noise is not None:
            assert_allclose(s.trace[own], np.einsum("kii->k", scatter), rtol=tolerance)
            scatter, found = scatter @ p.axes.numpy(), found @ found.transpose(0, 2, 1) @ p.axes.numpy()
        assert_allclose(totals.log_likelihood[f], weight @ density, rtol=tolerance)
        assert_allclose(s.n_k[own], r.sum(0), rtol=tolerance)
        assert_allclose(s.mean[own], mean, atol=tolerance)
        assert_allclose(found, scatter, atol=tolerance * np.abs(scatter).max())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("d", "share", "far", "dtype"),
    [
        (6, 0.3, 0, torch.float64),
        (6, 0.3, 0, torch.float32),
        (6, 0.3, 1e5, torch.float64),
        (20, 0.1, 0, torch.float64),
        (52, 0.7, 0, torch.float64),
    ],
)
def test_a_pass_gives_the_expected_statistics(name, d, share, far, dtype):
    rng = np.random.default_rng(0)
    x = holed(rng.normal(size=(1500 // d, d)) + far, share)
    x[3], x[4] = np.nan, far
    parts = [random_parameters(name, k, d, k, far) for k in (1, 3)]
    tolerance = 1e-5 if dtype == torch.float32 and not far else 1e-9
    assert_expected(one_pass(x, name, parts, dtype=dtype), parts, x, np.ones((2, len(x))), tolerance=tolerance)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("assignment", ["soft", "hard", "labels"])
def test_weights_and_labels_follow_their_rows_through_many_pieces(name, assignment, monkeypatch):
    monkeypatch.setitem(hardware.TILE_CELLS, "cpu", 200)
    rng = np.random.default_rng(0)
    x, shared, own = holed(rng.normal(size=(600, 6))), rng.integers(0, 3, 600), rng.random((2, 600))
    parts = [random_parameters(name, 2, 6), random_parameters(name, 2, 6, 1)]
    labels = torch.tensor(rng.integers(0, 2, (2, 600))) if assignment == "labels" else None
    totals = one_pass(x, name, parts, shared, weights=torch.tensor(own), labels=labels, hard=assignment == "hard")
    assert_expected(totals, parts, x, own * shared, labels, assignment == "hard")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("d", [6, 52])
def test_autocast_is_not_felt(name, d):
    x, parts = holed(np.random.default_rng(0).normal(size=(60, d))), [random_parameters(name, 2, d)]
    with torch.autocast("cpu", torch.bfloat16):
        totals = one_pass(x, name, parts, dtype=torch.float32)
    assert_expected(totals, parts, x, np.ones((1, len(x))), tolerance=1e-5)


@pytest.mark.parametrize("name", ["VVV", "AkjBkQkDk"])
def test_a_rank_without_rows_takes_moments_about_the_same_point(name):
    x, p = holed(np.random.default_rng(0).normal(size=(60, 52))), random_parameters(name, 2, 52)
    source = source_for(x, Transform.identity(52), None)
    job = EStepInput(Layout([ModelSpec(get_model(name), 2)], source.device), p, torch.float32)
    route = routes.Route(routes.fastest(job.layout, p, True)[0])
    full, empty = (accumulators.IrregularRows(source, job, route) for _ in range(2))
    for chunk in accumulators.chunks_for(source, [full]):
        full.add(chunk)
    empty.moments.sums = full.moments.sums
    assert torch.equal(empty.moments.statistics().mean, full.moments.statistics().mean)


@pytest.mark.parametrize("name", ["VVI", "VVV"])
def test_float32_rounding_does_not_add_up_over_rows(name):
    x = holed(np.random.default_rng(0).normal(size=(20_000, 6)) + 12, 0.1)
    parts = [random_parameters(name, 1, 6, seed, 12) for seed in range(8)]
    single, double = (one_pass(x, name, parts, dtype=dtype).log_likelihood for dtype in (torch.float32, torch.float64))
    assert 0 < (single - double).abs().max() < 0.05


@pytest.mark.parametrize("name", KINDS)
def test_a_collapsed_fit_leaves_its_neighbours_alone(name):
    x, good = holed(np.random.default_rng(0).normal(size=(100, 6))), random_parameters(name, 2, 6)
    broken = [good._replace(variance=good.variance * value) for value in (np.nan, 0.0)]
    totals = one_pass(x, name, [good, *broken])
    assert not totals.log_likelihood[1:].isfinite().any()
    assert_expected(totals, [good], x, np.ones((1, 100)))


@pytest.mark.parametrize("name", [*MODELS, "AkjBkQkDk", "AkjBkQkD", "AjBQD"])
def test_the_likelihood_is_that_of_the_observed_cells_and_never_falls(name):
    x = holed(clusters(200, 5, 2)[0])
    options = {"dims": 2} if name[0] == "A" else {}
    result = fit_select(x, 2, name, init="kmeans++", tol=0, max_iter=25, **options)
    assert_allclose(result.table.log_likelihood[0], log_likelihood(result.best, x), rtol=1e-10)
    assert np.diff(result.history).min() > -1e-8


def test_one_component_is_a_generic_optimisers_maximum():
    x, lower = holed(clusters(120, 3, 1, spread=1)[0], 0.25), np.tril_indices(3)
    patterns = [(seen, x[(~np.isnan(x) == seen).all(1)][:, seen]) for seen in np.unique(~np.isnan(x), axis=0)]

    def unpack(theta):
        root = np.zeros((3, 3))
        root[lower] = theta[3:]
        return theta[:3], root @ root.T

    def deviance(theta):
        mean, covariance = unpack(theta)
        blocks = [(rows - mean[seen], covariance[seen][:, seen]) for seen, rows in patterns]
        return sum(len(z) * np.linalg.slogdet(s)[1] + (z @ np.linalg.inv(s) * z).sum() for z, s in blocks)

    mean, covariance = unpack(minimize(deviance, np.r_[np.zeros(3), np.eye(3)[lower]]).x)
    best = fit_select(x, 1, "VVV", tol=1e-10).best
    assert_allclose(best.means[0], mean, atol=1e-5)
    assert_allclose(best.covariances[0], covariance, atol=1e-5)


def test_means_are_unbiased_where_complete_cases_are_not():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 20_000)
    x[rng.random(len(x)) < 1 / (1 + np.exp(-2 * x[:, 0])), 1] = np.nan
    assert np.nanmean(x[:, 1]) < -0.4
    assert fit_select(x, 1, "VVV").best.means.abs().max() < 0.03


def test_the_default_search_finds_the_clusters_and_keeps_empty_rows():
    x = holed(clusters(300, 4, 3, spread=10)[0], 0.15)
    x[7] = np.nan
    result = fit_select(x, range(1, 5))
    best, n = result.table.iloc[0], (~np.isnan(x).all(1)).sum()
    assert result.best.n_components == 3 and len(result.labels) == 300
    assert_allclose(best.bic, -2 * log_likelihood(result.best, x) + best.n_parameters * np.log(n), rtol=1e-10)


def test_a_component_without_enough_complete_rows_is_floored_early():
    """Its likelihood rises without end, by the same small step each time."""
    x, labels = clusters(330, 6, 2, spread=20)
    x = holed(x[(labels == 0) | (np.arange(len(x)) < 60)], 0.3)
    labels = labels[(labels == 0) | (np.arange(len(labels)) < 60)]
    assert (~np.isnan(x[labels == 1]).any(1)).sum() < 6 < 22 < labels.sum()
    result = fit_select(x, 2, "VVV", init=labels)
    assert result.rows[0]["status"] == "regularized" and result.rows[0]["n_iter"] < 150
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), rel=1e-10)


def test_wide_data_takes_missing_cells_by_default():
    x, labels = clusters(240, 60, 2, spread=15)
    result = fit_select(x := holed(x, 0.1), 2)
    gmm, found = result["AkjBkQkD"], result.table.set_index("model").log_likelihood["AkjBkQkD"]
    assert abs(np.corrcoef(gmm.predict(x), labels)[0, 1]) > 0.99
    assert_allclose(found, log_likelihood(gmm, x), rtol=1e-10)


@pytest.mark.parametrize("name", KINDS)
def test_streams_and_repeated_rows_give_the_same_fit(name):
    x, labels = clusters(150, 7, 2)
    x, counts = holed(x), np.arange(150) % 3
    options = {"models": name, "tol": 0, "max_iter": 8} | ({"dims": 2} if name[0] == "A" else {})
    weighted = fit_select(x, init=labels, sample_weight=counts, **options)
    stream = np.array_split(x.repeat(counts, 0), 4)
    assert_allclose(fit_select(stream, init=labels.repeat(counts), **options).history, weighted.history, rtol=1e-9)


@pytest.mark.parametrize("name", ["VVI", "VVV"])
def test_known_groups_are_each_their_own_maximum(name):
    x, labels = clusters(200, 3, 2)
    gmm = GaussianMixture.from_labels(x := holed(x), labels, name)
    for k in range(2):
        alone = fit_select(x[labels == k], 1, name, tol=1e-11).best
        assert_allclose(gmm.covariances[k], alone.covariances[0], atol=1e-5)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("distance", "scales"), [(1e6, 1.0), (5.0, 1e8)])
def test_distant_clusters_and_unequal_scales_keep_their_digits(name, distance, scales):
    x, labels = clusters(160, 5, 2, spread=1)
    options = {"dims": 2, "standardize": scales > 1} if name[0] == "A" else {}
    x = holed((x + distance * labels[:, None]) * np.geomspace(1, scales, 5), 0.1)
    result = fit_select(x, models=name, init=labels, **options)
    assert_allclose(result.table.log_likelihood[0], log_likelihood(result.best, x), atol=1e-6, rtol=0)
    assert_allclose(result.best.log_prob(x).sum(), log_likelihood(result.best, x), atol=1e-6, rtol=0)
    assert (result.best.covariances[:, 0, 0] < 5).all()


def fitted(name):
    x, labels = clusters(200, 6, 3, spread=3)
    x = x * np.arange(1, 7) + 10
    rows = holed(x[:60], 0.3)
    rows[0], rows[1] = np.nan, x[1]
    return GaussianMixture.from_labels(x, labels, name, 2 if name[0] == "A" else None, standardize=True), rows


@pytest.mark.parametrize("name", KINDS)
def test_scores_and_imputation_marginalise(name):
    gmm, x = fitted(name)
    joint, squares, filled, _ = oracle(gmm, x)
    squares[np.isnan(x).all(1)] = np.inf
    for rows in (x, torch.tensor(x, requires_grad=True)):
        found = [torch.as_tensor(f(rows)).detach() for f in (gmm, gmm.predict_proba, gmm.mahalanobis, gmm.impute)]
        wanted = [joint, softmax(joint, 1), np.sqrt(squares), np.einsum("nk,nkd->nd", softmax(joint, 1), filled)]
        for values, expected in zip(found, wanted, strict=True):
            assert_allclose(values, expected, atol=1e-9)
    assert_array_equal(gmm.predict(x), joint.argmax(1))
    assert_allclose(gmm.predict_proba(x[:1])[0], gmm.weights, rtol=1e-14)
    assert gmm.log_prob(x[:1])[0] == -np.inf
    assert_allclose(gmm.float()(torch.tensor(x).float()).detach(), joint, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_marginal_densities_have_the_right_gradients(name):
    gmm, x = fitted(name)
    names, steps = zip(*gmm.train().named_parameters(), strict=True)

    def logits(rows, *values):
        return torch.func.functional_call(gmm, dict(zip(names, values, strict=True)), rows)

    assert torch.autograd.gradcheck(logits, (torch.tensor(x[:8], requires_grad=True), *steps), fast_mode=True)


def test_impute_returns_a_frame_with_only_its_holes_changed():
    x = clusters(200, 3, 2)[0]
    frame = pd.DataFrame(holed(x), columns=["a", "b", "c"], index=np.arange(200)[::-1]).assign(flat=1.0)
    frame = frame.astype({"a": "float32"}).assign(c=(10 * frame.c).round().astype("Int64"))
    gmm = fit_select(frame, 2, "VVV").best
    given = frame[["flat", "c", "b", "a"]].assign(note="text", flat=np.nan)
    before, filled = given.copy(), gmm.impute(given)
    pd.testing.assert_frame_equal(given, before)
    pd.testing.assert_frame_equal(filled[["flat", "note"]], given[["flat", "note"]])
    assert list(filled) == list(given) and filled.a.dtype == np.float32
    values, found = (table[["a", "b", "c"]].to_numpy(float, na_value=np.nan) for table in (given, filled))
    joint, _, means, _ = oracle(gmm, values)
    assert_allclose(found, np.einsum("nk,nkd->nd", softmax(joint, 1), means), rtol=1e-6)
    assert_array_equal(found[~np.isnan(values)], values[~np.isnan(values)])


def test_impute_keeps_the_form_of_one_column():
    gmm = GaussianMixture.from_parameters([0.25, 0.75], [[0.0], [4.0]], [[[1.0]], [[1.0]]])
    assert_allclose(gmm.impute(np.array([0.1, np.nan])), [0.1, 3])
    assert_allclose(gmm.impute(torch.tensor([0.5, np.nan], requires_grad=True)).detach(), [0.5, 3])
    pd.testing.assert_series_equal(gmm.impute(pd.Series([0.1, None], name="v")), pd.Series([0.1, 3], name="v"))


def test_what_cannot_marginalise_says_why():
    x, labels = clusters(100, 4, 2)
    with pytest.raises(ValueError, match="different sets of columns"):
        GaussianMixture.from_labels(x, labels).threshold(holed(x))
    with pytest.raises(ValueError, match="no projection"):
        make_source(holed(x), reduce=2)
    reduced = GaussianMixture.from_labels(x, labels, reduce=2)
    for method in (reduced.predict, reduced.log_prob, reduced.mahalanobis, reduced.impute):
        with pytest.raises(ValueError, match="no projection"):
            method(holed(x))
    with pytest.raises(ValueError, match="infinity"):
        GaussianMixture.from_labels(x, labels).predict(np.array([[np.nan, np.inf, 0, 0]]))
