"""What people expect of any torch layer."""

import copy
import io
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from tests.nn.cases import KINDS, NAMES, blank, groups, random_rows, shaken
from torchgmm import GaussianMixture


def test_the_constructor_follows_the_global_seed():
    def means(seed):
        torch.manual_seed(seed)
        return [GaussianMixture(3, 4).means.tolist() for _ in range(2)]

    assert means(1) == means(1) != means(2) and means(1)[0] != means(1)[1]


@pytest.mark.parametrize("name", [*KINDS, "EEV", "EEE+t"])
def test_parameters_are_the_whole_mixture(name):
    x, labels = groups()
    dims = 2 if name.startswith("A") else None
    student = GaussianMixture.from_labels(7 * x + 100, labels, name, dims)
    other = GaussianMixture.from_labels(groups(seed=1)[0], labels, name, dims)
    for teacher in other, GaussianMixture(3, 4, name, dims).double().eval():
        halfway = (teacher.means + student.means) / 2
        for share in 0.5, 1.0:
            for own, target in zip(teacher.parameters(), student.parameters(), strict=True):
                own.data.lerp_(target.data, share)
            assert_close(teacher.means, halfway if share < 1 else student.means)
        assert_allclose(teacher.log_prob(7 * x + 100), student.log_prob(7 * x + 100))


@pytest.mark.parametrize("name", ["VVV", "VEV", "AkjBkQkD"])
def test_an_ema_teacher_follows_updates(name):
    x, labels = groups(2000)
    student = GaussianMixture.from_labels(x[:100], labels[:100], name, 2 if name.startswith("A") else None)
    teacher = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for batch in np.split(x + 0.5, 20):
        teacher.update_parameters(student.update(batch))
    assert teacher.module.log_prob(x + 0.5).mean() == pytest.approx(student.log_prob(x + 0.5).mean(), abs=0.02)


def test_a_state_of_another_precision_loses_nothing():
    x, labels = groups()
    gmm, other = GaussianMixture.from_labels(x + 1e6, labels), GaussianMixture(3, 4).double()
    other.load_state_dict(copy.deepcopy(gmm).float().state_dict())
    assert_array_equal(other.log_prob(x + 1e6), gmm.log_prob(x + 1e6))


@pytest.mark.parametrize("training", [True, False])
def test_a_write_to_the_means_works_or_raises(training):
    gmm, new = blank("VVI").train(training), random_rows(3, 4)
    writes = [
        lambda: gmm.means.copy_(new),
        lambda: gmm.means.data.copy_(new),
        lambda: gmm.means.detach()[0].zero_(),
        lambda: gmm.means.__setitem__(0, 1.0),
        lambda: setattr(gmm.means, "data", new),
        lambda: nn.init.normal_(gmm.means),
        lambda: torch.add(new, 1, out=gmm.means),
        lambda: gmm.covariances.diagonal(dim1=1, dim2=2).mul_(2),
    ]
    for write in writes:
        with torch.no_grad(), pytest.raises(RuntimeError, match=r"gmm\.means = values"):
            write()
    with pytest.raises(AttributeError):
        gmm.weights = torch.ones(3)
    with pytest.raises(ValueError, match=r"Give \(3, 4\)"):
        gmm.means = new.T
    gmm.means = new
    assert_close(gmm.means, new)
    assert_close(gmm.mahalanobis(new).diagonal(), torch.zeros(3).double())


def test_reported_tensors_are_ordinary_in_every_other_way():
    gmm = blank("VVI").eval()
    means = gmm.means
    assert repr(means).startswith("tensor(") and f"{gmm.weights[0]:.2f}" == "0.33"
    torch.save(means, file := io.BytesIO())
    copies = [means.clone(), means + 0, means[[0, 1, 2]], copy.deepcopy(means), torch.load(io.BytesIO(file.getvalue()))]
    assert all(type(own) is torch.Tensor and torch.equal(own, means) for own in copies)
    assert pd.DataFrame(means).shape == (3, 4)
    assert_close(torch.func.vmap(lambda row: means - row)(means)[0], means - means[0])
    assert_close(torch.compile(lambda rows: rows * 2, fullgraph=True, backend="eager")(means), means + means)
    prototypes = nn.Parameter(gmm.means)
    prototypes.sum().backward()
    torch.optim.SGD([prototypes], 1.0).step()
    assert_close(prototypes, means - 1)


def test_shape_and_orientation_of_a_full_covariance_have_gradients():
    gmm = shaken(blank("VVV")).train()
    assert torch.autograd.gradcheck(lambda *_: (gmm.shape, gmm.orientation.square()), [gmm.shape_part.coordinates])


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_scoring_takes_leading_dimensions(convert):
    gmm, x = shaken(blank("VVV")), random_rows(24, 4)
    for name in "forward", "log_prob", "predict", "predict_proba", "uncertainty", "mahalanobis", "impute":
        flat = getattr(gmm, name)(convert(x))
        assert_close(getattr(gmm, name)(convert(x.view(2, 3, 4, 4))), flat.reshape(2, 3, 4, *flat.shape[1:]))
    assert gmm.threshold(convert(x.view(6, 4, 4))) == gmm.threshold(x)
    assert gmm(convert(x[:0].view(0, 5, 4))).shape == (0, 5, 3)


