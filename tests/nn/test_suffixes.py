"""Modules of +t, +log and +noise models, against SciPy on their public parameters."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp, softmax

import torchgmm
from tests.nn.cases import groups, multiplied_out
from tests.saved_files import altering, contents
from torchgmm import GaussianMixture

MODELS = ["VVV+t", "EEE+log", "VVI+noise", "VEV+log+t", "VII+t+noise", "EVI+log+noise", "VVE+log+t+noise"]
MODELS += ["V+log+t+noise"]
EVERYTHING = "VVE+log+t+noise"


def table(model):
    """Heavy-tailed groups, of which the first two columns are positive and skewed, and some scattered rows."""
    rng = np.random.default_rng(1)
    x, labels = groups(240, 3)
    x = x + 0.5 * rng.standard_t(3, x.shape)
    x[:15] = rng.uniform(-14, 14, (15, 3))
    if "+log" in model:
        x[:, :2] = np.exp(x[:, :2] / 3)
    return (x[:, :1] if len(model.split("+")[0]) == 1 else x), labels


@cache
def fitted(model):
    x, labels = table(model)
    return torchgmm.fit_select(x, models=model, init=labels, tol=0, max_iter=15)


def oracle(gmm, x):
    """Each row's log joint densities with the clusters, and its log joint density with the noise."""
    logged, nu = np.isin(gmm.columns, gmm.log_columns), float(gmm.dof)
    y = np.where(logged, np.log(np.where(logged, x, 1)), x)
    logits, noise = np.empty((len(x), gmm.n_components)), np.full(len(x), -np.inf)
    parts = list(zip(gmm.weights.numpy(), gmm.locations.numpy(), multiplied_out(gmm).numpy(), strict=True))
    for pattern in np.unique(~np.isnan(x), axis=0):
        rows = (np.isnan(x) != pattern).all(1)
        seen, jacobian = y[rows][:, pattern], -y[rows][:, pattern & logged].sum(1)
        for k, (weight, location, matrix) in enumerate(parts):
            component = stats.multivariate_t(location[pattern], matrix[pattern][:, pattern], df=nu)
            logits[rows, k] = np.log(weight) + component.logpdf(seen) + jacobian
        if gmm.noise_box is not None:
            volume = np.log(np.diff(gmm.noise_box.numpy(), axis=0)[0, pattern]).sum()
            noise[rows] = np.log(float(gmm.noise_weight)) - volume + jacobian
    return logits, noise


def with_holes(x):
    holes = np.random.default_rng(0).random(x.shape) < 0.25
    return np.where(holes & ~holes.all(1, keepdims=True), np.nan, x)


@pytest.mark.parametrize("model", MODELS)
def test_scores_are_scipys(model):
    result, x = fitted(model), table(model)[0]
    gmm = result.best
    assert gmm.model == model
    assert gmm.log_prob(x).sum() == pytest.approx(result.table["log_likelihood"][0], rel=1e-10)
    for rows in x, with_holes(x):
        logits, noise = oracle(gmm, rows)
        density = np.logaddexp(logsumexp(logits, 1) + np.log1p(-float(gmm.noise_weight)), noise)
        np.testing.assert_allclose(gmm(rows), logits, atol=1e-8)
        np.testing.assert_allclose(gmm.log_prob(rows), density, atol=1e-8)
        np.testing.assert_allclose(gmm.predict_proba(rows), softmax(logits, 1), atol=1e-8)
        np.testing.assert_allclose(gmm.noise_probability(rows), np.exp(noise - density), atol=1e-8)
        np.testing.assert_array_equal(gmm.predict(rows), logits.argmax(1))
        with_graph = gmm.log_prob(torch.tensor(rows, requires_grad=True))
        np.testing.assert_allclose(with_graph.detach(), density, atol=1e-8)
        single = copy.deepcopy(gmm).float().log_prob(rows.astype(np.float32))
        assert single.dtype == np.float32
        np.testing.assert_allclose(single, density, atol=1e-3)
    np.testing.assert_allclose(gmm.distribution().log_prob(torch.tensor(x)), gmm.log_prob(x), atol=1e-8)


@pytest.mark.parametrize("model", ["PC1", "FA1"])
def test_a_factor_model_scores_and_saves(model, tmp_path):
    x = groups(200, 5)[0]
    result = torchgmm.fit_select(x, 1, model)
    expected = stats.multivariate_normal(result.best.means[0], result.best.covariances[0]).logpdf(x)
    assert expected.sum() == pytest.approx(result.table["log_likelihood"][0], rel=1e-10)
    result.save(tmp_path / "file")
    assert contents(tmp_path / "file").metadata["version"] == "2"
    np.testing.assert_allclose(torchgmm.load(tmp_path / "file").best.log_prob(x), expected)


