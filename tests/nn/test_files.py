import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

import torchgmm
from tests.nn.cases import NAMES, blank, groups, random_rows, shaken
from torchgmm import GaussianMixture
from torchgmm.io import archive
from torchgmm.io.atomic import atomic_path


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
    assert (loaded.fit_spec, loaded.training) == (gmm.fit_spec, False)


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


def test_a_newer_file_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        blank("VVV").save(path)
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        torchgmm.load(path)


def test_a_file_that_contradicts_itself_is_refused(path):
    tensors, header = blank("VVV").pack()
    partial = dict(tensors)
    del partial["shape_part.base"]
    for contents in ((partial, header), (tensors, header | {"n_components": 2}), (tensors, {})):
        archive.write(path, "mixture", *contents)
        with pytest.raises(ValueError, match="damaged"):
            torchgmm.load(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(failure, path):
    path.write_text("earlier")
    with pytest.raises(failure), atomic_path(path) as draft:
        draft.write_text("half")
        raise failure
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
    tensors, header = blank("VVV").pack()
    tensors[name][-1] = value
    archive.write(path, "mixture", tensors, header)
    with pytest.raises(ValueError, match=f"damaged.*{name}"):
        torchgmm.load(path)
