"""`torchgmm predict`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from torchgmm import GaussianMixture, fit_select


@pytest.fixture
def truth(blobs, tmp_path):
    """The clusters of blobs.csv, under a model saved in the folder `run` that left out a constant column."""
    (tmp_path / "run").mkdir()
    x = blobs[["a", "b", "c"]].assign(a=blobs["a"] * 100, site=4.5)
    blobs["a"] *= 100
    blobs.to_csv(tmp_path / "blobs.csv", index=False)
    fit_select(x, 2, "VVV").save(tmp_path / "run/model.safetensors")
    return (blobs["kind"] == "small").to_numpy()


def printed(outcome):
    assert outcome.status == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out), dtype={"id": str})


def test_columns_are_matched_by_name(command, blobs, truth):
    blobs[["c", "id", "b", "a"]].assign(extra=np.linspace(0, 1, 80)).rename(columns={"a": "A "}).to_csv(
        "new.csv", sep=";", decimal=",", index=False
    )
    outcome = command("predict run new.csv")
    assert_array_equal(printed(outcome)["cluster"], truth)
    assert printed(outcome)["id"].tolist() == blobs["id"].tolist()
    assert "extra (not in columns)" in outcome.err
    assert "extra" in printed(outcome)  # it may be an id that only the user knows for one


def test_out_holds_what_would_be_printed(command, truth):
    assert command("predict run/model.safetensors blobs.csv --out new.csv")[:2] == (0, "")
    assert Path("new.csv").read_text() == command("predict run blobs.csv").out


def test_one_row(command, blobs, truth):
    blobs[:1].to_csv("one.csv", index=False)
    assert printed(command("predict run one.csv"))["cluster"].tolist() == [truth[0]]


def test_other_names_need_columns(command, blobs, truth):
    blobs.rename(columns={"b": "beta"}).to_csv("new.csv", index=False)
    assert command("predict run new.csv").refused("no column 'b'")
    assert command("predict run new.csv --columns a,beta").refused("takes 3 columns")
    assert_array_equal(printed(command("predict run new.csv --columns a,beta,c"))["cluster"], truth)


def test_a_model_without_names_goes_by_position(command, blobs):
    x = blobs[["a", "b", "c"]].to_numpy()
    GaussianMixture.from_labels(x, blobs["kind"], "EEE").save("bare.safetensors")
    np.save("x.npy", x)
    np.save("narrow.npy", x[:, :2])
    assert printed(command("predict bare.safetensors x.npy"))["class"].tolist() == blobs["kind"].tolist()
    assert command("predict bare.safetensors narrow.npy").refused("takes 3 columns")


def test_an_input_column_named_cluster_is_kept_apart(command, blobs, truth):
    blobs.rename(columns={"kind": "cluster"}).to_csv("new.csv", index=False)
    rows = printed(command("predict run new.csv"))
    assert rows["cluster (input)"].tolist() == blobs["kind"].tolist()
    assert_array_equal(rows["cluster"], truth)


@pytest.mark.parametrize("out", ["blobs.csv", "run/model.safetensors"])
def test_an_input_is_never_replaced(command, truth, out):
    before = Path(out).read_bytes()
    assert command("predict run blobs.csv --out", out).refused("would replace an input")
    assert Path(out).read_bytes() == before


def test_a_model_of_numbered_columns_takes_the_files_in_order(command, blobs):
    result = fit_select(pd.DataFrame(blobs[["a", "b", "c"]].to_numpy()), 2, "VVV")
    result.save("model.safetensors")
    assert_array_equal(printed(command("predict model.safetensors blobs.csv"))["cluster"], result.labels)
