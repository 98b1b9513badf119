import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.testing import assert_close

import torchgmm
from tests.nn.cases import KINDS, NAMES, blank, groups, random_rows, shaken
from torchgmm import GaussianMixture


def preprocessed(name):
    """A fitted module with names, classes, a column left out where the model allows, z-scores and PCA."""
    x, codes = groups(d=5)
    frame = pd.DataFrame(x * [1, 2, 3, 4, 5] + 10, columns=list("abcde")).assign(flag=np.arange(len(x)) % 2)
    options = {"dims": [1, 2, 1]} if name.endswith("Dk") else {}
    labels = np.array(["x", "y", "z"])[codes]
    return GaussianMixture.from_labels(frame, labels, name, reduce=3, standardize=True, **options), frame


@pytest.mark.parametrize("repeated_eigenvalues", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_gradcheck(name, repeated_eigenvalues):
    gmm = blank(name) if repeated_eigenvalues else shaken(blank(name))
    names, steps = zip(*gmm.named_parameters(), strict=True)

    def logits(x, *values):
        return torch.func.functional_call(gmm, dict(zip(names, values, strict=True)), x)

    inputs = [value.detach().clone().requires_grad_() for value in (random_rows(3, gmm.n_features), *steps)]
    assert torch.autograd.gradcheck(logits, inputs, fast_mode=True)


@pytest.mark.parametrize("name", KINDS)
def test_eval_mode_has_the_same_first_and_second_derivatives(name):
    gmm, x = shaken(blank(name)), random_rows(5, 4)
    steps = list(gmm.parameters())
    gmm.mean_part.coordinates.register_hook(lambda gradient: 2 * gradient)

    def derivatives():
        first = torch.autograd.grad(gmm(x).add_(1).logsumexp(1).sum(), steps, create_graph=True)
        return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), steps)

    in_eval_mode = derivatives()
    gmm.train()
    assert_close(in_eval_mode, derivatives())


def test_function_transforms_see_through_the_module():
    gmm, other, x = shaken(blank("VEV")), shaken(GaussianMixture(3, 4, "VEV", seed=1).double(), 0.2), random_rows(5, 4)
    expected = torch.autograd.grad(other.train()(x).sum(), list(other.parameters()))
    borrowed = torch.func.functional_call(gmm, other.state_dict(keep_vars=True), x)
    assert_close(torch.autograd.grad(borrowed.sum(), list(other.parameters())), expected)
    per_row = torch.func.vmap(torch.func.jacfwd(lambda row: gmm.log_prob(row[None])[0]))(x)
    assert_close(per_row, torch.autograd.grad(gmm.log_prob(x.requires_grad_()).sum(), x)[0])


def test_input_gradients_pass_through_preprocessing():
    gmm, frame = preprocessed("VEV")
    x = torch.tensor(frame.to_numpy()[:2], requires_grad=True)
    with torch.inference_mode():
        gmm.predict(x)  # what this derives must be usable in a graph
    gmm.requires_grad_(False)
    assert torch.autograd.gradcheck(gmm.log_prob, x) and torch.autograd.gradgradcheck(gmm.log_prob, x)


def test_recomputed_chunks_give_the_same_gradients(use_small_chunks):
    gmm, x = shaken(blank("VVE")), random_rows(700, 4).requires_grad_()
    whole = torch.autograd.grad(gmm.log_prob(x).sum(), [x, *gmm.parameters()])
    use_small_chunks()
    assert_close(torch.autograd.grad(gmm.log_prob(x).sum(), [x, *gmm.parameters()]), whole)


def test_an_optimiser_finds_the_clusters_from_an_untrained_module():
    x = torch.cat([random_rows(100, 2) + 4, random_rows(100, 2, seed=1) - 4]).float()
    gmm = GaussianMixture(2, 2, "EVV")
    optimiser = torch.optim.Adam(gmm.parameters(), lr=0.1)
    for _ in range(500):
        optimiser.zero_grad()
        (-gmm.log_prob(x).mean()).backward()
        optimiser.step()
    exact = GaussianMixture.from_labels(x, np.repeat([0, 1], 100), "EVV")
    assert gmm.log_prob(x.numpy()).mean() == pytest.approx(exact.log_prob(x.numpy()).mean(), abs=1e-3)


def test_a_fitted_module_converts_to_numpy_and_still_trains():
    x, labels = groups()
    gmm = GaussianMixture.from_labels(x, labels, "VEV")
    before, shifted = gmm.means.numpy(), torch.tensor(x + 1)
    (-gmm.log_prob(shifted).mean()).backward()
    torch.optim.SGD(gmm.parameters(), lr=1e-3).step()
    assert (gmm.means.numpy() - before).mean() > 0
    assert gmm.train().means.requires_grad and gmm.distribution().mean.requires_grad


