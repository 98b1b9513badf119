"""A Result and a posterior come back from their file as they were."""

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch

import torchgmm
from tests.oracles import clusters
from torchgmm.core import archive

X = pd.DataFrame(clusters(120, 3, 2)[0] * [1, 10, 0.1], columns=["a", "<b>", "=c"]).assign(constant=1.0)
CASES = {
    "all models": {"n_components": [1, 2, 40], "init": "kmeans++"},
    "standardised": {"n_components": 2, "models": ["VVI", "VVE"], "standardize": True, "equal_weights": True},
    "reduced": {"n_components": 2, "models": "VEV", "reduce": 2, "method": "cem", "criterion": "icl"},
    "subspace": {"n_components": 2, "models": ["AkjBkQkDk", "AjBQD", "EII"], "dims": 1, "init": "kmeans++"},
}


@pytest.mark.parametrize("case", CASES)
def test_a_result_comes_back_bit_for_bit(case, tmp_path):
    result = torchgmm.fit_select(X, **CASES[case])
    result.save(tmp_path / "result")
    loaded = torchgmm.load(tmp_path / "result")
    pd.testing.assert_frame_equal(loaded.table, result.table, check_exact=True)
    assert loaded.summary() == result.summary()
    for name in ("labels", "history"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(result, name), strict=True)
    for row in result.table.dropna().itertuples():
        new, old = (r[row.model, row.n_components] for r in (loaded, result))
        assert (new.columns, new.dims) == (old.columns, old.dims)
        assert np.array_equal(new(X[X.columns[::-1]]), old(X))


def test_tensor_labels_stay_tensors_and_axes_are_stored_once(tmp_path):
    result = torchgmm.fit_select(torch.tensor(X.to_numpy()), 2, ["VVI", "EEE", "VVV"], init="kmeans++")
    result.save(tmp_path / "result")
    assert torch.equal(torchgmm.load(tmp_path / "result").labels, result.labels)
    with safetensors.safe_open(tmp_path / "result", "pt") as file:
        assert file.get_tensor("cells.parameters.axes").numel() == (0 + 1 + 2) * 3 * 3


@pytest.mark.parametrize("name", ["cells.parameters.mean", "cells.log_likelihood", "cells.history"])
def test_a_damaged_result_is_refused(name, tmp_path):
    torchgmm.fit_select(X, 1, "EII").save(tmp_path / "result")
    kind, tensors, header = archive.read(tmp_path / "result")
    archive.write(tmp_path / "result", kind, tensors | {name: tensors[name][1:]}, header)
    with pytest.raises(ValueError, match="damaged"):
        torchgmm.load(tmp_path / "result")
