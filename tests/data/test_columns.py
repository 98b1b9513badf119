import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_iris

from torchgmm.data.prepare import make_source


def normal(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d))


def dropped(x, **options):
    source = make_source(x, **options)
    return sorted(set(range(source.transform.width)) - set(source.transform.columns.tolist()))


def with_total(x):
    return np.c_[x, x.sum(1)]


def test_each_reason_is_named():
    frame = pd.DataFrame(normal(100, 3), columns=list("abc"))
    frame = frame.assign(one=0.1, flag=frame.a > 0, total=frame.a + frame.c, blank=np.nan)
    assert make_source(frame).left_out == {
        "one": "constant",
        "flag": "only two distinct values",
        "total": "a linear combination of a, c",
        "blank": "every cell is missing",
    }
    assert dropped(frame, keep_columns=lambda width: width == 7) == [6]
    assert dropped(frame, keep_columns=True, standardize=True) == [3, 6]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("n", [12, 200, 5000])
def test_proportions_and_totals_lose_their_last_column(dtype, n):
    parts = np.random.default_rng(1).gamma(2, size=(n, 4)).astype(dtype)
    shares = parts / parts.sum(1, keepdims=True)
    assert dropped(shares) == dropped(shares.astype(float)) == [3]
    assert dropped(with_total(parts)) == [4]
    assert dropped(np.c_[parts, shares.sum(1)]) == [4]


@pytest.mark.parametrize("units", [[1e-8] * 5, [1e8, 1, 1e-8, 1e4, 1e-4]])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_units_and_offsets_do_not_matter(units, offset):
    assert dropped((with_total(normal(300, 4)) + offset) * units) == [4]
    assert dropped((normal(300, 5) + offset) * units) == []


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_the_layer_norm_direction_goes(dtype):
    axes = np.linalg.qr(normal(96, 96, 1))[0]
    hidden = torch.tensor(normal(3000, 96) * np.geomspace(1, 0.01, 96) @ axes)
    gain, bias = torch.tensor(1 + 0.2 * normal(2, 96, 2)).to(dtype)
    features = torch.nn.functional.layer_norm(hidden.to(dtype), (96,), gain, bias)
    assert len(dropped(features)) == len(dropped(features.double())) == 1
    assert dropped(hidden.to(dtype)) == []


@pytest.mark.parametrize("n", [30, 400, 20_000])
@pytest.mark.parametrize("clusters", [2, 5, 50])
def test_far_clusters_lose_only_a_true_dependence(n, clusters):
    x = normal(n, 3) + 1e8 * (np.arange(n) % min(clusters, n // 6))[:, None]
    assert dropped(x) == []
    assert dropped(with_total(x)) == [3]


@pytest.mark.parametrize("size", [1e4, 1e9, 1e15])
@pytest.mark.parametrize("n", [50, 20_000])
def test_a_wild_row_loses_only_a_true_dependence(size, n):
    x = normal(n, 3)
    x[5] *= size
    assert dropped(x) == []
    assert dropped(with_total(x)) == [3]


def test_float32_far_from_zero_keeps_its_columns():
    assert dropped((normal(500, 3) + 1e6).astype(np.float32)) == []
    assert dropped((normal(500, 3) + 1e4 * (np.arange(500) % 2)[:, None]).astype(np.float32)) == []


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("load", [load_iris, load_breast_cancer])
def test_real_tables_keep_their_columns(load, dtype):
    assert dropped(torch.tensor(load().data).to(dtype)) == []


@pytest.mark.parametrize("streamed", [False, True])
def test_decisions_hold_on_all_rows(streamed):
    x = np.c_[with_total(normal(100_000, 2)), np.arange(100_000) % 2, np.zeros((100_000, 2))]
    x[77, 4] = 1
    x[[78, 79], 5] = 1, 2
    assert dropped(np.split(x, 10) if streamed else x) == [2, 3, 4]
    x[12_345, 2:4] += 0.01
    assert dropped(np.split(x, 10) if streamed else x) == [4]
    assert dropped(x, sample_weight=np.arange(100_000) != 12_345) == [2, 3, 4]


def test_a_total_with_a_rare_part_is_found():
    x = np.c_[normal(100_000, 2), np.zeros(100_000)]
    x[[5, 50, 500], 2] = 1, 2, 3
    assert dropped(with_total(x)) == [3]


def test_a_total_goes_rather_than_a_slight_part_after_it():
    large, slight = (normal(200, 2) * [1, 1e-4]).T
    assert dropped(np.c_[large, large + slight, slight]) == [1]


def test_a_total_of_few_valued_parts_is_found():
    assert dropped(with_total(np.random.default_rng(3).integers(1, 4, (500, 2)))) == [2]


def test_dependence_is_found_among_missing_cells():
    x = np.c_[with_total(normal(5000, 3)), normal(5000, 2, 1)]
    x[np.random.default_rng(4).random(x.shape) < 0.2] = np.nan
    assert dropped(x) == [3]


def test_low_rank_data_keep_their_rank_and_wide_data_everything():
    assert dropped(normal(300, 7) @ normal(7, 60, 1)) == list(range(7, 60))
    assert dropped(normal(20, 50)) == dropped(normal(20, 20)) == dropped(normal(21, 20)) == []


@pytest.mark.parametrize(("x", "keep"), [(np.ones((9, 2)), False), (np.ones((9, 2)), True), (np.eye(4), False)])
def test_no_usable_column_is_an_error(x, keep):
    with pytest.raises(ValueError, match="No column of x can be described"):
        make_source(x, keep_columns=keep)


def test_heavy_ties_are_noted():
    x = normal(400, 3)
    frame = pd.DataFrame({"plain": x[:, 0], "likert": (2 * x[:, 1]).round().clip(-3, 3), "spend": x[:, 2].clip(0)})
    (note,) = make_source(frame).notes
    assert "likert, spend" in note and "plain" not in note
    assert make_source(load_iris().data).notes == []


WILD = {"cell": (7, 1), "two cells": (7, slice(2)), "row": 7, "first row": 0, "a tenth": (slice(None, None, 10), 1)}


@pytest.mark.parametrize("size", [1e6, -1e9, 1e12, 1e19, -1e25, 1e30])
@pytest.mark.parametrize("shape", [(40, 6), (300, 40), (3000, 3)])
@pytest.mark.parametrize("where", WILD)
def test_wild_cells_get_no_good_column_dropped(where, shape, size):
    x = normal(*shape)
    x[WILD[where]] = size
    assert dropped(x, missing=()) == dropped(x.astype(np.float32), missing=(), standardize=True) == []


def test_a_wild_cell_in_a_sparse_column_gets_no_other_dropped():
    x = np.c_[normal(5000, 2), np.zeros(5000)]
    x[[3, 4, 5], 2] = 1, 2, 1e30
    assert dropped(x) == []
