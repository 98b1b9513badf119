"""--missing and --weight-type mean what they do in fit_select."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

ONE = "--models VVI --components 1 --json"


def log_densities(frame):
    """Of each row under one diagonal Gaussian, which a missing cell simply drops out of."""
    x = frame[["a", "b", "c"]].to_numpy()
    return np.nansum(norm(np.nanmean(x, 0), np.nanstd(x, 0)).logpdf(x), 1)


@pytest.fixture
def coded(blobs, tmp_path):
    blobs.loc[[3, 40], "b"] = -999
    blobs.to_csv(tmp_path / "coded.csv", index=False)
    return blobs


def test_a_code_is_named_and_then_remembered(command, coded):
    assert command(f"fit coded.csv {ONE}").refused("--missing -999; if it is a measurement, use --missing ''")
    want = log_densities(coded.replace(-999, np.nan))
    best = command(f"fit coded.csv {ONE} --missing ND,-999 --out run").json["best"]
    assert best["log_likelihood"] == pytest.approx(want.sum(), abs=0.01)
    assert_allclose(pd.read_csv(io.StringIO(command("predict run coded.csv").out))["log_density"], want, atol=0.01)


@pytest.mark.parametrize("line", ["fit coded.csv --out run --merge", "compare coded.csv --methods em"])
def test_a_value_that_looks_like_a_code_may_be_real(command, coded, line):
    best = command(f"{line} {ONE} --missing", "").json["table"][0]
    assert best["log_likelihood"] == pytest.approx(log_densities(coded).sum())


@pytest.mark.parametrize(("kind", "copies"), [("auto", 3), ("frequency", 3), ("sampling", 1)])
def test_equal_weights_count_only_as_frequencies(command, blobs, kind, copies):
    blobs.assign(w=3).to_csv("w.csv", index=False)
    line = f"fit w.csv --weights w --weight-type {kind}"
    best = command(f"{line} {ONE}").json["best"]
    assert best["log_likelihood"] == pytest.approx(copies * log_densities(blobs).sum())
    merged = command(f"{line} --models EII --components 2 --merge 2 --json").json["merge"]
    assert sorted(merged["sizes"]) == pytest.approx([30 * copies, 50 * copies])


def test_a_models_codes_do_not_hide_another_in_new_rows(command, coded):
    command(f"fit coded.csv {ONE} --missing -999 --out run")
    coded.loc[5, "a"] = -9999
    coded.to_csv("new.csv", index=False)
    assert command("predict run new.csv").refused("Column 'a' has -9999 in row 7 (data row 6)")
    found = pd.read_csv(io.StringIO(command("predict run new.csv --missing -9999").out))
    assert_allclose(found["log_density"], log_densities(coded.replace([-999, -9999], np.nan)), atol=0.3)
    assert pd.read_csv(io.StringIO(command("predict run new.csv --missing", "").out))["log_density"][5] < -1e5


def test_the_comparison_keeps_the_names_of_its_columns(command, blobs):
    lines = command("compare blobs.csv --methods em --models EII --components 2").out.splitlines()
    assert next(line for line in lines if line.startswith("method")).split()[:3] == ["method", "model", "n_components"]
