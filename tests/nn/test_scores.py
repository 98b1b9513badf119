import copy

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.nn.cases import KINDS, NAMES, blank, groups, random_rows, scipy_logits, shaken
from torchgmm import GaussianMixture

METHODS = ["forward", "log_prob", "predict", "predict_proba", "uncertainty", "mahalanobis"]


@pytest.mark.parametrize("name", NAMES)
def test_scores_match_scipy(name):
    gmm = shaken(blank(name))
    x = random_rows(37, gmm.n_features)
    logits = scipy_logits(gmm, x)
    moments = zip(gmm.means, gmm.covariances.inverse(), strict=True)
    expected = {
        "forward": logits,
        "log_prob": logsumexp(logits, 1),
        "predict": logits.argmax(1),
        "predict_proba": softmax(logits, 1),
        "uncertainty": 1 - softmax(logits, 1).max(1),
        "mahalanobis": np.hstack([cdist(x, mean[None], "mahalanobis", VI=inverse) for mean, inverse in moments]),
    }
    for method, values in expected.items():
        fast, graph = getattr(gmm, method)(x.numpy()), getattr(gmm, method)(x.clone().requires_grad_())
        assert isinstance(fast, np.ndarray) and graph.requires_grad == (method != "predict")
        assert_allclose(fast, values, atol=1e-10)
        assert_allclose(graph.detach(), values, atol=1e-10)
    assert_allclose(gmm.distribution().log_prob(x), expected["log_prob"])


@pytest.mark.parametrize("name", KINDS)
def test_densities_are_in_the_original_units(name):
    x, labels = groups()
    x = x * [1, 20, 0.1, 5] - 300
    gmm = GaussianMixture.from_labels(x, labels, name, standardize=True)
    assert_allclose(gmm(x), scipy_logits(gmm, x), atol=1e-7)
    assert_allclose(gmm.distribution().log_prob(torch.tensor(x)), gmm.log_prob(x))


def test_reduce_scores_the_residual_too():
    x = 7 * groups(d=5)[0]
    gmm = GaussianMixture.from_labels(x, np.zeros(len(x)), reduce=2)
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    values[:3] = values[:3].mean()
    covariance = vectors * values @ vectors.T
    assert_allclose(gmm.log_prob(x), multivariate_normal(x.mean(0), covariance).logpdf(x))
    assert_allclose(gmm.sample(50_000, seed=0)[0].T.cov(), covariance, atol=0.03 * covariance.max())


@pytest.mark.parametrize("method", METHODS)
def test_chunks_memmaps_and_streams_agree(method, tmp_path, use_small_chunks):
    score, x = getattr(shaken(blank("VEV")), method), random_rows(700, 4)
    whole = score(x.numpy())
    use_small_chunks()
    score = getattr(shaken(blank("VEV")), method)
    np.save(tmp_path / "x.npy", x.numpy())
    for rows in (np.load(tmp_path / "x.npy", mmap_mode="r"), DataLoader(TensorDataset(x, x[:, 0]), batch_size=300)):
        values = score(rows)
        assert isinstance(values, np.ndarray)
        assert_allclose(values, whole, atol=1e-10)
    assert score(x[:0].numpy()).shape == score(x[:0]).shape == (0, *whole.shape[1:])


def test_frames_are_matched_by_name():
    x, labels = groups()
    frame = pd.DataFrame(x, columns=list("abcd"))
    gmm = GaussianMixture.from_labels(frame, labels)
    shuffled = frame[list("dbca")].assign(note="text")
    assert_array_equal(gmm.log_prob(shuffled), gmm.log_prob(x))
    assert_allclose(gmm.log_prob([shuffled[:100], shuffled[100:]]), gmm.log_prob(x))


def test_predict_separates_tight_components_far_from_the_centre():
    gmm = GaussianMixture.from_parameters([0.4, 0.4, 0.2], [1e4, 1e4 + 1e-4, -1e4], [1e-10, 1e-10, 1.0])
    assert gmm.predict(1e4 + np.array([4.9e-5, 5.1e-5])).tolist() == [0, 1]


@pytest.mark.parametrize("method", METHODS)
def test_bad_rows_are_refused(method):
    score = getattr(blank("VVV"), method)
    for convert in (torch.tensor, np.array):
        with pytest.raises(ValueError, match="infinity in column 2"):
            score(convert([[0.0, 1.0, -np.inf, 0.0]]))
        with pytest.raises(ValueError, match="3 columns where 4"):
            score(convert([[0.0, 1.0, 2.0]]))


@pytest.mark.parametrize("name", KINDS)
def test_distances_are_exact_at_and_beside_a_mean(name):
    gmm = shaken(blank(name))
    step = 1e-7 * gmm.orientation[..., 0] * (gmm.volume * gmm.shape[:, 0]).sqrt()[:, None]
    assert_allclose(gmm.mahalanobis(gmm.means + step).diagonal(), 1e-7, rtol=1e-6)
    x = gmm.means.requires_grad_()
    assert not gmm.mahalanobis(x).diagonal().any()
    assert torch.autograd.grad(gmm.mahalanobis(x).sum(), x)[0].isfinite().all()


