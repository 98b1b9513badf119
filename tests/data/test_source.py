from itertools import chain, repeat

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest
from torch.utils.data import DataLoader, TensorDataset

from torchgmm.data import devices
from torchgmm.data.prepare import make_source, source_for

RNG = np.random.default_rng(0)
X = RNG.normal(size=(500, 4)) * [1, 10, 0.1, 3] + [5, -20, 0, 1e3]
W = RNG.integers(0, 4, 500).astype(float)


@pytest.fixture(params=["resident", "streamed"])
def either_way(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)


def all_rows(source, rows=64, dtype=torch.float64):
    chunks = list(source.chunks(rows, dtype))
    assert [chunk.start for chunk in chunks] == list(range(0, source.local_rows, rows))
    assert all(chunk.x.is_contiguous() and chunk.x.dtype == dtype for chunk in chunks)
    weight = None if chunks[0].weight is None else torch.cat([chunk.weight for chunk in chunks])
    return torch.cat([chunk.x for chunk in chunks]), weight


@pytest.mark.parametrize("standardize", [False, True])
def test_weights_are_frequencies(standardize, either_way):
    repeated = np.repeat(X, W.astype(int), axis=0)
    source = make_source(X, sample_weight=W, standardize=standardize)
    scale = repeated.std(0) if standardize else np.full(4, np.sqrt(repeated.var(0).mean()))
    rows, weight = all_rows(source)
    assert (source.n, source.n_rows) == (len(repeated), 500)
    assert_allclose(rows, (X - repeated.mean(0)) / scale, atol=1e-11)
    assert_array_equal(weight, W)
    assert_allclose(source.variance, repeated.var(0) / scale**2)
    assert_allclose(source.log_offset, -len(repeated) * np.log(scale).sum())


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (np.r_[1e3, np.full(499, 0.01)], "One row has nearly all"),
        (W - 1, "not negative"),
        (W * np.nan, "finite"),
        (W[1:], "one weight to each row"),
        (W * 0, "zero weight"),
        (np.eye(500)[0] * 9, "only one row"),
        (1, "x is a table"),
    ],
)
def test_bad_weights_are_explained(weight, message):
    with pytest.raises(ValueError, match=message):
        make_source(X, sample_weight=weight)


def test_a_row_of_weight_zero_changes_nothing():
    source = make_source(np.r_[X, np.full((1, 4), 1e300)], sample_weight=np.r_[np.ones(500), 0])
    assert_allclose(source.transform.centre, X.mean(0))
    assert_allclose(source.variance, make_source(X).variance)


def test_moments_survive_a_large_offset():
    x = np.random.default_rng(1).normal(size=(300_000, 2)) + 1e12
    source = make_source(x, standardize=True)
    assert_allclose(source.transform.scale, (x - 1e12).std(0), rtol=1e-7)


def test_float32_is_centred_before_it_is_rounded(either_way):
    x = (X + 1e5).astype(np.float32)
    wide = x.astype(float)
    rows, _ = all_rows(make_source(x, standardize=True), dtype=torch.float32)
    assert_allclose(rows, (wide - wide.mean(0)) / wide.std(0), atol=1e-6)


def test_missing_cells_use_observed_moments(either_way):
    x = np.where(np.random.default_rng(2).random(X.shape) < 0.1, np.nan, X)
    x[7] = np.nan
    source = make_source(x, standardize=True)
    rows, weight = all_rows(source)
    assert source.has_missing and (source.n, source.n_rows) == (499, 500)
    assert_array_equal(weight, np.arange(500) != 7)
    assert_allclose(rows, (x - np.nanmean(x, 0)) / np.nanstd(x, 0), atol=1e-11)
    offsets = -(~np.isnan(x) * np.log(np.nanstd(x, 0))).sum(1)
    assert_allclose(source.transform.log_offset(torch.tensor(x)), offsets, atol=1e-12)
    assert_allclose(source.log_offset, offsets.sum())
    assert not source.sample(499).rows().x.isnan().all(1).any()


def test_only_kept_columns_decide_what_is_missing():
    x = np.c_[X, np.ones(500)]
    x[3, 4] = np.nan
    assert not make_source(x).has_missing
    x[9, :4] = np.nan
    assert make_source(x).n == 499


class Refilled:
    """Yields one buffer again and again."""

    def __iter__(self):
        buffer = np.empty((10, 4))
        for start in range(0, 500, 10):
            buffer[:] = X[start : start + 10]
            yield buffer, W[start : start + 10]


