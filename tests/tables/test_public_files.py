"""Public files, byte for byte as people saved them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from torchgmm import read_table

# Numbers that nothing in the file marks as other than measurements.
NAMED = {"penguins_na.csv": {"exclude": "year"}, "seeds_no_header.txt": {"labels": "column 8"}}


def test_every_saved_file_reads_as_expected(shared):
    for name, want in json.loads(shared.path("as_saved/expected.json").read_text()).items():
        features = read_table(shared.path(f"as_saved/{name}"), **NAMED.get(name, {})).features
        assert features.shape == (want["rows"], want["n_features"]), name
        assert want["numeric_columns"] in (None, list(features)), name
        assert np.nansum(features) == pytest.approx(want["feature_sum"], abs=1e-6), name
        assert features.isna().sum().sum() == want["missing_cells"], name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("as_saved/ukm_all_quoted.csv", {"labels": "UNS"}),
        ("as_saved/ukm_bom_semicolon_decimal_comma.csv", {"labels": "UNS"}),
        ("as_saved/ukm_semicolon_side_notes.csv", {"labels": "UNS"}),
        ("as_saved/ukm_tab_no_header.csv", {"labels": 6}),
        ("ukm_original.xls", {"labels": "UNS", "sheet": "Training_Data"}),
    ],
)
def test_each_form_of_the_papers_data_is_the_same_table(shared, name, options):
    features, labels = shared.table("ukm")
    table = read_table(shared.path(name), **options)
    assert_array_equal(table.features, features)
    assert_array_equal(table.labels, labels)


def test_two_sheets_with_tables_are_named(shared):
    with pytest.raises(ValueError, match=r"sheets 'Training_Data', 'Test_Data'.*sheet="):
        read_table(shared.path("ukm_original.xls"))


def test_ids_are_kept_and_explained(shared):
    table = read_table(shared.path("as_saved/wdbc_id_column.csv"))
    assert table.left_out == {"id": "an id", "diagnosis": "text"}
    assert table.ids.iloc[0].tolist() == ["842302", "M"]


def test_reading_does_not_import_torch():
    code = "import sys; from torchgmm import read_table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
