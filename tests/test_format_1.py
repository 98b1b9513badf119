"""Files and state dicts written at commit f83f4b4 open whole. Never write a fixture again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchgmm
from tests.saved_files import contents

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected_v1.json").read_text())  # what that commit reported for each
ROWS = pd.DataFrame(EXPECTED["rows"], columns=list("abcde"))


def named(kind):
    return [name for name in EXPECTED if name.startswith(kind)]


def check_mixture(mixture, expected):
    assert (mixture.model, list(mixture.dims)) == (expected["model"], expected["dims"])
    assert (mixture.equal_weights, mixture.n_parameters) == (expected["equal_weights"], expected["n_parameters"])
    assert mixture.columns == expected["columns"]
    assert (None if mixture.classes is None else mixture.classes.tolist()) == expected["classes"]
    tolerance = 1e-9 if mixture.means.dtype == torch.float64 else 1e-5
    for name in ("weights", "means", "covariances"):
        np.testing.assert_allclose(getattr(mixture, name), expected[name], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(mixture(ROWS), expected["logits"], rtol=tolerance)


@pytest.mark.parametrize("name", named("mixture"))
def test_a_mixture_opens_and_survives_being_saved_again(name, tmp_path):
    mixture = torchgmm.load(FIXTURES / f"{name}_v1.safetensors")
    check_mixture(mixture, EXPECTED[name])
    mixture.save(tmp_path / "again")
    check_mixture(torchgmm.load(tmp_path / "again"), EXPECTED[name])


def test_a_mixture_keeps_its_posterior():
    posterior = torchgmm.load(FIXTURES / "mixture_posterior_v1.safetensors").posterior
    np.testing.assert_allclose(posterior.log_predictive(ROWS), EXPECTED["mixture_posterior"]["log_predictive"], 1e-8)


@pytest.mark.parametrize("name", named("state"))
def test_a_trained_state_dict_loads_into_a_new_module(name):
    state, expected = torch.load(FIXTURES / f"{name}_v1.pt", weights_only=True), EXPECTED[name]
    mixture = torchgmm.GaussianMixture(3, 5, expected["model"]).to(state["mean_part.step"].dtype)
    mixture.load_state_dict(state)
    check_mixture(mixture.eval(), expected)


@pytest.mark.parametrize("name", named("result"))
def test_a_result_opens(name):
    result, expected = torchgmm.load(FIXTURES / f"{name}_v1.safetensors"), EXPECTED[name]
    check_mixture(result.best, expected["best"])
    assert (result.n, result.sizes, result.labels.tolist()) == (expected["n"], expected["sizes"], expected["labels"])
    columns = ["model", "n_components", "bic", "status"]
    pd.testing.assert_frame_equal(result.table[columns], pd.DataFrame(expected["table"], columns=columns), rtol=1e-12)
    assert result.best.model in result.summary()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*_v1.safetensors")), ids=lambda path: path.stem)
def test_a_file_is_written_again_under_the_same_keys(path, tmp_path):
    torchgmm.load(path).save(tmp_path / "again")
    old, new = contents(path), contents(tmp_path / "again")
    layouts = [{key: (tensor.shape, tensor.dtype) for key, tensor in file.tensors.items()} for file in (old, new)]
    assert layouts[0] == layouts[1]
    # A step that is not zero goes into its base, and the first test here checks that their sum has survived.
    moved = tuple(key.removesuffix("step") for key, step in old.tensors.items() if key.endswith(".step") and step.any())
    kept = [{key: tensor for key, tensor in file.tensors.items() if not key.startswith(moved)} for file in (old, new)]
    torch.testing.assert_close(*kept, rtol=0, atol=0, equal_nan=True)
    assert new.metadata == old.metadata | {"crc32": new.metadata["crc32"]}  # optional, and unknown to 0.2.0
    assert {key: new.header[key] for key in old.header} == old.header
    assert new.header.keys() - old.header.keys() <= {"n_rows", "weight_type"}  # which are optional
