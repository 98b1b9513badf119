"""A Result comes back from its file as it was, and files of format version 1 still open."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import torchgmm
from tests.oracles import clusters, log_likelihood
from tests.saved_files import altering, contents

X = pd.DataFrame(clusters(120, 3, 2)[0] * [1, 10, 0.1], columns=["a", "<b>", "=c"]).assign(constant=1.0)
FIXTURES = Path(__file__).parent / "fixtures"  # fitted to `clusters(60, 2, 2, seed=5)`; never write them again
NEW_ROWS = pd.DataFrame({"b": [100.0, 70.0], "a": [5.0, 3.0], "constant": 1.0})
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
    assert contents(tmp_path / "result").tensors["cells.parameters.axes"].numel() == (0 + 1 + 2) * 3 * 3


@pytest.mark.parametrize("name", ["cells.parameters.mean", "cells.log_likelihood", "cells.history"])
def test_a_damaged_result_is_refused(name, tmp_path):
    torchgmm.fit_select(X, 1, "EII").save(tmp_path / "result")
    with altering(tmp_path / "result") as file:
        file.tensors[name] = file.tensors[name][1:]
    with pytest.raises(ValueError, match="damaged"):
        torchgmm.load(tmp_path / "result")


def test_a_version_1_mixture():
    mixture = torchgmm.load(FIXTURES / "mixture_v1.safetensors")
    assert (mixture.model, mixture.columns, mixture.classes.tolist()) == ("VVE", ["a", "b"], ["no", "yes"])
    np.testing.assert_allclose(mixture.means, [[11.774082733, 67.410616747], [7.466598461, 58.348508456]], rtol=1e-9)
    np.testing.assert_allclose(mixture.log_prob(NEW_ROWS), [-27.829531214, -37.320430171], rtol=1e-9)


def test_a_version_1_result_with_its_posteriors():
    result = torchgmm.load(FIXTURES / "result_v1.safetensors")
    assert (result.best.model, result.sizes, result.left_out) == ("VVV", [32, 28], {"constant": "constant"})
    assert result.labels[:8].tolist() == [1, 1, 0, 1, 0, 1, 1, 0]
    np.testing.assert_allclose(result.table["elbo"][:3], [-344.685412090, -346.537337250, -349.327093029], rtol=1e-9)
    rows = clusters(60, 2, 2, seed=5)[0] * [1, 10] + [5, 100]
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, rows), abs=1e-8)
    predictive = {"VVI": [-18.393697719, -21.161691756], "VVE": [-18.781124472, -21.329132910]}
    for model, values in (predictive | {"VVV": [-24.242939143, -26.769416038]}).items():
        np.testing.assert_allclose(result[model, 2].posterior.log_predictive(NEW_ROWS), values, rtol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_a_shared_subspace_is_saved_bit_for_bit_whichever_component_is_heaviest(seed, tmp_path):
    x, labels = clusters(200, 7, 3, seed=seed)
    result = torchgmm.fit_select(x, models="ABQD", init=labels, max_iter=5)
    result.save(tmp_path / "result")
    assert np.array_equal(torchgmm.load(tmp_path / "result").best.log_prob(x), result.best.log_prob(x))


@pytest.mark.parametrize("case", CASES)
def test_a_result_is_saved_as_it_now_predicts(case, tmp_path):
    result = torchgmm.fit_select(X, **CASES[case])
    row = result.table.dropna().iloc[-1]
    for mixture in result.best, result[row.model, row.n_components].float():
        before = mixture(X)
        mixture.log_prob(torch.tensor(X.to_numpy()) + 1).mean().neg().backward()
        torch.optim.Adam(mixture.parameters(), 0.3).step()
        assert not np.allclose(mixture(X), before)
    loaded = result
    for _ in range(2):
        loaded.save(tmp_path / "result")
        loaded = torchgmm.load(tmp_path / "result")
        assert np.array_equal(loaded.best(X), result.best(X))
        assert np.array_equal(loaded[row.model, row.n_components](X), result[row.model, row.n_components](X))


def test_a_mixture_that_was_only_used_is_not_stored_twice(tmp_path):
    result = torchgmm.fit_select(X, 2, "VVV")
    result.best.predict(X)
    result.save(tmp_path / "result")
    assert "trained" not in contents(tmp_path / "result").header


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((f"cells.parameters.{part}", np.nan) for part in ("weight", "mean", "variance", "axes")),
        ("cells.parameters.variance", -1.0),
        ("cells.parameters.weight", 0.0),
        ("cells.log_likelihood", np.nan),
        ("preprocessing.centre", np.inf),
        ("preprocessing.scale", 0.0),
        ("preprocessing.columns", 9),
        ("labels", 7),
    ],
)
def test_a_result_with_impossible_values_is_refused(name, value, tmp_path):
    torchgmm.fit_select(X, [1, 2], "VVV").save(tmp_path / "result")
    with altering(tmp_path / "result") as file:
        file.tensors[name][0] = value
    with pytest.raises(ValueError, match="damaged"):
        torchgmm.load(tmp_path / "result")


@pytest.mark.parametrize("kind", ["result", "mixture"])
def test_a_flipped_bit_is_refused_or_harmless(tmp_path, kind):
    result, path = torchgmm.fit_select(X, 2, "VVV"), tmp_path / "file"
    (result if kind == "result" else result.best).save(path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        try:
            loaded = torchgmm.load(path)
        except ValueError:
            continue
        assert np.array_equal((loaded.best if kind == "result" else loaded).log_prob(X), result.best.log_prob(X))