@pytest.mark.parametrize("name", ["EEE", "VVV"])
def test_relative_distances_take_off_those_under_one_gaussian(name):
    x, labels = groups()
    gmm, offsets = GaussianMixture.from_labels(x, labels, name), x - x.mean(0)
    whole = (offsets @ np.linalg.inv(np.cov(x.T, bias=True)) * offsets).sum(1, keepdims=True)
    assert_allclose(gmm.mahalanobis(x, relative=True), gmm.mahalanobis(x) ** 2 - whole, atol=1e-9)
    assert np.isposinf(gmm.mahalanobis(np.full((1, 4), np.nan), relative=True)).all()


@pytest.mark.parametrize("name", KINDS)
def test_relative_distances_use_the_mixtures_own_moments(name):
    gmm, x = shaken(blank(name)), random_rows(5, 4).requires_grad_()
    covariance = np.cov(gmm.means.T, aweights=gmm.weights, bias=True) + np.tensordot(gmm.weights, gmm.covariances, 1)
    whole = GaussianMixture.from_parameters([1], (gmm.weights @ gmm.means)[None], covariance[None])
    found, expected = gmm.mahalanobis(x, relative=True), gmm.mahalanobis(x) ** 2 - whole.mahalanobis(x) ** 2
    assert_close((found, torch.autograd.grad(found.sum(), x)), (expected, torch.autograd.grad(expected.sum(), x)))


@pytest.mark.parametrize("options", [{}, {"reduce": 4}, {"model": "AkjBkQkDk", "dims": [1, 2, 1]}, {"model": "EEI"}])
def test_sorted_by_renumbers_a_copy(options):
    x, labels = groups()
    frame = pd.DataFrame(x, columns=list("abcd"))
    gmm = GaussianMixture.from_labels(frame, np.array(["p", "q", "r"])[labels], **options)
    for column in "abcd":
        order, twin = frame[column].groupby(labels).mean().to_numpy().argsort(), gmm.sorted_by(column)
        assert_allclose(twin(frame), gmm(frame)[:, order])
        assert twin.classes.tolist() == gmm.classes[order].tolist()
    assert gmm.classes.tolist() == ["p", "q", "r"] and torch.equal(gmm.sorted_by(3).means, twin.means)
    with pytest.raises(ValueError, match="no column 'e'"):
        gmm.sorted_by("e")


@pytest.mark.parametrize("name", NAMES)
def test_from_parameters_makes_any_model(name):
    source = shaken(blank(name), 0.1)
    gmm, x = GaussianMixture.from_parameters(source.weights, source.means, source.covariances, name), random_rows(9, 4)
    assert (gmm.model, gmm.dims) == (name, source.dims)
    assert_close(gmm(x[:, : gmm.n_features]), source(x[:, : gmm.n_features]))


def test_from_parameters_takes_diagonals_and_single_variances():
    weights, means, diagonals = [0.5, 0.5], [[0, 0, 0], [1, 1, 1]], torch.tensor([[1.0, 2, 3], [3, 2, 1]]).double()
    for model in "EVI", "EEV", "VVV":
        assert_close(
            GaussianMixture.from_parameters(weights, means, diagonals, model).covariances, diagonals.diag_embed()
        )
    assert GaussianMixture.from_parameters(weights, means, [1, 4], "VII").volume.tolist() == pytest.approx([1, 4])


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("EEE", {}, "breaks the constraints of EEE"),
        ("VVI", {}, "breaks the constraints of VVI"),
        ("VVV+t", {}, "needs dof="),
        ("VVV+t", {"dof": 2}, "above 2"),
        ("VVV", {"dof": 5}, "has no dof"),
        ("VVV+log", {}, "at or below zero"),
        ("VVV+log", {"log_columns": [2]}, "not columns"),
        ("VVV+noise", {"noise_weight": 0.1, "noise_box": [[0, 0], [1, 0]]}, "noise_box"),
    ],
)
def test_from_parameters_refuses_what_the_model_cannot_hold(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        GaussianMixture.from_parameters([0.5, 0.5], [[0, 0], [1, 1]], [np.eye(2), [[2, 1], [1, 2]]], model, **options)


class Scores(nn.Module):
    def __init__(self, gmm):
        super().__init__()
        self.gmm = gmm

    def forward(self, x):
        return self.gmm.log_prob(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo"), [("VVE+log+t+noise", True), *((name, False) for name in (*KINDS, "VEV+log+t+noise"))]
)
def test_onnx_runtime_gives_the_same_scores(name, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    gmm, x = shaken(blank(name), 0.3).float(), random_rows(30, 4).float().exp()
    shapes = {"dynamic_shapes": [{0: "rows"}], "verbose": False} if dynamo else {"dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(Scores(gmm).eval(), (x[:7].clone(),), tmp_path / "m", input_names=["x"], dynamo=dynamo, **shapes)
    [found] = runtime.InferenceSession(tmp_path / "m").run(None, {"x": x.numpy()})
    assert_allclose(found, gmm.log_prob(x.double().numpy()), rtol=1e-5)


@pytest.mark.parametrize("name", ["vae", "online_clustering"])
def test_example(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"](epochs=2)
    assert float(capsys.readouterr().out.split("ARI ")[-1].split()[0]) > 0.15
