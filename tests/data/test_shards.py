"""Three real gloo processes on loopback run this file as a script; the tests compare what they saw."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose

from tests import gloo
from torchgmm.data import devices
from torchgmm.data.prepare import make_source

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
X = np.c_[X, X.sum(1), np.arange(3000) >= 2900, X[:, 0] * 2]
X[2950, 5] += 1  # only the last rank can tell that this column is no multiple of the first
W = RNG.integers(1, 4, 3000)
WIDE = RNG.normal(size=(30, 50))
SHARDS = [slice(0, 0), slice(0, 2900), slice(2900, 3000)]
CASES = {
    "table": (X, SHARDS, {}),
    "missing": (np.where(RNG.random(X.shape) < 0.02, np.nan, X), SHARDS, {"standardize": True}),
    "reduced": (X, SHARDS, {"reduce": 2}),
    "wide": (WIDE, [slice(0, 1), slice(0, 0), slice(1, 30)], {"reduce": 0.5}),
}


def digest(source):
    scatter = torch.zeros(source.d, source.d, dtype=torch.float64)
    for x, weight, _ in source.chunks(500, torch.float64):
        scatter += x.nan_to_num().mT @ (x.nan_to_num() * weight[:, None])
    figures = [source.n, source.n_rows, source.log_offset, source.transform.columns, source.variance]
    return [np.asarray(part) for part in (*figures, source.total(scatter), source.sample(20).rows().x)]


def run_rank(rank, folder):
    group, seen = dist.group.WORLD, {}
    for name, (x, shards, options) in CASES.items():
        seen[name] = digest(make_source(x[shards[rank]], sample_weight=W[shards[rank]], process_group=group, **options))
    stream = [(X[SHARDS[rank]], W[SHARDS[rank]])] if rank else []
    seen["stream"] = digest(make_source(stream, sample_weight=1, process_group=group))
    with patch.object(devices, "RESIDENT_BYTES", 0):  # or the stream would be held, and not read again
        changing = make_source(stream, sample_weight=1, keep_columns=True, process_group=group)
    del stream[rank % 2 :]
    faults = {
        "first pass": lambda: digest(changing),
        "infinity": lambda: make_source(X + (np.inf if rank == 1 else 0), process_group=group),
        "text": lambda: make_source([["a"]] if rank == 2 else X, process_group=group),
        "same columns": lambda: make_source(X[:, rank:], process_group=group),
        "same options": lambda: make_source(X, seed=rank, process_group=group),
        "no rows": lambda: make_source(X[:0], process_group=group),
    }
    for cause, fault in faults.items():
        with pytest.raises(ValueError) as caught:
            fault()
        seen[cause] = str(caught.value)
    (folder / str(rank)).write_bytes(pickle.dumps(seen))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    gloo.launch(__file__, folder, 80)
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(3)]


@pytest.mark.parametrize("name", CASES)
def test_shards_equal_the_whole(ranks, name):
    x, _, options = CASES[name]
    whole = digest(make_source(x, sample_weight=W[: len(x)], **options))
    for seen in ranks:
        for got, first, want in zip(seen[name], ranks[0][name], whole, strict=True):
            assert_allclose(got, want, atol=1e-9)
            assert np.array_equal(got, first, equal_nan=True)


def test_streamed_shards_have_the_same_statistics_and_one_sample(ranks):
    for seen in ranks:
        assert seen["stream"][3].tolist() == [0, 1, 2, 5]
        assert np.array_equal(seen["stream"][-1], ranks[0]["stream"][-1])
        for got, want in zip(seen["stream"][:-1], seen["table"][:-1], strict=True):
            assert_allclose(got, want, atol=1e-9)


@pytest.mark.parametrize("cause", ["first pass", "infinity", "text", "same columns", "same options", "no rows"])
def test_every_rank_raises_the_same_error(ranks, cause):
    (message,) = {seen[cause] for seen in ranks}
    assert cause in message


if __name__ == "__main__":
    gloo.serve(run_rank, 30)
