"""Rows with huge values score alike alone and in a batch, and as exact arithmetic scores them."""

import numpy as np
import pytest
import torch
from mpmath import matrix, mp
from numpy.testing import assert_allclose, assert_array_equal

from tests.nn.cases import KINDS, NAMES, blank, groups, random_rows, shaken
from torchgmm import GaussianMixture, fit_select, merge_components

SIZES = {np.float32: [30, 1e3, 1e6, 1e13, 1e20, 3.4e38], np.float64: [1e3, 1e9, 1e20, 1e39, 1e120]}
SCORES = ["forward", "log_prob", "predict", "predict_proba", "uncertainty", "mahalanobis", "impute"]


def far_rows(d, dtype):
    """Pairs of opposite sign, whose sum is small; every other pair has a missing cell."""
    sizes = np.repeat(SIZES[dtype], 4)
    x = random_rows(len(sizes), d, seed=3).numpy()
    x[:, 0] = sizes * np.resize([1, -1], len(x))
    x[np.arange(len(x)) % 4 > 1, 1:2] = np.nan
    return x.astype(dtype)


@mp.workdps(300)
def exact_posterior(gmm, x):
    posterior = []
    for row in x.astype(float):
        seen, logits = ~np.isnan(row), []
        for weight, mean, covariance in zip(gmm.weights, gmm.means.numpy(), gmm.covariances.numpy(), strict=True):
            offset, covariance = matrix(row[seen]) - matrix(mean[seen]), matrix(covariance[seen][:, seen].tolist())
            squared = (offset.T * mp.lu_solve(covariance, offset))[0]
            logits.append(mp.log(float(weight)) - (mp.log(mp.det(covariance)) + squared) / 2)
        odds = np.array([float(mp.exp(max(logit - max(logits), -1000))) for logit in logits])
        posterior.append(odds / odds.sum())
    return np.array(posterior)


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("name", NAMES)
def test_every_score_is_the_same_alone_and_in_a_batch(name, dtype):
    gmm = shaken(blank(name)).to(getattr(torch, dtype.__name__))
    far, ordinary = far_rows(gmm.n_features, dtype), random_rows(900, gmm.n_features).numpy().astype(dtype)
    x, tolerance = np.r_[far, ordinary], 1e-3 if dtype is np.float32 else 1e-9
    for score in (getattr(gmm, method) for method in SCORES):
        alone = np.concatenate([score(row[None]) for row in x[: len(far) + 3]])
        assert not np.isnan(alone).any()
        assert_allclose(score(x)[: len(alone)], alone, tolerance, tolerance)
        assert_allclose(score(x[:2]), alone[:2], tolerance, tolerance)


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("name", NAMES)
def test_posteriors_are_those_of_exact_arithmetic(name, dtype):
    gmm = shaken(blank(name).float())  # steps that both precisions hold exactly
    x = far_rows(gmm.n_features, dtype)
    expected = exact_posterior(gmm.double(), x)
    gmm.to(getattr(torch, dtype.__name__))
    assert_allclose(gmm.predict_proba(x), expected, atol=1e-4)
    assert_allclose(gmm.predict_proba(torch.tensor(x, requires_grad=True)).detach(), expected, atol=1e-4)
    assert_array_equal(gmm.predict(x), expected.argmax(1))
    complete = ~np.isnan(x).any(1)
    traced = torch.func.vmap(gmm.predict)(torch.tensor(x[complete, None]))
    assert_array_equal(traced[:, 0], expected[complete].argmax(1))


def test_a_huge_value_that_favours_no_component_leaves_the_other_columns_to_decide():
    gmm = shaken(blank("VVI"))
    with torch.no_grad():
        gmm.means = gmm.means * torch.tensor([0, 1, 1, 1])
        gmm.volume_part.coordinates[:] = gmm.shape_part.coordinates[:] = 0
        gmm.shape_part.coordinates[0, 1:3] = torch.tensor([0.5, -0.5])
    x = far_rows(4, np.float64)
    expected = gmm.predict_proba(np.c_[np.zeros(len(x)), x[:, 1:]])
    assert expected.max(1).mean() < 0.9
    assert_allclose(gmm.predict_proba(x), expected, atol=1e-9)


def test_a_far_row_is_imputed_from_its_own_component():
    gmm, x = shaken(blank("EEI")), np.array([[1e20, np.nan, 0, 0], [-1e20, np.nan, 0, 0]])
    means = gmm.means.numpy()
    assert_allclose(gmm.impute(x)[:, 1], means[[means[:, 0].argmax(), means[:, 0].argmin()], 1])


def test_a_posterior_gives_a_far_row_to_the_component_on_its_side():
    pytest.importorskip("pyro")
    x = random_rows(200, 2).numpy() + np.resize([[10, 0], [-10, 0]], (200, 2))
    gmm = fit_select(x, 2, "EEE", method="vi").best
    rows = np.array([[1e20, 0], [-1e20, 0]])
    assert_allclose(gmm.posterior.predict_proba(rows, draws=8), np.sign(rows[:, :1]) == gmm.means[:, 0].sign().numpy())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", KINDS)
def test_a_compiled_call_gives_no_label_to_a_row_that_it_cannot_score(name, value):
    x, labels = groups()
    gmm, rows = GaussianMixture.from_labels(x, labels, name), torch.tensor(x[:9])
    expected = gmm.predict(rows)
    rows[::2, 2], expected[::2] = value, -1
    torch.compiler.reset()
    assert torch.equal(torch.compile(gmm.predict, backend="eager", fullgraph=True)(rows), expected)


def test_nor_does_a_compiled_hierarchy():
    x, labels = groups()
    hierarchy, rows = merge_components(GaussianMixture.from_labels(x, labels), x), torch.tensor(x[:9])
    expected = hierarchy.predict(rows, 2)
    rows[::2, 2], expected[::2] = torch.nan, -1
    assert torch.equal(torch.compile(hierarchy.predict, backend="eager")(rows, 2), expected)
