"""The gradients of a training step, against those of torch.distributions."""

import copy

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.testing import assert_close

from tests.nn.cases import CLASSIC, blank, groups, random_rows, shaken
from torchgmm import GaussianMixture

FORMS = ["VVI", "VVE", "VVV"]


def gradients(score, gmm, x):
    values = score(x)
    upstream = random_rows(values.numel(), 1, seed=2).view_as(values).to(values.dtype)
    return values, *torch.autograd.grad(values, [x, *gmm.parameters()], upstream)


def stock(gmm, x):
    exact = copy.deepcopy(gmm).double().train()
    return gradients(exact.distribution().log_prob, exact, x.detach().double().requires_grad_())


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 5e-5)])
@pytest.mark.parametrize(
    ("name", "d"), [("V", 1), *((name, 5) for name in CLASSIC), ("VVV", 33), ("VVE", 64), ("EEV", 70)]
)
def test_gradients_match_torch_distributions(name, d, dtype, tolerance):
    gmm = shaken(GaussianMixture(3, d, name), 0.5 / d**0.5).to(dtype).train()
    x = random_rows(37, d).to(dtype).requires_grad_()
    found = gradients(gmm.log_prob, gmm, x)
    assert found[0].dtype == dtype
    assert_near(found, stock(gmm, x), tolerance)


@pytest.mark.parametrize("options", [{"standardize": True}, {"equal_weights": True}, {"reduce": 4}, {"reduce": 2}])
@pytest.mark.parametrize("name", FORMS)
def test_gradcheck_through_preprocessing(name, options):
    x, labels = groups()
    x = np.column_stack([x[:, :2], np.ones(len(x)), x[:, 2:]]) * [1, 20, 1, 0.1, 5] - 30
    gmm = shaken(GaussianMixture.from_labels(x, labels, name, **options), 0.1).train()
    rows = torch.tensor(x[:3], requires_grad=True)
    for score in (gmm, gmm.log_prob):
        assert_close(score(rows).detach().numpy(), score(x[:3]))
        # gradcheck moves the steps in place.
        assert torch.autograd.gradcheck(lambda x, *_, score=score: score(x), [rows, *gmm.parameters()], fast_mode=True)


@pytest.mark.parametrize("size", [0.25, 3.0])
def test_oblique_frames_keep_their_meaning(size):
    gmm, x = GaussianMixture(2, 48, "VEV").double(), random_rows(9, 48).requires_grad_()
    step = shaken(gmm, 0.1).train().orientation_part.coordinates
    step.data = size * random_rows(2, 48 * 48).view_as(step)
    found = gradients(gmm.log_prob, gmm, x)
    assert_near(found[:-1], stock(gmm, x)[:-1], 1e-10)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("distance", [30, 1e6])
def test_components_far_from_the_centre_keep_their_digits(name, distance):
    gmm, x = shaken(blank(name)).train(), (random_rows(20, 4) + distance).requires_grad_()
    gmm.mean_part.coordinates.data += distance
    assert_near(gradients(gmm.log_prob, gmm, x), stock(gmm, x), 1e-8)


