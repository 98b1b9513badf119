"""What a cell's number is, and which columns are features."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from torchgmm import fit_select, read_table

Y = [0.5, 2.25, 1.5, 7.5, 3.25, 4.5, 9.5, 6.25]


def beside_y(name, cells, separator=","):
    return "".join(f"{x}{separator}{y}\n" for x, y in zip([name, *cells], ["y", *Y], strict=False))


@pytest.mark.parametrize("spelling", ["", "NA", "n/a", "NaN", "NULL", "None", "?", "-", ".", "#N/A", " missing "])
def test_spellings_of_missing(read, spelling):
    table = read(beside_y("x", [1.5, spelling, 2.5]))
    assert_array_equal(table.features["x"], [1.5, np.nan, 2.5])
    assert table.notes == ["Missing cells: 1 in 'x'."]


@pytest.mark.parametrize(
    ("cells", "want"),
    [
        (["1,234.5", "987", "1,200"], [1234.5, 987, 1200]),
        (["1.234,5", "987", "1.200"], [1234.5, 987, 1200]),
        (["1 234,5", "1'000", "2\u00a0000"], [1234.5, 1000, 2000]),
        (["0,25", "1,234", "3"], [0.25, 1.234, 3]),
        (["1e3", "+2.5E-1", "1.5D2"], [1000, 0.25, 150]),
        (["12%", "7.5 %", "0%"], [12, 7.5, 0]),
        (["12%", "7.5 %", "0"], [12, 7.5, 0]),
        (["₹1,20,500.50", "₹950", "₹12,34,567"], [120500.5, 950, 1234567]),
        (["$1,200.50", "-$3", "$40"], [1200.5, -3, 40]),
        (["0.1", "0.30000000000000004", "5e-324"], [0.1, 0.30000000000000004, 5e-324]),
    ],
)
def test_spellings_of_numbers(read, cells, want):
    assert read(beside_y("x", cells, ";")).features["x"].tolist() == want


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        ("x\ty\n1,234\t5\n950\t7\n2,500\t3\n", [1234, 950, 2500], [1.234, 950, 2.5]),
        ("x;y\n1.234;5\n950;7\n2.500;3\n", [1.234, 950, 2.5], [1234, 950, 2500]),
        ("x\ty\n1,234\t5\n0.5\t7\n2.5\t3\n", [1234, 0.5, 2.5], [1.234, 0.5, 2.5]),
    ],
)
def test_an_unclear_decimal_mark_is_never_guessed(read, text, point, comma):
    with pytest.raises(ValueError, match=r"row 2 .*could be 1.234 or 1234.*decimal="):
        read(text)
    assert read(text, decimal=".").features["x"].tolist() == point
    assert read(text, decimal=",").features["x"].tolist() == comma
    assert list(read(text, exclude="x").features) == list(read(text, columns="y").features) == ["y"]


def test_other_columns_settle_the_decimal_mark(read):
    assert read("x;y\n1.234;0,5\n950;7\n").features["x"].tolist() == [1234, 950]


@pytest.mark.parametrize("word", ["oops", "<0.01", "#DIV/0!", "12 kg", "5%", "1.2.3", "10²", "3.5¹"])
def test_a_stray_word_names_its_row_and_value(read, word):
    text = beside_y("x", [1.5, 2.5, word, 4.5])
    with pytest.raises(ValueError, match=rf"Column 'x'.*'{word}' in row 4 \(data row 3\)"):
        read(text)
    assert_array_equal(read(text, missing=word).features["x"], [1.5, 2.5, np.nan, 4.5])
    assert read(text, exclude=["x"]).left_out == {"x": "excluded"}


def test_a_word_that_fills_most_of_a_column_of_measurements(read):
    with pytest.raises(ValueError, match="'ND' in row 3"):
        read(beside_y("x", [1.5, "ND", "ND", 2.5, "ND", 3.5, "ND", "ND"]))


def test_infinity(read):
    text = beside_y("x", [1.5, 2.5, "-Inf"])
    with pytest.raises(ValueError, match="infinite value in row 4"):
        read(text)
    assert_array_equal(read(text, missing="inf").features["x"], [1.5, 2.5, np.nan])


@pytest.mark.parametrize("name", ["sales to date", "YearToDate"])
def test_an_amount_to_date_is_no_date(read, name):
    assert name in read(beside_y(name, [45352.5, 31000, 52000.25])).features


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("code", "typed"), [(-9999, -9999), (-99.9, -99.9), (np.finfo("float32").min, -3.4e38)])
def test_files_and_fits_treat_codes_alike(tmp_path, suffix, dtype, code, typed):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["x", "y"])
    frame.loc[4, "x"], frame.loc[7, "y"] = code, -999
    path = tmp_path / f"t.{suffix}"
    getattr(frame.astype(dtype), f"to_{suffix}")(path, index=False)
    remedies = []
    for call in (lambda: read_table(path), lambda: fit_select(read_table(path, missing=()).features, 1, "VVI")):
        with pytest.raises(ValueError, match=r"missing=\[.*-999\b.*missing=\(\)") as error:
            call()
        remedies.append(re.search(r"missing=\[.*]", str(error.value))[0])
    assert remedies[0] == remedies[1]
    holes = read_table(path, missing=[typed, -999]).features.isna()
    assert np.argwhere(holes).tolist() == [[4, 0], [7, 1]]


def test_an_accountants_negatives(read):
    assert read('x\n"($1,200.50)"\n$3.25\n($0.75)\n').features["x"].tolist() == [-1200.5, 3.25, -0.75]
    assert read("x;y\n1.200,50-;2,5-\n3,25;4\n7;1\n").features["x"].tolist() == [-1200.5, 3.25, 7]
    assert read("x,se\n1.5,(0.2)\n2.5,(0.3)\n4,(0.1)\n").left_out == {"se": "text"}
    with pytest.raises(ValueError, match=r"'\(0.2\)' in row 3"):
        read("x\n-1.5\n(0.2)\n2.5\n")


def test_a_code_for_missing_is_not_taken_for_a_measurement(read):
    text = beside_y("x", [1.5, "-999.0", 2.5, 3, 4, 8, 2])
    with pytest.raises(ValueError, match=r"-999 in row 3.*missing=-999"):
        read(text)
    assert np.isnan(read(text, missing=-999).features["x"][1])
    assert read(text, missing="").features["x"][1] == -999
    assert read(beside_y("x", [-999, -700, 150, 800, -20, 400])).features["x"][0] == -999


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("n", range(1, 9), "a counter"),
        ("patient_id", [7, 7, 3, 3, 9, 9, 2, 2], "an id"),
        ("CustomerID", [7, 12, "A3", 31, 9, 90, 2, 21], "an id"),
        ("Sample No.", [7, 12, 3, 31, 9, 90, 2, 21], "an id"),
        ("Unnamed: 0", [7, 12, 3, 31, 9, 90, 2, 21], "an id"),
        ("zip", ["02134", "90210", "02134"], "codes with leading zeros"),
        ("StartDate", [45352.42, 45353.5, 45352], "dates"),
        ("day", ["2024-01-02", "2024-01-03", "2024-02-01"], "text"),
        ("visit", [20240131, 20231205, 20240229, 20240107, 20220930], "dates"),
        ("timestamp", [1700000000, 1700000060, 1700000500], "dates"),
        ("barcode", [4006381333931, 5012345678900, 4006381333931], "an id"),
        ("ok", ["TRUE", "FALSE", "TRUE"], "text"),
        ("spare", ["", "NA", ""], "empty"),
        ("label", [0, 1, 1, 0, 0, 1, 1, 0], "class codes"),
    ],
)
def test_columns_that_are_left_out(read, name, cells, reason):
    table = read(beside_y(name, cells))
    assert (list(table.features), table.left_out) == (["y"], {name: reason})
    assert reason == "empty" or table.ids[name].tolist() == list(map(str, cells))


@pytest.mark.parametrize("name", ["acid", "lipid", "NO", "body mass index", "width"])
def test_whole_numbers_with_id_like_names_stay_features(read, name):
    assert list(read(beside_y(name, [7, 12, 7, 31, 9, 90, 2, 21])).features) == [name, "y"]


def test_columns_overrides_the_rules_and_sets_the_order(read):
    table = read("id,Petal Width,z,who\n1,0.5,7.5,a\n2,1.5,3.5,b\n", columns=["petal_width", "id"])
    assert table.features.to_dict("list") == {"Petal Width": [0.5, 1.5], "id": [1, 2]}
    assert table.left_out == {"z": "not in columns", "who": "text"}


def test_repeated_names_lose_no_column(read):
    assert read("x,x,x\n1.5,2.5,0.5\n4,3,5\n").features.shape == (2, 3)


def test_labels_and_weights(read):
    table = read("x,kind,n\n1.5, caf\u00e9,2\n2.5,cafe\u0301,1\n3.5,None,0\n4.5,,7\n", labels="KIND", weights="n")
    assert list(table.features) == ["x"]
    assert table.labels.fillna("?").tolist() == ["café", "café", "None", "?"]
    assert table.weights.tolist() == [2, 1, 0, 7]
    assert read(beside_y("k", [2, "1.0", 1]), labels="k").labels.tolist() == [2, 1, 1]
    assert "spelled alike" in read(beside_y("k", ["Low", "low", "High"]), labels="k").notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "knd"}, "no column 'knd'. Use one of 'x', 'kind', 'n'"),
        ({"exclude": "z"}, "no column 'z'"),
        ({"columns": "kind"}, "should hold numbers"),
        ({"columns": "x", "exclude": "x"}, "in columns= and also"),
        ({"exclude": ["x", "n"]}, "No column is left"),
        ({"weights": "n", "labels": "n"}, "both labels= and weights="),
        ({"weights": "n"}, "negative weight in row 3"),
        ({"sheet": "Data"}, "does not apply to a text file"),
        ({"header": 9}, "no rows below row 9"),
        ({"header": -1}, "not a row number"),
        ({"decimal": ";"}, "not a decimal mark"),
        ({"separator": "::"}, "one character"),
    ],
)
def test_wrong_options(read, options, message):
    with pytest.raises(ValueError, match=message):
        read("x,kind,n\n1.5,a,2\n2.5,b,-1\n", **options)


ANSWERS = "smoker,agree,age,pet\n" + "".join(
    f"{'yn'[row % 2]},{['Not sure', 'Agree', 'Disagree'][row % 3]},{20 + row * 7 % 31},{'dog' if row % 2 else 'cat'}\n"
    for row in range(30)
)


@pytest.mark.parametrize("cell", ["about 20", "#DIV/0!", "inf"])
def test_a_slip_in_the_first_row_of_answers_is_no_second_header(read, cell):
    with pytest.raises(ValueError, match=r"Column 'age' .* in row 2"):
        read(ANSWERS.replace("20", cell, 1))


def test_group_names_above_answers_are_skipped(read):
    pd.testing.assert_frame_equal(read("Habits,,Person,\n" + ANSWERS).features, read(ANSWERS).features)


@pytest.mark.parametrize("space", ["\u00a0", "  ", "\u202f"])
def test_the_kind_of_space_makes_no_new_level(read, space):
    table = read(ANSWERS.replace("Not sure", f"Not{space}sure", 1))
    assert table.features["agree"].tolist() == ["Not sure", "Agree", "Disagree"] * 10


@pytest.mark.parametrize("slip", ["Cat", "cat.", "\uff43\uff41\uff54"])
def test_levels_that_are_spelled_alike_get_a_note(read, slip):
    assert read(ANSWERS).notes == []
    assert read(ANSWERS.replace("cat", slip, 1)).notes == [
        f"In 'pet', these are spelled alike but count as different: {[slip, 'cat']}."
    ]
