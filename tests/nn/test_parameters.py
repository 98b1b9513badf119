from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

from tests.nn.cases import KINDS, NAMES, SUBSPACE, blank, groups, multiplied_out, random_rows, shaken
from torchgmm import GaussianMixture, Prior
from torchgmm.core.models import MODELS, ModelSpec
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters


def rules(name):
    """Whether volume, shape and orientation are Equal, Variable or the Identity. A subspace model has b, a and Q."""
    if name not in SUBSPACE:
        return name.ljust(3, "I")
    return ["V" if part in name else "E" for part in ("Bk", "Ak", "Qk")]


def is_shared(values):
    return torch.allclose(values, values[:1].expand_as(values), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_any_step_keeps_the_constraints(name):
    gmm, (volume, shape, orientation) = shaken(blank(name), 1.0), rules(name)
    d = gmm.n_features
    eye = torch.eye(d).double().expand(3, d, d)
    assert gmm.weights.sum() == pytest.approx(1)
    assert_close(gmm.shape.prod(1), torch.ones(3).double())
    assert_close(gmm.orientation.mT @ gmm.orientation, eye)
    assert_close(multiplied_out(gmm), gmm.covariances)
    assert is_shared(gmm.orientation) == (orientation != "V")
    if name not in SUBSPACE:
        assert is_shared(gmm.volume) == (volume == "E")
        assert is_shared(gmm.shape) == (shape != "V")
        assert torch.equal(gmm.shape, gmm.shape[:, :1].expand(3, d)) == (shape == "I")
        assert torch.equal(gmm.orientation, eye) == (orientation == "I")
        return
    variances = gmm.shape * gmm.volume[:, None]
    assert all(is_shared(row[q:]) for row, q in zip(variances, gmm.dims, strict=True))
    assert is_shared(variances[:, -1]) == (volume == "E")
    assert is_shared(variances[:, 0]) == (shape == "E")
    assert is_shared(variances[1, :2]) != ("j" in name)


@pytest.mark.parametrize("name", NAMES)
def test_the_coordinates_reach_every_free_parameter(name):
    gmm = shaken(blank(name)).train()
    flat = torch.cat([gmm.weights, gmm.means.flatten(), gmm.covariances.flatten()])
    rows = torch.autograd.grad(flat, list(gmm.parameters()), torch.eye(len(flat)).double(), is_grads_batched=True)
    rank = int(torch.linalg.matrix_rank(torch.cat([row.flatten(1) for row in rows], 1), atol=1e-9))
    expected = gmm.n_parameters
    if name in SUBSPACE:  # the usual count includes the sizes, and turns inside a round subspace
        expected -= 3 if name.endswith("Dk") else 1
        expected -= 0 if "j" in name else sum(q == 2 for q in gmm.dims[: 3 if "Qk" in name else 1])
    assert rank == expected


def test_shared_parts_are_stored_once_and_wide_models_hold_no_square_matrix():
    def size(*arguments):
        return sum(parameter.numel() for parameter in GaussianMixture(*arguments).parameters())

    assert size(9, 20, "EEE") - size(1, 20, "EEE") == 8 * 21  # a weight and a mean for each component
    for arguments in ("VVI",), ("AkjBkQkD", 3):
        assert max(tensor.numel() for tensor in GaussianMixture(2, 1000, *arguments).state_dict().values()) <= 6000


def test_the_constructor_is_seeded_and_leaves_global_state_alone():
    state = torch.get_rng_state()
    first, again, other = (GaussianMixture(3, 4, "abqkd", seed=seed).eval() for seed in (0, 0, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first.means, again.means) and not torch.equal(first.means, other.means)
    assert torch.pdist(first.means).min() > 0.1
    assert (first.model, first.dims, first.means.dtype) == ("ABQkD", (3, 3, 3), torch.float32)


@pytest.mark.parametrize("name", ["VVV", "AkjBkQkD"])
def test_from_fit_keeps_columns_of_very_different_scales(name):
    scales = torch.tensor([1e-4, 1.0, 1e4, 1e-2]).double()
    root = (random_rows(8, 4).view(2, 4, 4) + 2 * torch.eye(4)) * scales[:, None]
    axes, sd, _ = torch.linalg.svd(root)
    p = Parameters(torch.tensor([0.7, 0.3]).double(), random_rows(2, 4) * scales, sd**2, axes)
    fit = ModelSpec(MODELS[name], 2, () if name == "VVV" else (2, 2))
    if fit.dims:
        p = p._replace(variance=p.variance[:, :2], axes=axes[..., :2], noise=p.variance[:, 3])
    held = GaussianMixture.from_fit(fit, p, Transform.identity(4)).working_parameters()
    assert_close(held, p, rtol=1e-14, atol=0)


def test_an_orientation_is_the_gram_schmidt_of_its_coordinates():
    expected = torch.tensor([[1.0, -2.0], [2.0, 1.0]]) / 5**0.5
    full, subspace = GaussianMixture(1, 2, "EEV").eval(), GaussianMixture(1, 2, "ABQD", 1).eval()
    full.orientation_part.coordinates.data[:] = torch.tensor([[3.0, 0.0], [6.0, 1.0]])
    subspace.orientation_part.coordinates.data[:] = torch.tensor([[3.0], [6.0]])
    assert_close(full.orientation[0], expected)
    assert_close(subspace.orientation[0, :, 0], expected[:, 0])


@pytest.mark.parametrize("standardize", [False, True])
def test_from_labels_reports_the_groups_own_moments(standardize):
    x, codes = groups()
    x = x * [1, 100, 0.01, 5] + 1000
    frame = pd.DataFrame(x, columns=list("abcd")).assign(constant=1.0)
    gmm = GaussianMixture.from_labels(frame, np.array(["z", "m", "a"])[codes], "VVV", standardize=standardize)
    assert (gmm.classes.tolist(), gmm.columns, gmm.posterior) == (["a", "m", "z"], list("abcd"), None)
    for k, code in enumerate([2, 1, 0]):
        assert_allclose(gmm.weights[k].numpy(), np.mean(codes == code))
        assert_allclose(np.asarray(gmm.means)[k], x[codes == code].mean(0), rtol=1e-12)
        assert_allclose(gmm.covariances[k].numpy(), np.cov(x[codes == code].T, bias=True), rtol=1e-8)
    assert_close(multiplied_out(gmm), gmm.covariances, rtol=1e-8, atol=0)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("options", [{"standardize": True}, {"reduce": 3}, {"reduce": 3, "standardize": True}])
def test_the_parts_multiply_out_under_preprocessing(name, options):
    x, labels = groups()
    gmm = GaussianMixture.from_labels(x * [1, 10, 3, 5], labels, name, **options)
    assert_close(multiplied_out(gmm), gmm.covariances)
    assert_close(gmm.shape.prod(1), torch.ones(3).double())
    assert gmm.columns == [0, 1, 2, 3]


def test_reduce_reports_pca_space_in_the_unit_of_the_data():
    x = groups()[0] * 50
    gmm = GaussianMixture.from_labels(x, np.zeros(len(x)), reduce=2)
    assert_allclose(gmm.covariances[0], np.diag(np.linalg.eigvalsh(np.cov(x.T, bias=True))[:1:-1]), atol=1e-6)


def test_a_weight_of_two_is_a_repeated_row():
    x, labels = groups()
    counts = 1 + np.arange(len(x)) % 2
    weighted = GaussianMixture.from_labels(x, labels, "VEV", sample_weight=counts)
    repeated = GaussianMixture.from_labels(x.repeat(counts, 0), labels.repeat(counts), "VEV")
    assert_close(weighted.covariances, repeated.covariances)


def test_from_labels_reads_no_data_codes():
    x, labels = groups()
    x[::9, 1] = -9999
    with pytest.raises(ValueError, match="missing="):
        GaussianMixture.from_labels(x, labels, "VVI")
    gmm = GaussianMixture.from_labels(x, labels, "VVI", missing=-9999)
    holes = np.where(x == -9999, np.nan, x)
    assert_allclose(gmm.means, [np.nanmean(holes[labels == k], 0) for k in range(3)], atol=1e-5)
    assert_allclose(gmm.log_prob(x), gmm.log_prob(holes))


def test_the_total_of_sampling_weights_does_not_change_the_pull_of_a_prior():
    pytest.importorskip("pyro")
    x, labels = groups(30)
    fit = partial(GaussianMixture.from_labels, x, labels, "VVI", prior=Prior())
    plain, heavy = fit().covariances, np.full(30, 1000)
    assert_close(fit(sample_weight=heavy, weight_type="sampling").covariances, plain)
    assert not torch.allclose(fit(sample_weight=heavy).covariances, plain, rtol=0.01)


def test_from_parameters_gives_back_its_arrays():
    source = shaken(blank("VVV"))
    arrays = [values.numpy() for values in (source.weights, source.means + 1e6, source.covariances)]
    gmm = GaussianMixture.from_parameters(*arrays)
    for given, held in zip(arrays, (gmm.weights, gmm.means, gmm.covariances), strict=True):
        assert_allclose(held, given, rtol=1e-11)
    assert gmm.model == "VVV"
    assert GaussianMixture.from_parameters([0.5, 0.5], [0, 3], [1, 4]).volume.tolist() == pytest.approx([1, 4])


@pytest.mark.parametrize(
    ("weights", "means", "covariances", "cause"),
    [
        ([0.5], [[0, 0]], [np.eye(2)], "sum to 0.5"),
        ([1.5, -0.5], [[0], [1]], [[[1]], [[1]]], "negative"),
        ([1], [[0, 0]], [np.eye(3)], "shapes"),
        ([1], [[0, np.nan]], [np.eye(2)], "means has NaN"),
        ([1], [[0, 0]], [[[1, 0], [0.5, 1]]], "not symmetric"),
        ([1], [[0, 0]], [[[1, 2], [2, 1]]], "not positive definite"),
        ([1], [["a", "b"]], [np.eye(2)], "text"),
    ],
)
def test_from_parameters_refuses(weights, means, covariances, cause):
    with pytest.raises(ValueError, match=cause):
        GaussianMixture.from_parameters(weights, means, covariances)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((0, 2), "n_components"), ((2, 2.5), "n_features"), ((2, 2, "VXV"), "Unknown")],
)
def test_the_constructor_refuses(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        GaussianMixture(*arguments)


@pytest.mark.parametrize("dims", [2, 5])
def test_dims_is_for_subspace_models_only(dims):
    x, labels = groups(d=8)
    for make in (partial(GaussianMixture, 3, 8), partial(GaussianMixture.from_labels, x, labels)):
        assert (make("ABQkD").dims, make("ABQkD", None).dims) == ((5, 5, 5), (5, 5, 5))
        assert make("ABQkD", dims).dims == (dims,) * 3
        with pytest.raises(ValueError, match="VVV has none"):
            make("VVV", dims)