@pytest.mark.parametrize("model", [*MODELS[:3], *MODELS[-2:]])
def test_saving_keeps_every_bit(model, tmp_path):
    result, x = fitted(model), table(model)[0]
    result.save(tmp_path / "result")
    result.best.save(tmp_path / "mixture")
    assert {contents(tmp_path / name).metadata["version"] for name in ("result", "mixture")} == {"2"}
    blank = GaussianMixture(3, x.shape[1], model).double()
    blank.load_state_dict(result.best.state_dict())
    copies = [torchgmm.load(tmp_path / "result").best, torchgmm.load(tmp_path / "mixture"), blank]
    for gmm in [*copies, pickle.loads(pickle.dumps(result)).best]:
        np.testing.assert_array_equal(gmm.log_prob(x), result.best.log_prob(x))


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("mixture", "dof_part.base", 1.5),
        ("mixture", "noise_part.base", 1.0),
        ("mixture", "noise_part.high", -99.0),
        ("mixture", "preprocessing.log_floor", 0.0),
        ("result", "cells.parameters.dof", 1.5),
        ("result", "cells.background.share", -0.1),
        ("result", "cells.preprocessing.scale", 0.0),
    ],
)
def test_a_file_with_impossible_values_is_refused(kind, key, value, tmp_path):
    result = fitted(EVERYTHING)
    (result if kind == "result" else result.best).save(tmp_path / "file")
    with altering(tmp_path / "file") as file:
        file.tensors[key].fill_(value)
    with pytest.raises(ValueError, match="damaged"):
        torchgmm.load(tmp_path / "file")


def given(model, **options):
    covariances = np.array([[[1, 0.4], [0.4, 2]], [[2, -0.5], [-0.5, 1]]])
    return GaussianMixture.from_parameters([0.3, 0.7], [[2, -1], [5, 3]], covariances, model, **options)


@pytest.mark.parametrize("options", [{"model": "VVV+t", "dof": 9}, {"model": "VVV+log", "log_columns": [0]}])
def test_means_and_covariances_are_those_of_the_samples(options):
    gmm = given(**options)
    np.testing.assert_allclose(gmm.means, given("VVV").means)
    np.testing.assert_allclose(gmm.covariances, given("VVV").covariances)
    rows, components = gmm.sample(200_000, seed=0)
    for k in range(2):
        np.testing.assert_allclose(rows[components == k].mean(0), gmm.means[k], atol=0.02)
        np.testing.assert_allclose(rows[components == k].T.cov(), gmm.covariances[k], atol=0.05)


def test_moments_that_do_not_exist_are_infinite():
    gmm = given("VVV+log+t", dof=5, log_columns=[0])
    assert gmm.means.isinf().tolist() == [[True, False]] * 2
    assert gmm.covariances[0].isinf().tolist() == [[True, True], [True, False]]
    np.testing.assert_allclose(gmm.locations, given("VVV").means)
    assert gmm.sorted_by(0).weights.tolist() == pytest.approx([0.3, 0.7])
    plain = given("VVV")
    assert (plain.dof, plain.noise_weight, plain.log_columns, plain.noise_box) == (np.inf, 0, [], None)
    assert not plain.noise_probability(np.ones((3, 2))).any()


def test_samples_include_noise():
    gmm = given("VVV+noise", noise_weight=0.2, noise_box=[[-10, 0], [10, 40]])
    rows, components = gmm.sample(20_000, seed=0)
    assert (components + 1).bincount().div(20_000).tolist() == pytest.approx([0.2, 0.24, 0.56], abs=0.01)
    assert stats.kstest(rows[components == -1, 1], stats.uniform(0, 40).cdf).pvalue > 0.01
    assert gmm.distribution().sample((5, 3)).shape == (5, 3, 2)


@pytest.mark.parametrize("model", ["VVV+t", "VVV+log", "VVV+log+noise"])
def test_imputation_is_the_conditional_mean(model):
    noise = {"noise_weight": 0.3, "noise_box": [[-3, -3], [3, 3]]}
    gmm = given(
        model, **{"VVV+t": {"dof": 6}, "VVV+log": {"log_columns": [0]}}.get(model, {"log_columns": [0], **noise})
    )
    grid = np.linspace(-80, 80, 40_001) if model == "VVV+t" else np.exp(np.linspace(-3, 3, 40_001))
    density = np.exp(gmm.log_prob(np.c_[grid, np.full_like(grid, 0.5)])) * np.gradient(grid)
    filled = gmm.impute(np.array([[np.nan, 0.5], [np.nan, np.nan], [1.0, 2.0]]))
    assert filled[0, 0] == pytest.approx(density @ grid / density.sum(), rel=5e-3)
    np.testing.assert_allclose(filled[1], gmm.sample(200_000, seed=0)[0].mean(0), atol=0.03)


