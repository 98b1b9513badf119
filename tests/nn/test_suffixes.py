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