STREAMS = {
    "loader": (DataLoader(TensorDataset(torch.tensor(X), torch.zeros(500), torch.tensor(W)), batch_size=33), 2),
    "uneven": ([(X[a:b], W[a:b]) for a, b in [(0, 1), (1, 1), (1, 400), (400, 500)]], 1),
    "mappings": ([{"w": W[a : a + 50], "x": X[a : a + 50]} for a in range(0, 500, 50)], "w"),
    "frames": ([pd.DataFrame(X[a : a + 250]).assign(w=W[a : a + 250]) for a in (0, 250)], "w"),
    "refilled": (Refilled(), 1),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_equals_its_table(name, either_way):
    stream, key = STREAMS[name]
    got, want = make_source(stream, sample_weight=key), make_source(X, sample_weight=W)
    assert got.n == want.n
    for a, b in zip(all_rows(got) + got.sample(50).rows(), all_rows(want) + want.sample(50).rows(), strict=True):
        assert_allclose(a, b, atol=1e-12)


def test_a_shuffled_loader_leaves_the_global_generator_alone(either_way):
    state = torch.get_rng_state()
    source = make_source(DataLoader(torch.tensor(X), batch_size=64, shuffle=True))
    assert_allclose(all_rows(source)[0].sort(0)[0], all_rows(make_source(X))[0].sort(0)[0], atol=1e-12)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("later", [[X[:499]], [X, X[:1]], []])
def test_a_stream_that_changes_length_is_an_error(later, either_way):
    class Changing:
        passes = chain([[X]], repeat(later))

        def __iter__(self):
            return iter(next(self.passes))

    with pytest.raises(ValueError, match="500 rows on its first pass"):
        all_rows(make_source(Changing()))


@pytest.mark.parametrize(
    ("key", "message"), [(W, "travel with"), (0, "travel with"), (2, "no item 2"), ("w", "no item")]
)
def test_stream_weights_must_be_in_the_batches(key, message):
    with pytest.raises(ValueError, match=message):
        make_source([(X, W)], sample_weight=key)


def test_samples_are_nested_uniform_and_seeded():
    x = np.arange(600_000.0)

    def drawn(source):
        return (source.rows().x[:, 0] * source.transform.scale + source.transform.centre).round().numpy()

    source = make_source(x, sample_weight=x % 3)
    small, large = source.sample(1000), source.sample(500_000)
    assert (small.n_rows, large.n_rows) == (1000, source.sample_limit)
    assert np.isin(drawn(small), drawn(large)).all() and len(np.unique(drawn(large))) == large.n_rows
    assert_array_equal(drawn(large.sample(1000)), drawn(small))
    assert_array_equal(small.rows().weight, drawn(small) % 3)
    assert small.rows().weight.all() and small.n == small.rows().weight.sum()
    assert kstest(drawn(small) / len(x), "uniform").pvalue > 0.01
    stream = make_source([(part, part % 3) for part in np.split(x[:, None], 60)], sample_weight=1)
    assert_array_equal(drawn(stream.sample(500_000)), drawn(large))
    other = make_source(x, sample_weight=x % 3, seed=1).sample(1000)
    assert np.isin(drawn(other), drawn(small)).sum() < 20


def test_new_rows_keep_the_fitted_coordinates():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(e=1.0)
    transform = make_source(frame[:300], standardize=True).transform
    source = source_for(frame[300:][list("edcba")], transform, W[300:])
    assert_allclose(source.rows().x, (X[300:] - X[:300].mean(0)) / X[:300].std(0), atol=1e-10)
    assert_allclose(source.log_offset, -W[300:].sum() * np.log(X[:300].std(0)).sum())
    with pytest.raises(ValueError, match="4 columns where 5 are expected"):
        source_for(X, transform)


@pytest.mark.parametrize("reduce", [None, 2])
def test_the_transform_is_differentiable(reduce):
    transform = make_source(np.c_[X, np.ones(500)], reduce=reduce, standardize=True).transform
    x = torch.tensor(np.c_[X[:3], np.ones(3)], requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: transform.apply(x, x.dtype) + transform.log_offset(x)[:, None], x)


def test_an_unknown_device_is_explained():
    with pytest.raises(ValueError, match="device='cpu'"):
        make_source(X, device="gpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("x", [X, np.split(X, 10)], ids=["table", "stream"])
def test_rows_reach_a_gpu_intact(x):
    source = make_source(x, device="cuda")
    source.keeps_copy = False
    assert_allclose(all_rows(source)[0].cpu(), make_source(X).rows().x, atol=1e-12)


def test_raw_rows_are_as_they_came() -> None:
    counts = np.random.default_rng(0).poisson(3.0, 60).astype(float)
    frame = pd.DataFrame({"id": np.arange(60.0), "count": counts, "copy": counts, "yes": counts % 2, "one": 1.0})
    frame.loc[7, "count"] = -9999
    source = make_source(frame, missing=-9999, raw=True)
    want = frame.replace(-9999, np.nan)
    np.testing.assert_array_equal(source.rows().x, want)
    np.testing.assert_allclose(source.variance, want.var(ddof=0))
    assert (source.transform.names, source.transform.missing) == (tuple(frame), (-9999,))
    assert source.has_missing and source.log_offset == 0 and not source.left_out and not source.notes
