"""A row with nothing observed is no inlier, and counts in no total."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

from tests.nn.cases import KINDS, groups
from tests.oracles import log_likelihood
from torchgmm import GaussianMixture
from torchgmm.sklearn import ModelBasedClustering


@pytest.mark.parametrize("unit", [1e-3, 1e3])  # ordinary rows have densities far above 1, or far below
@pytest.mark.parametrize("name", KINDS)
def test_it_is_flagged_as_an_outlier(name, unit):
    x, labels = groups()
    gmm = GaussianMixture.from_labels(x * unit, labels, name, missing=-9999)
    rows = np.r_[np.full((1, 4), np.nan), np.full((1, 4), -9999), gmm.means[:1]]
    for given in rows, torch.tensor(rows, requires_grad=True):
        assert (gmm.log_prob(given) < gmm.threshold(x * unit)).tolist() == [True, True, False]
        assert (gmm.mahalanobis(given)[:, 0] == np.inf).tolist() == [True, True, False]
    assert_allclose(gmm.predict_proba(rows[:2]), [gmm.weights.numpy()] * 2)


def test_it_adds_nothing_to_a_gradient():
    x, labels = groups()
    gmm, rows = GaussianMixture.from_labels(x, labels).train(), torch.tensor(x + 1)
    padded = torch.cat([rows, torch.full((1, 4), torch.nan)])
    assert_close(*(torch.autograd.grad(gmm.log_prob(r).sum(), list(gmm.parameters())) for r in (rows, padded)))


def test_the_estimator_labels_it_and_does_not_count_it():
    x = groups()[0]
    padded = np.r_[x, np.full((20, 4), np.nan)]
    fitted = ModelBasedClustering(3, "VVI").fit(padded)
    total = log_likelihood(fitted.mixture_, x)
    assert fitted.score(padded) == pytest.approx(total / len(x))
    assert fitted.bic(padded) == pytest.approx(fitted.mixture_.n_parameters * np.log(len(x)) - 2 * total)
    assert set(fitted.labels_[len(x) :]) == {fitted.weights_.argmax()}
