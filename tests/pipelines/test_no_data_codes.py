"""Codes are refused until they are declared, and then they are missing cells wherever rows are read."""

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils.data import DataLoader

import torchgmm
from tests.oracles import clusters
from torchgmm import GaussianMixture, fit_select, metrics
from torchgmm.data import devices
from torchgmm.sklearn import ModelBasedClustering

X, GROUPS = clusters(300, 3, 2)
HOLES = (np.random.default_rng(1).random(X.shape) < 0.03) & (np.arange(300) > 5)[:, None]
HOLES[5, 1] = True
HOLED, CODED = np.where(HOLES, np.nan, X), np.where(HOLES, -9999, X)
FIT = {"n_components": 2, "models": "VVV", "init": "kmeans++"}


def mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "array": lambda x, _: x,
    "float32 tensor": lambda x, _: torch.tensor(x).float(),
    "frame": lambda x, _: pd.DataFrame(x),
    "memmap": mapped,
    "stream": lambda x, _: DataLoader(x, 64),
}


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("code", [-9999, -3.4e38])
@pytest.mark.parametrize("form", FORMS)
def test_a_code_is_named_and_then_read_as_nan(form, code, resident, tmp_path, monkeypatch):
    want = fit_select(FORMS[form](HOLED, tmp_path), **FIT)
    if not resident:
        monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)
    rows = np.where(HOLES, code, X)
    x = FORMS[form](rows, tmp_path)
    with pytest.raises(ValueError, match=r"at row 5, column 1,.*missing=-(9999|3.4e\+38);.*missing=\(\)"):
        fit_select(x, **FIT)
    result = fit_select(x, missing=code, **FIT)
    assert result.rows[0]["bic"] == pytest.approx(want.rows[0]["bic"], abs=0.01)
    assert_array_equal(result.labels, want.labels)
    assert (rows[HOLES] == code).all()


def test_the_error_lists_every_code_even_one_too_large_to_square():
    frame = pd.DataFrame(X.copy(), columns=list("abc"))
    frame.loc[9, "a"], frame.loc[4, "c"] = np.finfo(float).min, -999
    with pytest.raises(ValueError, match=r"-999 at row 4, column c,.*missing=\[-1.797693e\+308, -999\]"):
        fit_select(frame)
    assert fit_select(frame, missing=[-1.797693e308, -999], **FIT).sizes == fit_select(X, **FIT).sizes


def test_a_value_that_is_no_code_is_kept():
    mean = fit_select(CODED, 1, "VVI", missing=()).best.means
    assert_allclose(mean[0], CODED.mean(0))


def test_a_code_in_a_row_of_no_weight_is_ignored():
    complete = ~HOLES.any(1)
    assert_allclose(fit_select(CODED, 1, "VVI", sample_weight=complete).best.means[0], X[complete].mean(0))


def test_codes_among_whole_numbers():
    x = np.where(HOLES, -32768, 100 * X).astype(np.int16)
    gmm = fit_select(x, 1, "VVI", missing=-32768).best
    assert_allclose(gmm.means[0], np.nanmean(np.where(HOLES, np.nan, x), 0), rtol=1e-4)
    assert_allclose(gmm.log_prob(x), gmm.log_prob(np.where(HOLES, np.nan, x)))
    for table in (x, pd.DataFrame(x)):
        assert_allclose(gmm.impute(table), np.where(HOLES, gmm.means[0], x))


def copies(result, folder):
    yield result.best
    for saved in (result, result.best):
        saved.save(folder / "file")
        yield getattr(loaded := torchgmm.load(folder / "file"), "best", loaded)
    blank = GaussianMixture(2, 3).double()
    blank.load_state_dict(result.best.state_dict())
    yield blank.eval()


@pytest.mark.parametrize("rows", [slice(5, 6), slice(None)])
def test_every_copy_of_the_model_remembers_its_codes(rows, tmp_path):
    result = fit_select(CODED, missing=-9999, **FIT)
    for gmm in copies(result, tmp_path):
        for call in ("predict", "log_prob", "predict_proba", "mahalanobis", "impute"):
            assert_allclose(getattr(gmm, call)(CODED[rows]), getattr(result.best, call)(HOLED[rows]))
    assert_allclose(result.best.impute(pd.DataFrame(CODED)), result.best.impute(HOLED))
    assert metrics.fit_indices(result, CODED).bic == pytest.approx(result.rows[0]["bic"])


def test_training_sees_codes_as_missing_cells():
    gmm = fit_select(CODED, missing=-9999, **FIT).best.train()
    got, want = (torch.autograd.grad(gmm.log_prob(torch.tensor(x) * 1).sum(), gmm.parameters()) for x in (CODED, HOLED))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("missing", "version"), [(None, "1"), ((), "1"), (-9999, "2")])
def test_only_codes_need_format_2(missing, version, tmp_path):
    result = fit_select(X, 1, "EII", missing=missing)
    for saved in (result, result.best):
        saved.save(tmp_path / "file")
        with safetensors.safe_open(tmp_path / "file", "pt") as file:
            assert file.metadata()["version"] == version


def test_the_estimator_and_compare_take_codes():
    assert_allclose(
        ModelBasedClustering(missing=-9999, **FIT).fit(CODED).means_, ModelBasedClustering(**FIT).fit(HOLED).means_
    )
    for held_out in (lambda x: None, lambda x: x[:50]):
        got = torchgmm.compare(CODED, "em", held_out=held_out(CODED), missing=-9999, **FIT).table
        assert got.held_out[0] == pytest.approx(
            torchgmm.compare(HOLED, "em", held_out=held_out(HOLED), **FIT).table.held_out[0]
        )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("cells", "size"), [((9, 1), 1e16), ((9, 1), -1e30), (9, 1e25)])
def test_a_row_that_would_drown_the_others_is_left_out_and_named(form, cells, size, tmp_path):
    x = X.copy()
    x[cells] = size
    result, want = fit_select(FORMS[form](x, tmp_path), **FIT), fit_select(np.delete(X, 9, 0), **FIT)
    assert (result.n, result.left_out) == (299, {})
    assert result.rows[0]["bic"] == pytest.approx(want.rows[0]["bic"], abs=0.01)
    assert_array_equal(np.delete(np.asarray(result.labels), 9), want.labels)
    [note] = result.notes
    assert f"{size:g} at row 9, column" in note


def test_a_few_large_probabilities_among_tiny_ones_are_not_wild():
    chance = np.r_[0.9, 0.99, 1e-20 * np.random.default_rng(0).random(298)]
    assert fit_select(np.c_[X, chance], 1, "VVI").n == 300
