"""Properties of the trainer that hold for every model, on seeded random data."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.mixture import GaussianMixture as SklearnMixture

from tests.oracles import MODELS, clusters, log_joint, log_likelihood
from torchgmm import GaussianMixture, fit_select
from torchgmm.core.models import FAMILIES
from torchgmm.em import loop as trainer

SUBSPACE = [model.name for model in FAMILIES["subspace"]]


@pytest.fixture(scope="module", params=[(2, 0), (5, 1), (17, 2)], ids=lambda case: f"d={case[0]}")
def case(request):
    d, seed = request.param
    x, truth = clusters(400, d, 3, spread=3, seed=seed)
    noisy = np.where(np.arange(400) % 4, truth, np.random.default_rng(seed).integers(3, size=400))
    return x, noisy, fit_select(x, init=noisy, tol=1e-4)


def by_model(result):
    return result.table.set_index("model").log_likelihood.sort_index()


def test_reported_figures_are_scipys(case):
    x, _, result = case
    for row in result.rows:
        mixture = result[row["model"]]
        joint = log_joint(mixture.weights, mixture.means, mixture.covariances, x)
        fit, size = log_likelihood(mixture, x), row["n_parameters"]
        assert row["log_likelihood"] == pytest.approx(fit, abs=1e-6)
        assert row["bic"] == pytest.approx(-2 * fit + size * np.log(len(x)), abs=1e-6)
        assert row["aic"] == pytest.approx(-2 * fit + 2 * size, abs=1e-6)
        assert row["icl"] == pytest.approx(-2 * joint.max(1).sum() + size * np.log(len(x)), abs=1e-6)


@pytest.mark.parametrize("tol", [None, 1e-4])
def test_the_likelihood_never_falls(case, tol):
    x, start, _ = case
    cells = fit_select(x, init=start, tol=tol).cells
    assert min(np.diff(cell.history).min() for cell in cells) > -1e-8
    assert_allclose([cell.history[-1] for cell in cells], [cell.log_likelihood for cell in cells], atol=1e-7)


def test_each_model_keeps_its_constraints(case):
    _, _, result = case
    for model in MODELS:
        covariances = result[model].covariances.numpy()
        values = np.linalg.eigvalsh(covariances)
        volume = np.exp(np.log(values).mean(1))
        shape, unit = values / volume[:, None], covariances / volume[:, None, None]
        assert np.allclose(volume, volume[0]) == (model[0] == "E")
        assert np.allclose(shape, 1) == (model[1] == "I")
        assert np.allclose(shape, shape[0]) == (model[1] != "V")
        assert np.allclose(unit, unit * np.eye(unit.shape[1])) == (model[2] == "I")
        assert np.allclose(unit @ unit[0], unit[0] @ unit) == (model[2] != "V")  # shared axes commute
        assert np.allclose(unit, unit[0]) == ("V" not in model[1:])


def test_a_fit_in_a_batch_equals_the_fit_alone(case):
    x, start, batch = case
    for row in batch.rows:
        alone = fit_select(x, models=row["model"], init=start, tol=1e-4)
        assert alone.rows[0]["log_likelihood"] == pytest.approx(row["log_likelihood"], abs=1e-7)
        assert_allclose(alone.best.means, batch[row["model"]].means, atol=1e-7)


def test_a_grid_run_in_slices_equals_the_whole(case, monkeypatch):
    x, start, whole = case
    monkeypatch.setattr(trainer, "working_budget", lambda device: 100_000)
    assert_allclose(by_model(fit_select(x, init=start, tol=1e-4)), by_model(whole), atol=1e-7)


def test_a_weight_of_two_is_a_repeated_row(case):
    x, start, _ = case
    weights = np.arange(len(x)) % 3
    weighted = fit_select(x, init=start, sample_weight=weights, tol=1e-4)
    repeated = fit_select(x.repeat(weights, 0), init=start.repeat(weights), tol=1e-4)
    assert_allclose(weighted.table[["bic", "icl"]], repeated.table[["bic", "icl"]], atol=1e-6)


def test_shifting_and_scaling_change_no_label(case):
    x, start, plain = case
    moved = fit_select(x * 1e3 - 5e4, init=start, tol=1e-4)
    for model in MODELS:
        assert_array_equal(moved[model].predict(x * 1e3 - 5e4), plain[model].predict(x))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("model", "kind"), [("VVV", "full"), ("EEE", "tied"), ("VVI", "diag"), ("VII", "spherical")])
def test_a_fixed_number_of_iterations_is_scikit_learns(model, kind):
    x, _ = clusters(500, 4, 3, spread=2)
    weights, means = np.array([0.5, 0.3, 0.2]), x[:3]
    precisions = {"full": [np.eye(4)] * 3, "tied": np.eye(4), "diag": np.ones((3, 4)), "spherical": np.ones(3)}[kind]
    starts = {"weights_init": weights, "means_init": means, "precisions_init": np.array(precisions)}
    theirs = SklearnMixture(3, covariance_type=kind, tol=0, reg_covar=0, max_iter=7, random_state=0, **starts).fit(x)
    start = GaussianMixture.from_parameters(weights, means, np.array([np.eye(4)] * 3))
    ours = fit_select(x, models=model, init=start, tol=0, max_iter=7)
    assert (ours.rows[0]["n_iter"], ours.rows[0]["status"], len(ours.history)) == (7, "max_iter", 7)
    assert_allclose(ours.best.means, theirs.means_[np.argsort(-theirs.weights_)], atol=1e-9)


def test_a_collapsed_fit_gets_a_status_and_leaves_the_others_alone():
    x, start = clusters(200, 4, 2)
    start[:2] = 2
    result = fit_select(x, models=["VVV", "EEE"], init=start, tol=1e-6, reg_covar=0)
    failed = result.rows[1]
    assert failed["model"] == "VVV" and failed["status"] not in ("ok", "max_iter") and np.isnan(failed["bic"])
    assert result.rows[0]["bic"] == pytest.approx(fit_select(x, models="EEE", init=start, tol=1e-6).rows[0]["bic"])


@pytest.mark.parametrize("init", ["search", "hierarchical", "kmeans++", "random"])
def test_a_seed_gives_one_result_and_no_global_state_moves(init):
    x, _ = clusters(150, 2, 3)
    before = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
    first, second = (fit_select(x, range(1, 5), init=init, seed=7).table for _ in range(2))
    assert first.equals(second)
    assert torch.equal(before[0], torch.get_rng_state()) and before[2] == random.getstate()
    assert all(map(np.array_equal, before[1], np.random.get_state()[1:3]))


def test_subspace_likelihoods_never_fall_and_are_scipys():
    rng = np.random.default_rng(0)
    truth = np.arange(300) % 3
    x = rng.standard_normal((300, 20)) + rng.standard_normal((3, 20))[truth]
    x += np.einsum("nq,nqd->nd", rng.standard_normal((300, 2)), rng.standard_normal((3, 2, 20))[truth])
    result = fit_select(x, models="subspace", dims=2, init=np.where(np.arange(300) % 4, truth, 0), tol=1e-6)
    assert sorted(result.table.model) == sorted(SUBSPACE)
    for cell in result.cells:
        assert np.diff(cell.history).min() > -1e-8
        assert cell.log_likelihood == pytest.approx(log_likelihood(result[cell.spec.model.name], x), abs=1e-6)


@pytest.mark.parametrize("rule", ["scree", "bic"])
def test_rules_find_each_subspaces_size(rule):
    rng = np.random.default_rng(0)
    parts = [
        rng.standard_normal((n, q)) @ np.linalg.qr(rng.standard_normal((60, q)))[0].T * 8
        + rng.normal(shift, 1, (n, 60))
        for n, q, shift in [(400, 7, 0), (300, 2, 5)]
    ]
    x = np.concatenate(parts)
    result = fit_select(x, range(1, 4), "AkjBkQkDk", dims=rule)
    assert result.best.fit_spec.dims == (7, 2)
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-6)
    assert GaussianMixture.from_labels(x, np.arange(700) >= 400, "AkBkQkDk", dims=rule).fit_spec.dims == (7, 2)


def test_a_subspace_is_never_narrower_than_its_noise():
    x, truth = clusters(600, 6, 3, spread=12)
    x[truth == 0] *= 5
    result = fit_select(x, models="subspace", dims=2, init=truth, tol=0, max_iter=15)
    for cell in result.cells:
        assert np.diff(cell.history).min() > -1e-8, cell.spec.model.name
        values = np.linalg.eigvalsh(result[cell.spec.model.name].covariances)
        assert_allclose(values[:, :4], values[:, :1].repeat(4, 1))


def test_a_rule_is_not_refused_for_the_default_size():
    rng = np.random.default_rng(0)
    truth = np.arange(72) % 6
    x = 10 * rng.standard_normal((6, 10))[truth] + 0.05 * rng.standard_normal((72, 10))
    x += rng.standard_normal((72, 1)) * rng.standard_normal((6, 10))[truth]
    assert fit_select(x, range(1, 8), "AkjBkQkD", dims="scree").best.fit_spec.dims == (1,) * 6


def test_a_start_is_matched_to_the_columns_by_name():
    frame = pd.DataFrame(clusters(300, 3, 3)[0], columns=list("abc"))
    first = fit_select(frame, 3, "VVV")
    again = fit_select(frame[list("cba")], models="VVV", init=first.best, max_iter=5)
    assert again.rows[0]["bic"] == pytest.approx(first.rows[0]["bic"], abs=0.1)


@pytest.mark.parametrize("max_iter", [3, 5, 8])
def test_max_iter_is_never_exceeded(max_iter):
    assert fit_select(clusters(1200, 2, 3, spread=2)[0], range(1, 4), max_iter=max_iter).table.n_iter.max() == max_iter


@pytest.mark.parametrize(
    "options", [{}, {"init": "hierarchical"}, {"init": "random"}, {"models": "ABQD", "dims": "bic"}]
)
def test_every_tensor_is_made_on_the_datas_device(options):
    """With another default device, a tensor made without one fails as it would beside data on a GPU."""
    x, truth = clusters(4500, 3, 2)
    rows = torch.tensor(x)
    with torch.device("meta"):
        result = fit_select(rows, [1, 2], **({"models": ["VVI", "VVE"]} | options))
    assert result.labels.device == rows.device
    assert max(np.mean(result.labels.numpy() == truth), np.mean(result.labels.numpy() != truth)) > 0.95
