"""Files of Weka, SPSS, Stata, AnnData and cytometers: what they declare decides what is a measurement."""

import gzip
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

from torchgmm import read_table

ARFF = """% Made up, in 2024
@RELATION 'two sizes'
@ATTRIBUTE 'größe, cm'\tREAL
@attribute\tcount integer [0, 10]
@attribute site {1, 2, 3}
@attribute day date "yyyy-MM-dd"
@attribute code string
@attribute class{low,'very high'} % known
@DATA
1.5,4,1,"2024-01-02",17,low
% a remark
?,2.5,3,"2024-01-03",23,'very high'
0.25,?,?,?,5,?
{0 7, 3 "2024-01-04", 4 8}
"""
X = np.random.default_rng(0).normal(5, 1, (12, 3)).astype("float32")


@pytest.mark.parametrize("name", ["t.arff", "T.ARFF", "t.txt"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_arff(read, name, end):
    table = read(ARFF.replace("\n", end), name, labels="class")
    assert list(table.features) == ["größe, cm", "count"]
    assert_array_equal(table.features, [[1.5, 4], [np.nan, 2.5], [0.25, np.nan], [7, 0]])
    assert table.labels.fillna("unknown").tolist() == ["low", "very high", "unknown", "low"]
    assert table.left_out == {"site": "categories", "day": "text", "code": "text"}


def test_arff_may_be_packed_and_a_nominal_attribute_may_be_asked_for(tmp_path):
    (tmp_path / "t.arff.gz").write_bytes(gzip.compress(ARFF.encode("cp1252")))
    features = read_table(tmp_path / "t.arff.gz", ["größe, cm", "site"]).features
    assert_array_equal(features["site"], [1, 3, np.nan, 1])


@pytest.mark.parametrize("row", ["1.5,4,1", "tall,4,1,?,?,low", "1.5,4,9,?,?,low", "1.5%,4"])
def test_a_bad_arff_row_is_named(read, row):
    with pytest.raises(ValueError, match=r"ARFF.*line 15"):
        read(f"{ARFF}{row}\n", "t.arff")


@pytest.fixture(params=["sav", "zsav", "dta"])
def survey(request, tmp_path):
    """Age has a declared missing value, and income a labelled one that nobody declared."""
    pyreadstat = pytest.importorskip("pyreadstat")
    refused = "a" if request.param == "dta" else 99
    frame = pd.DataFrame(
        {
            "größe": [1.5, 2.5, np.nan, 4.25],
            "age": [31, refused, 45, 27],
            "sex": [1, 2, 2, np.nan],
            "income": [12, 30, 98, 21],
            "zip": ["2134", "9021", "4410", "2134"],
        }
    )
    meanings = {"age": {refused: "refused"}, "sex": {1: "male", 2: "female"}, "income": {98: "unsure"}}
    path = tmp_path / f"t.{request.param}"
    if request.param == "dta":
        pyreadstat.write_dta(frame, path, variable_value_labels=meanings, missing_user_values={"age": ["a"]})
    else:
        options = {"missing_ranges": {"age": [{"lo": 97, "hi": 99}]}, "compress": request.param == "zsav"}
        pyreadstat.write_sav(frame, path, variable_value_labels=meanings, **options)
    return path


def test_labelled_codes_and_declared_missing_values_are_no_measurements(survey):
    table = read_table(survey)
    assert list(table.features) == ["größe", "age"]
    assert_array_equal(table.features, [[1.5, 31], [2.5, np.nan], [np.nan, 45], [4.25, 27]])
    assert table.left_out == {
        "sex": "value labels such as 2 = 'female'",
        "income": "value labels such as 98 = 'unsure'",
        "zip": "text",
    }
    assert table.ids["income"].tolist() == ["12", "30", "unsure", "21"]


def test_a_labelled_column_can_be_used(survey):
    table = read_table(survey, labels="sex", missing=98)
    assert table.labels.fillna("unknown").tolist() == ["male", "female", "female", "unknown"]
    assert_array_equal(table.features["income"], [12, 30, np.nan, 21])
    table = read_table(survey, ["income"])
    assert table.features["income"].tolist() == [12, 30, 98, 21]
    assert "'income' (98 = 'unsure')" in table.notes[0]


def test_an_spss_variable_is_nominal_if_it_is_declared_so_and_could_be(tmp_path):
    frame = pd.DataFrame({"region": np.arange(60) % 4, "age": np.arange(60) % 40, "dose": np.arange(60) % 3 / 2})
    measures = dict.fromkeys(frame, "nominal")
    pytest.importorskip("pyreadstat").write_sav(frame, tmp_path / "t.sav", variable_measure=measures)
    assert read_table(tmp_path / "t.sav").left_out == {"region": "categories"}


@pytest.mark.parametrize("version", [114, 118])
def test_stata_as_pandas_writes_it(tmp_path, version):
    pytest.importorskip("pyreadstat")
    frame = pd.DataFrame({"x": X[:3, 0], "n": pd.array([4, None, 9], "Int32"), "kind": pd.Categorical(list("éué"))})
    frame["seen"] = pd.to_datetime(["2024-01-02", "2024-03-01", "2023-05-06"])
    frame.to_stata(tmp_path / "t.dta", version=version, write_index=False)
    table = read_table(tmp_path / "t.dta", labels="kind")
    assert_array_equal(table.features, np.c_[X[:3, 0], [4, np.nan, 9]])
    assert table.labels.tolist() == list("éué")


@pytest.fixture(params=[np.asarray, csr_matrix])
def cells(request, tmp_path):
    obs = pd.DataFrame({"depth": X.sum(1), "type": pd.Categorical(list("BT") * 6)}, [f"c{row}" for row in range(12)])
    var = pd.DataFrame(index=["CD3", "CD19", "NKG7"])
    pytest.importorskip("anndata").AnnData(
        request.param(X), obs, var, layers={"counts": request.param(X.round())}, obsm={"X_pca": X[:, :2] - 5}
    ).write_h5ad(tmp_path / "t.h5ad")
    return tmp_path / "t.h5ad"


def test_h5ad_keeps_its_annotations_apart(cells):
    table = read_table(cells, labels="type")
    assert list(table.features) == ["CD3", "CD19", "NKG7"]
    assert_array_equal(table.features.to_numpy(), X, strict=True)
    assert table.labels.tolist() == list("BT") * 6
    assert table.left_out == {"obs_names": "row names", "depth": "an annotation"}
    assert table.ids["obs_names"][11] == "c11"


def test_h5ad_layers_and_embeddings_go_by_sheet(cells):
    assert_array_equal(read_table(cells, sheet="counts").features, X.round())
    features = read_table(cells, sheet="X_pca").features
    assert list(features) == ["X_pca[0]", "X_pca[1]"]
    assert_array_equal(features, X[:, :2] - 5)
    with pytest.raises(ValueError, match=r"no matrix 'X_umap'.*'X', 'counts', 'X_pca'"):
        read_table(cells, sheet="X_umap")


def test_fcs_applies_its_gain_and_leaves_out_the_time(tmp_path):
    flowio = pytest.importorskip("flowio")
    with (tmp_path / "t.fcs").open("wb") as file:
        flowio.create_fcs(file, X.ravel().tolist(), ["FSC-A", "FL1-A", "Time"], ["", "CD3", ""], {"p1g": "2"})
    table = read_table(tmp_path / "t.fcs")
    assert list(table.features) == ["FSC-A", "FL1-A"]
    assert_array_equal(table.features, X[:, :2] / [2, 1])
    assert table.left_out == {"Time": "acquisition time"}
    assert "FL1-A is CD3" in table.notes[0]


EXTRAS = [("sav", "pyreadstat", "spss"), ("dta", "pyreadstat", "stata"), ("h5ad", "anndata", "h5ad")]
EXTRAS += [("fcs", "flowio", "fcs")]


@pytest.mark.parametrize(("suffix", "library", "extra"), EXTRAS)
def test_a_missing_library_names_its_extra(read, monkeypatch, suffix, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"needs {library}.*\[{extra}\]"):
        read("", f"t.{suffix}")


@pytest.mark.parametrize(("suffix", "library"), [("arff", "arff"), *(extra[:2] for extra in EXTRAS)])
@pytest.mark.parametrize("text", ["", "a,b\n1.5,2\n" * 50])
def test_a_file_of_another_kind_is_refused(read, suffix, library, text):
    pytest.importorskip(library)
    with pytest.raises(ValueError, match=rf"t\.{suffix}: This does not read as"):
        read(text, f"t.{suffix}")


@pytest.mark.parametrize("gap", ["\t", "  ", " ,\t", ","])
def test_arff_as_weka_accepts_it(read, gap):
    head = "@relation\tmy data\n@attribute 'it\\'s 5 %' real\n@attribute c {'a %b', d} % the {class}\n@data\n"
    table = read(f"{head}1.5{gap}'a %b' % first\n?{gap}d\n{{0 3, 1 d}} % sparse\n", "t.arff", labels="c")
    assert_array_equal(table.features, [[1.5], [np.nan], [3]])
    assert table.labels.tolist() == ["a %b", "d", "d"]


def test_spss_portable(tmp_path):
    frame = pd.DataFrame({"X": [1.5, np.nan, 4.25], "KIND": ["a", "b", "a"]})
    pytest.importorskip("pyreadstat").write_por(frame, tmp_path / "t.por")
    table = read_table(tmp_path / "t.por", labels="kind")
    assert_array_equal(table.features, frame[["X"]])
    assert table.labels.tolist() == ["a", "b", "a"]


def test_an_annotation_does_not_take_a_genes_name(tmp_path):
    obs, var = pd.DataFrame({"CD4": -X[:, 0]}, list("abcdefghijkl")), pd.DataFrame(index=["CD4", "CD8A", "LYZ"])
    pytest.importorskip("anndata").AnnData(X, obs, var).write_h5ad(tmp_path / "t.h5ad")
    assert_array_equal(read_table(tmp_path / "t.h5ad", "CD4").features, X[:, :1])
    assert read_table(tmp_path / "t.h5ad").left_out["CD4 (obs)"] == "an annotation"
