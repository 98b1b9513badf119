"""Workbooks, Parquet and .npy."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from openpyxl import Workbook
from pyarrow import parquet

from torchgmm import read_table

ROWS = [["who", "x", "y"], ["a", 1.234, 20], ["b", 250.125, 31], ["c", 0.1 + 0.7, None], ["d", 7, 45]]
X = [[1.234, 20], [250.125, 31], [0.1 + 0.7, np.nan], [7, 45]]


def workbook(folder, **sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.XLSX")
    return folder / "book.XLSX"


def test_the_only_sheet_with_a_table_is_read(tmp_path):
    offset = [[], [None, "Survey"], [None, "Made", datetime.date(2024, 1, 2)], *([None, *row] for row in ROWS)]
    table = read_table(workbook(tmp_path, Cover=[["Version", 2]], Blank=[], Data=offset))
    assert_array_equal(table.features, X)
    assert table.rows.tolist() == [5, 6, 7, 8]
    assert table.left_out == {"who": "text"}
    assert "'Data'" in table.notes[0]


@pytest.mark.parametrize(
    "numbers", [[1, 2, 3], range(1, 13), ["1.", "2.", "3."], [1.1, 1.2, 2.1, 2.2], [1, 1.1, 1.2, 2, None, 3]]
)
@pytest.mark.parametrize("top", [[], [["Notes"], []], [["No.", "Note"]]])
def test_numbered_notes_are_no_table(tmp_path, numbers, top):
    notes = top + [[number, f"Weighed again on day {day}, dry"] for day, number in enumerate(numbers)]
    assert_array_equal(read_table(workbook(tmp_path, Notes=notes, Data=ROWS)).features, X)
    with pytest.raises(ValueError, match=r"No column is left to cluster.*a counter"):
        read_table(workbook(tmp_path, Notes=notes))
    with pytest.raises(ValueError, match="None of its sheets"):
        read_table(workbook(tmp_path, Notes=notes, More=notes))


@pytest.mark.parametrize("values", [[1.5, 2.5, 3.5], [1, 2, 1, 2], [0, 1, 0, 1], [0.1, 0.2, 0.3], [1, 4, 9]])
def test_one_measurement_beside_names_is_a_table(tmp_path, values):
    rows = [["x", "who"], *([value, "Ann Lee"] for value in values)]
    assert read_table(workbook(tmp_path, Cover=[["Title"]], Data=rows)).features["x"].tolist() == values


def test_sheets_are_chosen_by_name(tmp_path):
    path = workbook(tmp_path, Old=ROWS[:4], New=ROWS)
    with pytest.raises(ValueError, match=r"'Old', 'New'.*sheet="):
        read_table(path)
    with pytest.raises(ValueError, match=r"no sheet 'Newer'. Use one of 'Old', 'New'"):
        read_table(path, sheet="Newer")
    assert len(read_table(path, sheet="new").features) == 4


def test_number_cells_do_not_depend_on_text_cells(tmp_path):
    rows = [["x", "y"], [1.234, "0,5"], [950, "1,250"], [2.5, 3.5]]
    assert_array_equal(read_table(workbook(tmp_path, Data=rows)).features, [[1.234, 0.5], [950, 1.25], [2.5, 3.5]])
    with pytest.raises(ValueError, match="decimal="):
        read_table(workbook(tmp_path, Data=[["x"], [950.5], ["1,250"], [2.5]]))


def test_a_number_that_became_a_date_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"'2024-05-01.*row 3"):
        read_table(workbook(tmp_path, Data=[["x", "y"], [1.2, 1], [datetime.date(2024, 5, 1), 5], [2.5, 3], [4.5, 2]]))


def test_parquet_keeps_its_index_types_and_vectors(tmp_path):
    vectors = np.arange(6, dtype="float32").reshape(3, 2) / 4
    frame = pd.DataFrame(
        {"n": pd.array([4, None, 9], "Int64"), "kind": pd.Categorical(["u", "v", None]), "e": list(vectors)},
        index=pd.Index(["p", "q", "r"], name="who"),
    )
    frame.to_parquet(tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet", labels="kind")
    assert list(table.features) == ["n", "e[0]", "e[1]"]
    assert_array_equal(table.features, np.column_stack([[4, np.nan, 9], vectors]))
    assert table.ids["who"].tolist() == ["p", "q", "r"]
    assert table.labels.isna().tolist() == [False, False, True]


def test_a_code_among_stored_labels_is_no_class(tmp_path):
    pd.DataFrame({"x": [1.5, 2.5, 4], "kind": [1, -9, 2]}).to_parquet(tmp_path / "t.parquet")
    assert_array_equal(read_table(tmp_path / "t.parquet", labels="kind", missing=-9).labels, [1, np.nan, 2])


@pytest.mark.parametrize("shape", [(7,), (7, 3)])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_npy_keeps_its_values_and_precision(tmp_path, shape, dtype):
    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    np.save(tmp_path / "x.npy", x)
    features = read_table(tmp_path / "x.npy").features.to_numpy()
    assert_array_equal(features, x.reshape(7, -1))
    assert features.itemsize == x.itemsize


@pytest.mark.parametrize(
    ("array", "message"), [(np.zeros((2, 2, 2)), "shape"), (np.array([{}, {}]), "not a whole array of numbers")]
)
def test_unusable_arrays(tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "x.npy")


@pytest.mark.parametrize("name", ["x.xlsx", "x.xls", "x.parquet", "x.npy", "x.csv", "x.csv.gz"])
@pytest.mark.parametrize("size", [0, 2000])
def test_foreign_bytes_are_refused_by_name(tmp_path, name, size):
    (tmp_path / name).write_bytes(np.random.default_rng(0).bytes(size))
    with pytest.raises(ValueError, match=name):
        read_table(tmp_path / name)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(ValueError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="folder"):
        read_table(tmp_path)


@pytest.mark.parametrize("levels", [[1, 2, 1], ["1", "2", "1"]])
def test_parquet_categories_are_no_measurements(tmp_path, levels):
    pd.DataFrame({"x": [1.5, 2, 4], "site": pd.Categorical(levels)}).to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").left_out == {"site": "categories"}
    assert read_table(tmp_path / "t.parquet", "site").features["site"].tolist() == [1, 2, 1]
    assert read_table(tmp_path / "t.parquet", labels="site").labels.tolist() == [1, 2, 1]


def test_parquet_nulls_and_bytes_lose_nothing(tmp_path):
    columns = {"e": [None, [1.0, 2.0], None], "user_id": [2**60 + 1, None, 2**60 + 3], "hash": [b"\xff", None, b"a"]}
    parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert_array_equal(table.features, [[np.nan, np.nan], [1, 2], [np.nan, np.nan]])
    assert table.left_out == {"user_id": "an id", "hash": "bytes"}
    assert table.ids["user_id"].tolist() == [str(2**60 + 1), "", str(2**60 + 3)]


def test_a_parquet_index_of_row_positions_and_a_folders_name_are_no_columns(tmp_path):
    (folder := tmp_path / "year=2024").mkdir()
    pd.DataFrame({"n": [4, 1, 9]}, index=[0, 1, 2]).to_parquet(folder / "t.parquet")
    table = read_table(folder / "t.parquet")
    assert (table.features.to_dict("list"), table.left_out) == ({"n": [4, 1, 9]}, {})


@pytest.mark.parametrize("name", ["t.npy", "t.parquet", "t.csv.gz"])
def test_a_damaged_file_is_refused_with_a_remedy(tmp_path, name):
    frame, path = pd.DataFrame({"x": [1.5, 2, 4], "y": [3.5, 1, 2]}), tmp_path / name
    writers = {".npy": lambda path: np.save(path, frame), ".parquet": frame.to_parquet, ".gz": frame.to_csv}
    writers[path.suffix](path)
    whole, refusals = path.read_bytes(), []
    for place in range(0, len(whole), len(whole) // 50 + 1):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            read_table(path, missing=())
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(message.endswith(("again.", "numpy.save.")) for message in refusals)
