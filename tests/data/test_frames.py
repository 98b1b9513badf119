"""Every kind of frame goes by column name and type."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchgmm
from tests.oracles import clusters
from torchgmm import fit_select
from torchgmm.data.arrays import as_rows
from torchgmm.sklearn import ModelBasedClustering

X = clusters(120, 3, 2)[0]
WANT = fit_select(X, 2, "EEE").best
KINDS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table, "record batch": pa.record_batch}


def columns(names, x=X):
    return {name: x[:, "abc".index(name)] for name in names}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def test_columns_go_by_name(make):
    gmm = fit_select(make(columns("abc")), 2, "EEE").best
    assert gmm.columns == list("abc")
    assert_allclose(gmm.log_prob(make({"note": ["text"] * 120} | columns("cab"))), WANT.log_prob(X))
    with pytest.raises(ValueError, match="lacks the columns 'b'"):
        gmm.predict(make(columns("ac")))


def test_a_stream_of_frames_goes_by_name_and_may_hold_its_weights(make):
    stream = [make(columns(names, x) | {"w": [2] * 60}) for names, x in [("abc", X[:60]), ("cab", X[60:])]]
    result = fit_select(stream, 1, "VVV", sample_weight="w")
    assert (result.n, result.best.columns) == (240, list("abc"))
    assert_allclose(result.best.means[0], X.mean(0))


def test_nulls_are_missing_cells_in_columns_of_any_numeric_type(make):
    cells = {"int": [1, None], "bool": [None, True], "decimal": [decimal.Decimal("1.5"), None], "float": [None, 2.5]}
    assert_array_equal(as_rows(make(cells)), [[1, np.nan, 1.5, np.nan], [np.nan, 1, np.nan, 2.5]])


@pytest.mark.parametrize("cell", ["7", datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1), datetime.timedelta(1)])
def test_a_column_of_another_type_is_refused_by_name(make, cell):
    with pytest.raises(ValueError, match="Column 'odd' holds"):
        fit_select(make(columns("ab") | {"odd": [cell] * 120}), column_types="continuous")


def test_an_id_is_left_out_and_so_is_the_index_of_a_converted_frame(make):
    assert list(fit_select(make(columns("abc") | {"id": np.arange(120)}), 1, "VVV").left_out) == ["id"]
    assert as_rows(pa.Table.from_pandas(pd.DataFrame(X).sample(50, random_state=0))).shape == (50, 3)


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
def test_impute_returns_the_kind_of_frame_that_it_got(make):
    gmm = fit_select(make(columns("abc")), 2, "EEE").best
    filled = gmm.impute(frame := make({"c": [1.0, 2.0], "note": ["x", None], "a": [None, 3], "b": [0.5, 0.0]}))
    assert type(filled) is type(frame)
    assert_allclose(np.asarray(filled["a"]), WANT.impute([[np.nan, 0.5, 1], [3, 0, 2]])[:, 0])
    assert filled["note"].equals(frame["note"])


@pytest.mark.parametrize("series", [pl.Series("v", [1.0, None, 5, 3]), pa.chunked_array([[1.0, None], [5.0, 3.0]])])
def test_a_series_is_one_column(series):
    assert_allclose(np.asarray(fit_select(series, 1).best.impute(series)), [1, 3, 5, 3])


def test_a_lazy_frame_is_refused():
    with pytest.raises(ValueError, match=r"x\.collect\(\)"):
        fit_select(pl.DataFrame(columns("abc")).lazy())


@pytest.mark.parametrize("names", [[0, 1, 2], [2, 0, 1], [1, 2, 3]])
def test_whole_numbers_are_names_too(names, tmp_path):
    frame = pd.DataFrame(X, columns=names)
    fit_select(frame, 2, "EEE").save(tmp_path / "result")
    gmm, estimator = torchgmm.load(tmp_path / "result").best, ModelBasedClustering(2, "EEE").fit(frame)
    assert gmm.columns == names
    for order in (sorted(names), names[::-1]):
        assert_allclose(gmm.log_prob(frame[order]), WANT.log_prob(X))
        assert_allclose(estimator.score_samples(frame[order]), WANT.log_prob(X))
    with pytest.raises(ValueError, match="lacks the columns"):
        gmm.predict(frame.set_axis([7, 8, 1], axis=1))


def test_columns_go_by_position_where_one_side_has_no_names():
    numbered, named = pd.DataFrame(X), pd.DataFrame(columns("abc"))
    for fitted, scored in (numbered, named), (named, numbered), (X, numbered.set_axis([2, 0, 1], axis=1)):
        assert_allclose(fit_select(fitted, 2, "EEE").best.log_prob(scored), WANT.log_prob(X))


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_a_sparse_frame_is_its_dense_one(fill):
    dense = pd.DataFrame(np.where(np.eye(120, 3), fill, X))
    sparse = dense.astype(pd.SparseDtype(float, fill))
    want = fit_select(dense, 2, "EEE").best
    assert_allclose(fit_select(sparse, 2, "EEE").best.means, want.means)
    assert_allclose(ModelBasedClustering(2, "EEE").fit(sparse).means_, want.means)
    assert_allclose(want.impute(sparse), want.impute(dense))
