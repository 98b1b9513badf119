import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

import torchgmm
from tests.nn.cases import NAMES, blank, groups, random_rows, shaken
from tests.saved_files import altering
from torchgmm import GaussianMixture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_module_gives_the_same_bits(name, dtype, path):
    gmm = shaken(blank(name)).to(dtype)
    gmm.save(path)
    loaded, x = torchgmm.load(path), random_rows(50, gmm.n_features).to(dtype)
    assert torch.equal(loaded(x), gmm(x)) and torch.equal(loaded.predict_proba(x), gmm.predict_proba(x))
    assert (loaded.model, loaded.n_components, loaded.dims) == (gmm.model, gmm.n_components, gmm.dims)
    assert not loaded.training


@pytest.mark.parametrize(
    "classes",
    [
        np.array([2, 5, 2**60 + 1]),
        np.array([0.1, 0.2, 1 / 3]),
        np.array(["=1+1", "b", "é"], dtype=object),
        np.array([b"a", b"b", b"c"]),
        np.array(["2020-01-01", "2020-01-02", "2021-01-01"], dtype="datetime64[ns]"),
    ],
)
def test_names_classes_and_preprocessing_are_saved(classes, path):
    x, codes = groups()
    frame = pd.DataFrame(x, columns=["<script>", "größe", "c", "d"]).assign(constant=2.0)
    gmm = GaussianMixture.from_labels(frame, classes[codes], reduce=2, standardize=True, equal_weights=True)
    gmm.save(str(path))
    loaded = torchgmm.load(str(path))
    path.write_bytes(b"")
    assert_array_equal(loaded.log_prob(frame), gmm.log_prob(frame))
    assert_array_equal(loaded.classes, gmm.classes, strict=True)
    assert (loaded.columns, loaded.n_parameters) == (gmm.columns, gmm.n_parameters)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_file_is_refused(kept, path):
    blank("VVV").save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut short"):
        torchgmm.load(path)


def test_foreign_files_are_refused(path):
    path.write_bytes(pickle.dumps(blank("VVV")))
    with pytest.raises(ValueError, match="not a torchgmm file"):
        torchgmm.load(path)
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not a torchgmm one"):
        torchgmm.load(path)


@pytest.mark.parametrize("version", ["2", "3", "4"])
def test_a_newer_file_is_refused(version, path):
    blank("VVV").save(path)
    with altering(path) as file:
        file.metadata["version"] = version
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        torchgmm.load(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.tensors.pop("shape_part.base"),
        lambda file: file.tensors.update(unknown=torch.ones(1)),
        lambda file: file.header.update(n_components=2),
        lambda file: file.header.clear(),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(damage, path):
    blank("VVV").save(path)
    with altering(path) as file:
        damage(file)
    with pytest.raises(ValueError, match="damaged"):
        torchgmm.load(path)


def test_a_tensor_that_the_format_lacks_stops_save_but_travels_in_a_state_dict(path):
    gmm, other = shaken(blank("VVV")), blank("VVV")
    gmm.register_buffer("extra", torch.ones(1))
    other.register_buffer("extra", torch.zeros(1))
    with pytest.raises(ValueError, match="no place for extra"):
        gmm.save(path)
    other.load_state_dict(gmm.state_dict())
    assert other.extra == 1 and not path.exists()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(failure, path, monkeypatch):
    def write_half(file, _):
        file.write_text("half")
        raise failure

    path.write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(failure):
        blank("EII").save(path)
    assert path.read_text() == "earlier" and list(path.parent.iterdir()) == [path]


def test_replacing_a_file_keeps_its_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    blank("EII").save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and torchgmm.load(path).model == "EII"


def test_a_missing_folder_is_named(path):
    with pytest.raises(ValueError, match="no folder"):
        blank("EII").save(path / "inside")


@pytest.mark.parametrize(
    ("name", "value"),
    [("mean_part.step", np.nan), ("volume_part.base", -1), ("preprocessing.scale", 0), ("preprocessing.columns", 9)],
)
def test_impossible_values_are_refused(name, value, path):
    blank("VVV").save(path)
    with altering(path) as file:
        file.tensors[name][-1] = value
    with pytest.raises(ValueError, match=f"damaged.*{name}"):
        torchgmm.load(path)
