import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, TensorDataset

from torchgmm.data.arrays import as_rows, like_input
from torchgmm.data.prepare import make_source
from torchgmm.data.streams import batches, is_stream

X = np.random.default_rng(0).integers(0, 100, (40, 3)).astype(float)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def packed_field(x):
    records = np.zeros(x.shape, dtype=[("flag", "i1"), ("value", "f8")])
    records["value"] = x
    return records["value"]


KINDS = {
    "tensor": torch.tensor,
    "int": lambda x: torch.tensor(x).int(),
    "half": lambda x: torch.tensor(x).half(),
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "grad": lambda x: torch.tensor(x, requires_grad=True),
    "read-only": read_only,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "unsigned": lambda x: x.astype(np.uint16),
    "long double": lambda x: x.astype(np.longdouble),
    "packed": packed_field,
    "object": lambda x: x.astype(object),
    "list": lambda x: x.tolist(),
    "list of arrays": list,
    "list of tensors": lambda x: list(torch.tensor(x, requires_grad=True)),
    "frame": pd.DataFrame,
    "nullable": lambda x: pd.DataFrame(x).astype({0: "Int64", 1: "Float32", 2: "float64[pyarrow]"}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_table_gives_the_same_rows(kind):
    x = KINDS[kind](X)
    assert_array_equal(as_rows(x).detach().double(), X)
    source = make_source(x)
    assert source.dtype == (torch.float32 if kind in ("half", "bfloat16", "big-endian") else torch.float64)
    for part in (source, source.sample(10)):
        assert part.rows().x.is_contiguous() and not part.rows().x.requires_grad
    np.testing.assert_allclose(source.rows().x, (X - X.mean(0)) / np.sqrt(X.var(0).mean()), atol=1e-14)


def test_rows_are_a_view_and_keep_autograd(tmp_path):
    np.save(tmp_path / "x.npy", X)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert as_rows(mapped).data_ptr() == mapped.ctypes.data
    assert as_rows(torch.ones(3, requires_grad=True)).requires_grad


@pytest.mark.parametrize(
    "x",
    [
        [1, None, 3],
        np.ma.masked_equal([1, 2, 3], 2),
        pd.Series([1, pd.NA, 3], dtype="Int64"),
        pd.Series([1, pd.NA, 3], dtype=object),
    ],
)
def test_every_spelling_of_missing_is_nan(x):
    assert_array_equal(as_rows(x), [[1], [np.nan], [3]])


def test_frames_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(note="text")
    assert_array_equal(as_rows(frame, ("c", "a"), 2), X[:, [2, 0]])
    assert_array_equal(as_rows(pd.DataFrame(X), ("c", "a", "b"), 3), X)
    assert make_source(frame[["c", "a"]]).transform.names == ("c", "a")
    assert make_source(frame["b"]).transform.names == ("b",)
    assert_array_equal(as_rows(pd.DataFrame(X), ("a", "b", "c")), X)  # pandas' default numbering names nothing
    with pytest.raises(ValueError, match="lacks the columns 'z'"):
        as_rows(frame, ("a", "z"), 2)
    with pytest.raises(ValueError, match="Several columns are named 'a'"):
        as_rows(frame.set_axis(["a", "a", "b", "c"], axis=1), ("a", "b"), 2)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.empty((0, 3)), "no rows"),
        ([], "no rows"),
        (pd.DataFrame(), "no rows"),
        (np.empty((3, 0)), "no columns"),
        (X[:1], "only one row"),
        (np.full((4, 2), np.nan), "Every cell of x is missing"),
        ([[1.0, 2.0], [3.0, -np.inf]], "infinity at row 1, column 1"),
        (pd.DataFrame({"a": [np.nan, np.inf, -np.inf]}), "infinity at row 1, column a"),
        (X * 1e200, "too large"),
        ([["1", "2"], ["3", "4"]], "text, such as '1'"),
        (pd.DataFrame({"a": [1, 2], "b": ["u", "v"]}), "Column 'b' holds text"),
        (pd.DataFrame({"t": pd.date_range("2020-01-01", periods=3)}), "Column 't' holds datetime"),
        (np.array([[1, {}], [2, 3]], dtype=object), "not real numbers"),
        ([[1, 2], [3]], "same length"),
        (X + 1j, "complex"),
        (torch.tensor(X + 1j), "complex"),
        (scipy.sparse.csr_array(X), "toarray"),
        (torch.tensor(X).to_sparse(), "to_dense"),
        (np.zeros((4, 3, 2)), "reshape"),
        ("data.csv", "read_table"),
        (None, "not a table"),
        (TensorDataset(torch.tensor(X)), "DataLoader"),
        (DataLoader(TensorDataset(torch.tensor(X)), batch_size=None), "single rows"),
        (iter([X]), "one-shot"),
        ([X, X[:, :2]], "2 columns where 3 are expected"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_bad_input_is_explained(x, message):
    with pytest.raises(ValueError, match=message):
        make_source(x)


def test_results_come_back_in_kind():
    values = torch.ones(2, requires_grad=True)
    assert like_input(values, torch.zeros(2)) is values
    assert isinstance(like_input(values, X), np.ndarray)


def test_streams_are_told_from_tables():
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.arange(40)), batch_size=7)
    for stream in (loader, list(loader), [X[:9], X[9:]], [{"x": X}], [pd.DataFrame(X)]):
        assert is_stream(stream)
        assert_array_equal(torch.cat(list(batches(stream))), X)
    assert not any(is_stream(make(X)) for make in KINDS.values())