@pytest.mark.parametrize("name", FORMS)
def test_other_ways_to_differentiate(name):
    gmm, x = shaken(blank(name)).train(), random_rows(3, 4).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, *_: gmm.log_prob(x), [x, *gmm.parameters()], fast_mode=True)
    jacobian = torch.autograd.functional.jacobian(gmm.distribution().log_prob, x)
    assert_close(torch.autograd.functional.jacobian(gmm.log_prob, x, vectorize=True), jacobian)
    values = gmm.log_prob(x)
    batched = torch.func.vmap(lambda row: torch.autograd.grad(values, x, row)[0])(torch.eye(3).double())
    assert_close(batched, jacobian)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(gmm.log_prob(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    assert_close(tangent, jacobian.sum((1, 2)))


@pytest.mark.parametrize("name", FORMS)
def test_autocast_changes_no_gradient(name):
    gmm, x = shaken(blank(name)).float().train(), random_rows(9, 4).float().requires_grad_()
    expected = gradients(gmm.log_prob, gmm, x)
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(gmm.log_prob, gmm, x)
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", FORMS)
def test_inputs_may_be_written_to_before_the_backward_pass(name, training):
    gmm, x = shaken(blank(name)).train(training), random_rows(9, 4)
    steps = list(gmm.parameters())
    expected, loss = torch.autograd.grad(gmm(x).sum(), steps), gmm(x).add_(1).sum()
    x.zero_()
    shaken(gmm)
    assert_close(torch.autograd.grad(loss, steps), expected)


@pytest.mark.parametrize("training", [True, False])
def test_frozen_and_pruned_parts(training):
    gmm, x = shaken(blank("VEV")).train(training), random_rows(9, 4)
    expected = torch.autograd.grad(gmm.log_prob(x).sum(), gmm.shape_part.coordinates)[0]
    gmm.requires_grad_(False).shape_part.requires_grad_()
    gmm.log_prob(x).sum().backward()
    assert_close([step.grad for step in gmm.parameters()], [None, None, None, expected, None])
    prune.identity(gmm.shape_part, "coordinates")
    assert_close(torch.autograd.grad(gmm.log_prob(x).sum(), gmm.shape_part.coordinates_orig)[0], expected)


@pytest.mark.parametrize("name", FORMS)
def test_float32_chunks_have_the_first_and_second_derivatives_of_float64(name, use_small_chunks):
    def derivatives(gmm, x):
        inputs = [x.requires_grad_(), *gmm.train().parameters()]
        ordinary = torch.autograd.grad(gmm.log_prob(x).sum(), inputs)
        first = torch.autograd.grad(gmm.log_prob(x).sum(), inputs, create_graph=True)
        return *ordinary, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    expected = derivatives(shaken(blank(name)), random_rows(600, 4))
    assert_near(derivatives(shaken(blank(name)).float(), random_rows(600, 4).float()), expected, 1e-4)
    use_small_chunks()
    assert_near(derivatives(shaken(blank(name)).float(), random_rows(600, 4).float()), expected, 1e-4)


@pytest.mark.parametrize("name", FORMS)
def test_empty_batches_and_bad_rows(name):
    gmm = shaken(blank(name)).train()
    gmm.log_prob(random_rows(0, 4)).sum().backward()
    assert not any(step.grad.any() for step in gmm.parameters())
    for value, cause in (torch.inf, "infinity"), (1e145, "too large"):
        with pytest.raises(ValueError, match=cause):
            gmm.log_prob(random_rows(3, 4).fill_diagonal_(value))


def test_a_subclass_may_hold_modules_of_its_own():
    class Projected(GaussianMixture):
        def __init__(self):
            super().__init__(3, 4)
            self.projection = torch.nn.Linear(4, 4)

    gmm, x = Projected().double(), random_rows(20, 4)
    for mode in True, False:
        [found] = torch.autograd.grad(gmm.train(mode).log_prob(x).sum(), gmm.mean_part.coordinates)
        [expected] = torch.autograd.grad(gmm.train().distribution().log_prob(x).sum(), gmm.mean_part.coordinates)
        assert_close(found, expected)


@pytest.mark.parametrize("change", ["hook", "subclass"])
def test_a_changed_part_is_trained_as_changed(change):
    gmm, x = shaken(GaussianMixture(3, 4).double()), random_rows(20, 4).requires_grad_()

    class Floored(type(gmm.volume_part)):
        def forward(self):
            return super().forward() + 1

    if change == "hook":
        gmm.volume_part.register_forward_hook(lambda _, __, volume: volume + 1)
    else:
        gmm.volume_part.__class__ = Floored
    assert_near(gradients(gmm.log_prob, gmm, x), stock(gmm, x), 1e-9)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rows", [200, 5000])
def test_an_optimiser_may_step_between_two_backward_passes(rows, training):
    gmm, x = GaussianMixture(10, 32, "VVI").double(), random_rows(rows, 32)
    [expected] = torch.autograd.grad(gmm.distribution().log_prob(x).sum(), gmm.mean_part.coordinates)
    first, second = gmm.train(training)(x).mean(), gmm.log_prob(x).sum()
    first.backward()
    torch.optim.SGD(gmm.parameters(), 0.1).step()
    assert_close(torch.autograd.grad(second, gmm.mean_part.coordinates)[0], expected)


@pytest.mark.parametrize("training", [True, False])
def test_grad_mode_inside_inference_mode_only_scores(training):
    gmm, x = GaussianMixture(3, 4).double().train(training), random_rows(20, 4)
    expected = gmm.distribution().log_prob(x).detach()
    with torch.inference_mode(), torch.enable_grad():
        assert_close(gmm.log_prob(x), expected)


def test_eval_mode_builds_no_graph_until_the_backward_pass():
    gmm, x, saved = shaken(blank("VVV")), random_rows(9, 4), []
    with torch.no_grad():
        expected = gmm.log_prob(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        values = gmm.log_prob(x)
        assert torch.equal(values, expected) and not any(len(x) in tensor.shape for tensor in saved)
        values.sum().backward()
    assert any(len(x) in tensor.shape for tensor in saved) and all(step.grad.any() for step in gmm.parameters())


@pytest.mark.parametrize("name", FORMS)
def test_eval_mode_has_the_batched_and_forward_derivatives_of_training_mode(name):
    gmm, x = shaken(blank(name)), random_rows(3, 4)
    x[1, 2] = torch.nan

    def derivatives():
        batched = torch.autograd.grad(
            gmm.log_prob(x), [*gmm.parameters()], torch.eye(3).double(), is_grads_batched=True
        )
        with forward_ad.dual_level():
            return batched, forward_ad.unpack_dual(gmm(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    in_eval_mode = derivatives()
    gmm.train()
    assert_close(in_eval_mode, derivatives())


def test_eval_mode_trains_what_a_hook_brings_in():
    gmm, x, floor = shaken(blank("VVV")), random_rows(9, 4), torch.tensor(1.0, requires_grad=True)
    gmm.predict(x)
    gmm.volume_part.register_forward_hook(lambda _, __, volume: volume + floor)
    found = [torch.autograd.grad(gmm.train(mode).log_prob(x).sum(), floor) for mode in (False, True)]
    assert_close(*found)


@pytest.mark.parametrize("distance", [0, 20, 3000, 1e6])
@pytest.mark.parametrize("name", FORMS)
def test_large_float32_batches_keep_their_digits(name, distance):
    gmm = shaken(GaussianMixture(8, 16, name), 0.1).train()
    gmm.mean_part.coordinates.data += distance
    x = (random_rows(4000, 16) + distance).float().requires_grad_()
    assert_near(gradients(gmm.log_prob, gmm, x), stock(gmm, x), 5e-4)


@pytest.mark.parametrize("name", FORMS)
def test_autocast_does_not_reach_a_large_batch(name):
    gmm, x = shaken(GaussianMixture(8, 16, name), 0.1).train(), random_rows(4000, 16).float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(gmm.log_prob, gmm, x)
    assert_near(found, stock(gmm, x), 1e-5)


@pytest.mark.parametrize("name", FORMS)
def test_a_row_at_a_mean_has_no_distance_and_the_precision_as_its_hessian(name):
    gmm = shaken(blank(name, k=1))
    mean, precision = gmm.means.clone().requires_grad_(), gmm.covariances[0].inverse()
    assert gmm.mahalanobis(mean).item() < 1e-12
    assert_close(torch.autograd.functional.hessian(lambda x: -gmm.log_prob(x[None])[0], mean[0]), precision)
