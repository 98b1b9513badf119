"""`update`, against full EM and against the means that made the rows."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import softmax

from tests.nn.cases import blank, groups, scipy_logits, shaken
from torchgmm import GaussianMixture, fit_select

CENTRES = np.array([[0.0, 0], [8, 0], [0, 8]])


def blobs(rng, n, centres=CENTRES):
    return centres[rng.integers(len(centres), size=n)] + rng.normal(size=(n, 2))


def at(centres, model="VVV"):
    return GaussianMixture.from_parameters([1 / 3] * 3, centres, [1, 1, 1], model)


def distance(gmm, centres):
    """From the centre that is served worst to its nearest mean."""
    return np.linalg.norm(gmm.means.numpy(force=True)[:, None] - centres, axis=2).min(0).max()


def test_a_step_of_one_is_a_step_of_em():
    gmm, x = shaken(blank("VVV")), groups()[0] / 3
    r = softmax(scipy_logits(gmm, x), 1)
    assert gmm.update(x, 1.0) is gmm
    assert_allclose(gmm.weights, r.mean(0))
    assert_allclose(gmm.means, [np.average(x, 0, own) for own in r.T])
    assert_allclose(gmm.covariances, [np.cov(x.T, aweights=own, bias=True) for own in r.T])


def test_steps_of_one_over_t_average_the_batches():
    x, gmm = groups()[0], GaussianMixture(1, 4).double().eval()
    for t, batch in enumerate(np.split(x, 10), 1):
        gmm.update(batch, 1 / t)
    assert_allclose(gmm.covariances[0], np.cov(x.T, bias=True))


@pytest.mark.parametrize("model", ["EVE", "AkjBkQkD", "VVV+t", "VVI+log+noise"])
def test_batches_of_64_come_within_a_percent_of_full_em(model):
    x, labels = groups(4000)
    x = np.exp(x / 3) if "+log" in model else 5 * x + 1000
    dims = 2 if model.startswith("A") else None
    gmm, full = GaussianMixture(3, 4, model, dims), fit_select(x[:1920], 3, model, init=labels[:1920], dims=dims).best
    for batch in np.split(x[:1920], 30):
        gmm.update(batch)
    # The margin is 1% of the log density of `groups` as they are, whose clusters have about unit variance.
    assert gmm.log_prob(x[1920:]).mean() > full.log_prob(x[1920:]).mean() - 0.06


def test_one_row_at_a_time():
    rng, gmm = np.random.default_rng(0), GaussianMixture(3, 2, "VVV+t")
    for row in blobs(rng, 220):
        gmm.update(row[None])
    assert distance(gmm, CENTRES) < 0.6


@pytest.mark.parametrize("speed", [0.01, 0.1])
def test_it_follows_clusters_that_drift(speed):
    rng, gmm = np.random.default_rng(0), at(CENTRES)
    for t in range(100):
        gmm.update(blobs(rng, 64, CENTRES + speed * t))
    assert np.abs(gmm.means.numpy() - (CENTRES + speed * t)).max() < 0.4


@pytest.mark.parametrize(("model", "step"), [("VVV", None), ("EII", None), ("VVI", 0.1), ("VVV", 1.0)])
def test_a_starved_component_is_revived(model, step):
    rng, gmm = np.random.default_rng(0), at([[0, 0], [8, 0], [500, 500]], model)
    for _ in range(40):
        gmm.update(blobs(rng, 64), step)
    assert distance(gmm, CENTRES) < 0.7 and gmm.weights.min() > 0.15


def test_a_rare_cluster_is_not_starved():
    rng, gmm = np.random.default_rng(0), GaussianMixture.from_parameters([0.5, 0.495, 0.005], CENTRES, [1, 1, 1])
    for _ in range(20):
        gmm.update(blobs(rng, 64, CENTRES[:2]))
    assert_allclose(gmm.means[2], CENTRES[2], atol=0.1)


def test_a_mixture_that_was_given_good_means_keeps_their_order():
    rng, gmm = np.random.default_rng(0), GaussianMixture(3, 2, "VVI").eval()
    gmm.means = CENTRES
    for _ in range(14):
        gmm.update(blobs(rng, 64))
    assert_allclose(gmm.means, CENTRES, atol=0.3)


def test_a_fit_to_the_first_few_rows_does_not_displace_a_trained_mixture():
    rng, gmm = np.random.default_rng(0), GaussianMixture(3, 2).double().eval()
    for own, trained in zip(gmm.parameters(), at(CENTRES).parameters(), strict=True):
        own.data.copy_(trained)
    assert_allclose(gmm.update(blobs(rng, 24)).covariances, at(CENTRES).covariances, atol=0.2)


def test_it_alternates_with_an_optimiser():
    rng, gmm = np.random.default_rng(0), at(CENTRES).float().train()
    held, optimiser = list(gmm.parameters()), torch.optim.SGD(gmm.parameters(), 1.0)
    x = torch.tensor(blobs(rng, 64), dtype=torch.float32, requires_grad=True)
    loss = gmm.log_prob(x).mean() * 0 - gmm.means.sum()
    with torch.autocast("cpu", torch.bfloat16):
        gmm.update(x)
    loss.backward()  # of a graph from before the update
    optimiser.step()
    with torch.inference_mode():
        gmm.update(x, 1e-9)
    assert_allclose(gmm.means.detach(), CENTRES + 1, atol=0.2)
    assert all(old is new for old, new in zip(held, gmm.parameters(), strict=True))
    assert all(gradient.any() for gradient in torch.autograd.grad(gmm.log_prob(x).sum(), held))


def test_frames_weights_missing_cells_and_leading_dimensions():
    x, labels = groups()
    frame = pd.DataFrame(x, columns=list("abcd"))
    gmm, counts = GaussianMixture.from_labels(frame, labels, standardize=True), 1 + np.arange(40) % 2
    x[:40:3, 1] = x[5] = np.nan
    weighted = copy.deepcopy(gmm).update(pd.DataFrame(x[:40, ::-1], columns=list("dcba")), sample_weight=counts)
    repeated = copy.deepcopy(gmm).update(x[:40].repeat(counts, 0).reshape(6, 10, 4))
    assert_allclose(weighted.covariances, repeated.covariances)
    assert not np.allclose(weighted.means, gmm.means)
    assert torch.equal(copy.deepcopy(gmm).update(x[:0]).update(x[5:6]).means, gmm.means)


@pytest.mark.parametrize("model", ["VVV", "AkjBkQkD"])
def test_rows_with_no_spread_leave_a_usable_mixture(model):
    gmm = GaussianMixture(3, 4, model)
    for step in None, None, 1.0, 1.0:
        gmm.update(np.ones((13, 4)), step)
    assert np.isfinite(gmm.log_prob(groups()[0])).all()


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (np.ones((3, 2)), {"step": 0}, "not a share"),
        ([np.ones((3, 2))] * 2, {}, "each in turn"),
        (np.ones((3, 5)), {}, "5 columns where 2"),
        (np.array([[1, np.inf]]), {}, "infinity"),
        (np.ones((3, 2)), {"sample_weight": [1, -1, 1]}, "sample_weight"),
    ],
)
def test_a_bad_call_changes_nothing(rows, options, cause):
    gmm = at(CENTRES)
    with pytest.raises(ValueError, match=cause):
        gmm.update(rows, **options)
    assert torch.equal(gmm.means, at(CENTRES).means)