def test_scores_follow_changes_that_bump_no_version():
    gmm, x = shaken(blank("VVV")), random_rows(5, 4).numpy()
    before = gmm(x)
    gmm.mean_part.coordinates.data += 1
    assert_allclose(gmm(x + 1), before)
    gmm.preprocessing.centre += 1
    assert_allclose(gmm(x + 2), before)


def test_threshold_has_its_false_alarm_rate_with_few_rows():
    gmm = shaken(blank("EII"))  # not the source of the rows: the rate must hold all the same
    trials = random_rows(1000 * 29, 4).view(1000, 29, 4)
    thresholds = np.array([gmm.threshold(rows, false_alarm=0.1) for rows in trials])
    fresh = gmm.log_prob(random_rows(20_000, 4, seed=1).numpy())
    assert np.mean(fresh < thresholds[:, None]) == pytest.approx(0.1, abs=0.008)


@pytest.mark.parametrize(
    ("rows", "rate", "cause"),
    [(np.zeros((18, 4)), 0.05, "at least 19"), (np.zeros((50, 4)), 5, "rate"), (np.full((50, 4), np.nan), 0.1, "NaN")],
)
def test_threshold_refuses(rows, rate, cause):
    with pytest.raises(ValueError, match=cause):
        blank("EII").threshold(rows, rate)


@pytest.mark.parametrize("name", KINDS)
def test_samples_have_the_moments_of_their_components(name):
    x, labels = groups()
    gmm = GaussianMixture.from_labels(3 * x + 50, labels, name)
    rows, components = gmm.sample(60_000, seed=0)
    assert_close(components.bincount().double() / 60_000, gmm.weights, atol=0.01, rtol=0)
    for k in range(3):
        white = torch.linalg.solve(torch.linalg.cholesky(gmm.covariances[k]), (rows[components == k] - gmm.means[k]).T)
        assert white.mean(1).abs().max() < 0.04
        assert_close(white.cov(), torch.eye(4).double(), atol=0.05, rtol=0)


def test_sampling_is_seeded_and_leaves_global_state_alone():
    gmm, state = blank("VVV"), torch.get_rng_state()
    assert torch.equal(gmm.sample(5, seed=3)[0], gmm.sample(5, seed=3)[0])
    assert not torch.equal(gmm.sample(5)[0], gmm.sample(5)[0])
    assert torch.equal(state, torch.get_rng_state())
    assert gmm.sample(0)[0].shape == (0, 4)


@pytest.mark.parametrize("name", KINDS)
def test_one_row_and_many_rows_agree_with_scipy(name):
    gmm, x = shaken(blank(name)), random_rows(2000, 4).numpy()
    expected = scipy_logits(gmm, x)
    for rows in (1, 2000):
        assert_allclose(gmm(x[:rows]), expected[:rows], atol=1e-10)
        single = shaken(blank(name)).float()(x[:rows].astype(np.float32))
        assert single.dtype == np.float32
        assert_allclose(single, expected[:rows], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("rows", [2, 2000])
@pytest.mark.parametrize("name", KINDS)
def test_no_data_codes_are_outliers_not_nan(name, rows):
    gmm, x = shaken(blank(name)).float(), random_rows(rows, 4).float()
    x[0], x[1, 0] = -3.4e38, torch.nan
    expected = scipy_logits(gmm, x[[0, 0]].double())
    for module in (gmm.eval(), shaken(blank(name)).float().train()):
        assert module.log_prob(x)[0] == -torch.inf and module.log_prob(x)[1:].isfinite().all()
        assert module.predict_proba(x).isfinite().all()
        assert_allclose(expected[0, module.predict(x)[0]], expected.max(), rtol=1e-6)
    with pytest.raises(ValueError, match="too large to square in column 0"):
        gmm.log_prob(np.full((rows, 4), -1.7e308))


def test_scores_follow_a_write_to_one_entry_of_a_long_parameter():
    gmm, x = GaussianMixture(4, 130).double().eval(), random_rows(2, 130).numpy()
    gmm.shape_part.coordinates.data[:, -1, -1] = 1
    before = gmm(x)
    gmm.shape_part.coordinates.data[-1, -2, -1] = 0.3
    assert not np.allclose(gmm(x), before)
    assert_allclose(gmm(x), scipy_logits(gmm, x))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16])
def test_a_few_rows_of_any_dtype(dtype):
    gmm, x = shaken(blank("VVV")), (random_rows(2, 4) > 0).to(dtype)
    for module in (gmm, shaken(blank("VVV")).train()):
        assert_allclose(module(x).detach(), scipy_logits(gmm, x.double()), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_many_wide_rows_under_a_diagonal_model(dtype, tolerance):
    gmm, x = shaken(GaussianMixture(3, 41, "VVI")), random_rows(301, 41).numpy().astype(dtype)
    assert_allclose(gmm(x), scipy_logits(copy.deepcopy(gmm).double(), x), rtol=tolerance)
