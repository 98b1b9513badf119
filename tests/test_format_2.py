"""Files of format version 2, and state dicts with `coordinates`, open whole. Never write a fixture again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchgmm
from tests.saved_files import contents

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected_v2.json").read_text())  # what was reported when they were written
ROWS = pd.DataFrame(EXPECTED["rows"], columns=list("abcde"))


def check_mixture(mixture, expected):
    for name in "model", "n_parameters", "columns", "log_columns":
        assert getattr(mixture, name) == expected[name]
    tolerance = 1e-9 if mixture.means.dtype == torch.float64 else 1e-5
    for name in "weights", "means", "covariances":
        np.testing.assert_allclose(getattr(mixture, name), expected[name], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(mixture(ROWS), expected["logits"], rtol=tolerance)
    np.testing.assert_allclose(mixture.log_prob(ROWS), expected["log_prob"], rtol=tolerance)


@pytest.mark.parametrize("name", ["mixture_suffixes", "mixture_codes", "mixture_factor"])
def test_a_mixture_opens(name):
    check_mixture(torchgmm.load(FIXTURES / f"{name}_v2.safetensors"), EXPECTED[name])


@pytest.mark.parametrize("name", ["state_suffixes", "state_axes", "state_subspace"])
def test_a_trained_state_dict_loads_into_a_new_module(name):
    state, expected = torch.load(FIXTURES / f"{name}_v2.pt", weights_only=True), EXPECTED[name]
    mixture = torchgmm.GaussianMixture(3, 5, expected["model"]).to(state["mean_part.coordinates"].dtype)
    mixture.load_state_dict(state)
    check_mixture(mixture.eval(), expected)


def test_a_result_opens_with_every_cell():
    result, expected = torchgmm.load(FIXTURES / "result_suffixes_v2.safetensors"), EXPECTED["result_suffixes"]
    check_mixture(result.best, expected["best"])
    assert (result.n, result.sizes, result.labels.tolist()) == (expected["n"], expected["sizes"], expected["labels"])
    np.testing.assert_allclose(result.table["bic"], [row[2] for row in expected["table"]], rtol=1e-12)
    for model, log_prob in expected["cells"].items():
        np.testing.assert_allclose(result[model].log_prob(ROWS), log_prob, rtol=1e-9)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*_v2.safetensors")), ids=lambda path: path.stem)
def test_a_file_is_written_again_under_the_same_keys(path, tmp_path):
    torchgmm.load(path).save(tmp_path / "again")
    old, new = contents(path), contents(tmp_path / "again")
    torch.testing.assert_close(new.tensors, old.tensors, rtol=0, atol=0, equal_nan=True)
    assert new.metadata["version"] == old.metadata["version"] == "2"
    assert {key: new.header[key] for key in old.header} == old.header


@pytest.mark.parametrize("name", ["result_items", "mixed_trait", "mixed_censored"])
def test_a_fit_with_discrete_columns_opens(name):
    expected = json.loads((FIXTURES / "expected_items_v2.json").read_text())[name]
    loaded = torchgmm.load(FIXTURES / f"{name}_v2.safetensors")
    mixture = getattr(loaded, "best", loaded)
    for key in "model", "n_parameters", "column_types":
        assert getattr(mixture, key) == expected[key]
    np.testing.assert_allclose(mixture(pd.DataFrame(expected["rows"])), expected["logits"], rtol=1e-9)
