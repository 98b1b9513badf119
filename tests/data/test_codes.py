"""Which values are taken for no-data codes, and which cells a given code blanks."""

import numpy as np
import pytest
import torch

from torchgmm.data.codes import blanked, checked_codes, evidence, missing_codes, spelt

SINGLE, DOUBLE = np.finfo(np.float32), np.finfo(np.float64)
CODES = [-99, -999, -999.9, -9999, -9999.99, -99999, 9999, -32768, -(2**31), 2**31 - 1, 1e20, -1e30, 9.96921e36]
CODES += [-3.4e38, float(SINGLE.min), float(SINGLE.max)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("code", CODES)
def test_a_code_is_found_and_its_spelling_blanks_just_its_cells(code, dtype):
    values = np.random.default_rng(0).normal(10, 8, 200).astype(dtype)
    values[[3, 50]], values[7] = code, np.nan
    found = missing_codes(values)
    assert found == [float(dtype(code))]
    for wide in (values, values.astype(np.float64)):
        cells = blanked(torch.from_numpy(wide), checked_codes(float(spelt(found))))
        assert cells.isnan().nonzero()[:, 0].tolist() == [3, 7, 50]


@pytest.mark.parametrize("code", [-9999, float(SINGLE.min), DOUBLE.min, DOUBLE.max, 9.969209968386869e36])
def test_one_cell_is_enough_for_an_unmistakable_code(code):
    assert missing_codes(np.array([1.5, -2, code, 3])) == [code]


def test_codes_do_not_hide_each_other():
    assert missing_codes(np.r_[np.arange(-3, 40), -9999, -9998, -999, 9999, 9999]) == [-9999, -9998, -999, 9999]


def test_a_pile_below_a_wide_column_is_a_code():
    assert missing_codes(np.r_[np.linspace(-400, 90_000, 50), -9999, -9999]) == [-9999]


def real_columns():
    rng = np.random.default_rng(1)
    yield rng.normal(0, 20_000, 5000).clip(-32768, 32767).round()  # clipped sound
    yield np.r_[rng.poisson(300, 500), [65535] * 9]  # hot pixels
    yield np.r_[rng.integers(20, size=500), [255] * 9, [99] * 9]
    yield rng.normal(-80, 12, 500).clip(-99, 0).round()  # signal strength at the receiver's floor
    yield rng.lognormal(6, 1, 500).clip(0, 999).round()  # top-coded
    yield np.r_[rng.normal(50, 9, 500), 999]
    yield np.r_[rng.normal(size=500), 1e20]
    yield 10.0 ** rng.integers(1, 21, 500)
    yield np.arange(10_000.0)
    yield from rng.normal(0, 30, (300, 200)).round().clip(-127, 127)  # quantised embeddings


def test_measurements_are_not_accused():
    assert not [codes for column in real_columns() if (codes := missing_codes(column))]


def test_pieces_of_a_column_give_the_same_verdict():
    coded = np.r_[9999, np.arange(30.0), np.nan, -999, 9999]
    for column in [coded, *real_columns()][:10]:
        pieces = [evidence(piece) for piece in np.array_split(column, 7)]
        assert missing_codes(np.concatenate(pieces)) == missing_codes(column)


def test_a_huge_code_may_be_quoted_short():
    x = torch.tensor([float(SINGLE.min), -3.3e38, float(SINGLE.max), 1.0])
    assert blanked(x, (-3.4e38,)).isnan().tolist() == [True, False, False, False]


def test_whole_numbers_are_matched_exactly():
    assert blanked(torch.tensor([2**31 - 1, 2**31 - 2]), (2.0**31 - 1,)).isnan().tolist() == [True, False]


@pytest.mark.parametrize("missing", ["NA", "", True, [1, "x"], {"a": -9}])
def test_codes_are_numbers(missing):
    with pytest.raises(ValueError, match="not a no-data code"):
        checked_codes(missing)