def test_a_row_without_a_log_gets_a_cluster_and_is_no_inlier():
    gmm, x = fitted(EVERYTHING).best, torch.tensor([[0.0, 1, 0], [-5, 1, torch.nan]], requires_grad=True)
    assert 0 in gmm.log_columns
    assert gmm(x).isfinite().all() and torch.equal(gmm.predict(x), gmm(x).argmax(1))
    assert (gmm.log_prob(x) == -torch.inf).all() and gmm.mahalanobis(x).isinf().all()
    assert (gmm.noise_probability(x) == 1).all()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(gmm(x).sum(), x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("model", ["VVI+noise", "VII+t+noise"])
def test_far_rows_are_noise_and_ever_less_likely(model, dtype):
    gmm, x = copy.deepcopy(fitted(model).best).to(dtype), torch.logspace(4, 36, 9, dtype=dtype)[:, None].repeat(1, 3)
    with torch.no_grad():
        assert gmm.log_prob(x).isfinite().all() and (gmm.log_prob(x).diff() < 0).all()
        assert (gmm.noise_probability(x) > 0.999).all() and gmm.predict_proba(x).isfinite().all()


def test_gradients_streams_and_compiled_code():
    gmm, rows = copy.deepcopy(fitted(EVERYTHING).best), table(EVERYTHING)[0]
    np.testing.assert_allclose(gmm.log_prob([rows[:99], rows[99:]]), gmm.log_prob(rows))
    inner = torch.tensor(rows[20:26])
    deferred = torch.autograd.grad(gmm.log_prob(inner).sum(), list(gmm.parameters()))
    compiled = torch.compile(gmm.train().log_prob, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(inner).sum(), list(gmm.parameters())), deferred)
    inner[0, 1] = torch.nan
    assert torch.autograd.gradcheck(lambda *_: gmm.log_prob(inner), list(gmm.parameters()), fast_mode=True)


def test_training_learns_the_tails_and_the_noise():
    box = [[-30], [30]]
    truth = GaussianMixture.from_parameters([1], [0], [2], "V+t+noise", dof=4, noise_weight=0.2, noise_box=box)
    gmm = GaussianMixture.from_parameters([1], [1], [1], "V+t+noise", dof=20, noise_weight=0.02, noise_box=box).train()
    x, optimiser = truth.sample(5000, seed=0)[0], torch.optim.Adam(gmm.parameters(), 0.1)
    for _ in range(150):
        optimiser.zero_grad()
        gmm.log_prob(x).mean().neg().backward()
        optimiser.step()
    assert (gmm.dof.item(), gmm.noise_weight.item()) == pytest.approx((4, 0.2), rel=0.15)


@pytest.mark.parametrize("model", ["VVV+t", "EEE+log", "VVI+noise", EVERYTHING])
def test_a_suffixed_mixture_as_init_goes_on_where_it_stopped(model):
    x, labels = table(model)
    first = torchgmm.fit_select(x, models=model, init=labels)
    again = torchgmm.fit_select(x, models=model, init=first.best, tol=0, max_iter=1)
    assert again.table["log_likelihood"][0] == pytest.approx(first.table["log_likelihood"][0], abs=2e-3)
    assert again.best.log_columns == first.best.log_columns


def test_from_labels_with_a_suffix():
    x, labels = table("+log")
    gmm = GaussianMixture.from_labels(x, labels, "VVV+log")
    assert gmm.log_columns == [0, 1]
    logs = np.c_[np.log(x[:, :2]), x[:, 2]]
    np.testing.assert_allclose(gmm.locations, [logs[labels == k].mean(0) for k in range(3)])

    column = np.random.default_rng(0).standard_t(4, 500)
    gmm = GaussianMixture.from_labels(column, np.zeros(500), "V+t")
    assert (gmm.dof, gmm.means[0, 0], gmm.volume[0] ** 0.5) == pytest.approx(stats.t.fit(column), abs=2e-3)

    x, labels = table("VVV")
    gmm = GaussianMixture.from_labels(x, labels, "VVV+noise")
    assert gmm.noise_probability(x[:15]).mean() > 0.8 > 0.2 > gmm.noise_probability(x[15:]).mean()
    with pytest.raises(ValueError, match="one group"):
        GaussianMixture.from_labels(x, labels, "PC1")


def test_training_keeps_a_factor_models_structure():
    x = groups(200, 5)[0]
    gmm = GaussianMixture.from_labels(x, np.zeros(200), "PC1").train()
    gmm.log_prob(torch.tensor(2 * x)).mean().neg().backward()
    torch.optim.SGD(gmm.parameters(), 0.01).step()
    variances = torch.linalg.eigvalsh(gmm.eval().covariances[0])
    assert variances[0] == pytest.approx(variances[3]) and variances[4] > 2 * variances[3]