@pytest.mark.parametrize("name", KINDS)
def test_autocast_is_ignored(name):
    gmm, x = shaken(blank(name)).float(), random_rows(9, 4).float()
    with torch.autocast("cpu", torch.bfloat16):
        cast = gmm(x), gmm.predict_proba(x), gmm.covariances, gmm.sample(5, seed=0)[0]
    assert_close(cast, (gmm(x), gmm.predict_proba(x), gmm.covariances, gmm.sample(5, seed=0)[0]), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e6), (torch.float16, 200), (torch.bfloat16, 30)])
@pytest.mark.parametrize("name", KINDS)
def test_narrow_types_lose_nothing_to_a_large_offset(name, dtype, offset):
    x, labels = groups()
    gmm, rows = GaussianMixture.from_labels(x + offset, labels, name), torch.tensor(x + offset).to(dtype)
    exact = gmm.log_prob(rows.double().numpy())
    for module in (gmm, copy.deepcopy(gmm).to(dtype)):
        assert module.log_prob(rows).dtype == torch.float32
        assert_allclose(module.log_prob(rows).detach(), exact, atol=1e-3)
        with torch.no_grad():
            assert_allclose(module.log_prob(rows), exact, atol=1e-3)
    assert {step.dtype for step in module.parameters()} == {dtype}
    assert_array_equal(module.double().log_prob(rows.double().numpy()), exact)


def test_buffers_follow_the_module_to_another_device():
    gmm = blank("AkjBkQkDk").to("meta", torch.float16)
    assert {tensor.device.type for tensor in gmm.state_dict().values()} == {"meta"}
    assert gmm.transform.centre.dtype == torch.float64


@pytest.mark.parametrize("width", [3, 6])
@pytest.mark.parametrize("name", KINDS)
def test_state_dict_restores_everything(name, width):
    gmm, frame = preprocessed(name)
    torch.save(nn.Sequential(shaken(gmm, 0.1)).state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh = GaussianMixture(3, width, name).double()
    held = list(fresh.parameters())
    nn.Sequential(fresh).load_state_dict(torch.load(file, weights_only=True))
    assert_array_equal(fresh(frame[frame.columns[::-1]]), gmm(frame))
    assert (fresh.columns, fresh.dims, fresh.classes.tolist()) == (gmm.columns, gmm.dims, ["x", "y", "z"])
    assert all(old is new for old, new in zip(held, fresh.parameters(), strict=True))


@pytest.mark.parametrize("arguments", [(2, 4, "VVV"), (3, 5, "VVV"), (3, 4, "EVV")])
def test_another_mixtures_state_is_refused(arguments):
    with pytest.raises(RuntimeError, match=r"GaussianMixture\(3, 4, 'VVV'\)"):
        GaussianMixture(*arguments).load_state_dict(blank("VVV").state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda gmm: pickle.loads(pickle.dumps(gmm))])
def test_copies_are_equal_and_independent(duplicate):
    gmm, frame = preprocessed("AkjBkQkDk")
    before = gmm(frame)
    other = duplicate(gmm)
    assert_array_equal(other(frame), before)
    assert not np.allclose(shaken(other)(frame), before)
    assert_array_equal(gmm(frame), before)


@pytest.mark.parametrize("name", ["VVI", "VEV", "AkjBkQkDk"])
def test_compile_and_export_include_preprocessing(name):
    gmm, frame = preprocessed(name)
    x = torch.tensor(frame.to_numpy(), dtype=torch.float32)
    compiled = torch.compile(shaken(gmm, 0.1).log_prob, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(score(x).sum(), list(gmm.parameters())) for score in (compiled, gmm.log_prob)]
    assert_close(*gradients)
    exported = torch.export.export(gmm, (x[:7].clone(),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert_close(exported.module()(x), gmm(x))


@pytest.mark.parametrize("name", KINDS)
def test_recomputed_chunks_have_second_derivatives_and_take_missing_cells(name, use_small_chunks):
    gmm, x = shaken(blank(name)).train(), random_rows(300, 4)
    x[7, 1] = torch.nan
    inputs = [x.requires_grad_(), *gmm.parameters()]

    def derivatives():
        first = torch.autograd.grad(gmm.log_prob(x).square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    whole = derivatives()
    use_small_chunks()
    assert_close(derivatives(), whole)


@pytest.mark.parametrize("name", KINDS)
def test_the_default_device_is_not_used_for_work(name, tmp_path):
    x, labels = groups(d=8)
    x = np.column_stack([x, x[:, 0] + x[:, 1]])

    def use():
        GaussianMixture.from_labels(x, labels, name).save(tmp_path / "model")
        gmm = torchgmm.load(tmp_path / "model")
        return gmm.log_prob(x), gmm.threshold(x), gmm.sample(3, seed=0), gmm.covariances

    with torch.device("meta"):
        found = use()
    assert_close(found, use())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_jit_trace_takes_other_rows():
    gmm, x = shaken(blank("VEV")), random_rows(9, 4)
    assert_close(torch.jit.trace(gmm, x[:2])(x), gmm(x))
