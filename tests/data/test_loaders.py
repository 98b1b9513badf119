"""A DataLoader gives its dataset's rows once and in order, and a dict batch gives its rows and not its label."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

from tests.oracles import clusters
from torchgmm import GaussianMixture, fit_select
from torchgmm.data import devices
from torchgmm.data.streams import batches

X, GROUPS = clusters(100, 3, 2)
ROWS = data.TensorDataset(torch.tensor(X), torch.tensor(GROUPS))
SOME = np.random.default_rng(0).permutation(100)[:70]


class Shuffler:
    def __init__(self, draw):
        self.draw, self.rng = draw, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.draw(self.rng))


def batched(sampler):
    return data.BatchSampler(sampler, 16, drop_last=True)


LOADERS = {
    "replacement": ({"sampler": data.RandomSampler(ROWS, True, 30), "batch_size": 16}, None),
    "subset": ({"sampler": data.SubsetRandomSampler(SOME), "batch_size": 16, "drop_last": True}, SOME),
    "subset of a tensor": ({"sampler": data.SubsetRandomSampler(torch.tensor(SOME)), "batch_size": 16}, SOME),
    "list with repeats": ({"sampler": [*SOME, *SOME[:9]], "batch_size": 16}, SOME),
    "weighted": ({"sampler": data.WeightedRandomSampler(1 + 9 * GROUPS, 100), "batch_size": 16}, None),
    "masked": ({"sampler": data.WeightedRandomSampler(np.isin(range(100), SOME), 50), "batch_size": 16}, SOME),
    "distributed": ({"sampler": DistributedSampler(ROWS, 1, 0), "batch_size": 16}, None),
    "batch sampler": ({"batch_sampler": batched(data.RandomSampler(ROWS))}, None),
    "lists of indices": ({"sampler": batched(data.SubsetRandomSampler(SOME)), "batch_size": None}, SOME),
    "own batches": ({"batch_sampler": Shuffler(lambda rng: np.array_split(rng.permutation(SOME), 6))}, SOME),
}


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize("name", LOADERS)
def test_labels_follow_the_dataset(name, resident, monkeypatch):
    options, rows = LOADERS[name]
    x, groups = (part if rows is None else part[np.sort(rows)] for part in (X, GROUPS))
    if not resident:
        monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)
    loader, state = DataLoader(ROWS, **options), torch.get_rng_state()
    result = fit_select(loader, 2, "EII", init="kmeans++")
    assert result.n == len(x)
    assert_array_equal(result.labels, result.best.predict(x))
    assert_array_equal(result.best.predict(loader), result.labels)
    assert_allclose(GaussianMixture.from_labels(loader, groups).means, [x[groups == k].mean(0) for k in (0, 1)])
    assert ("WeightedRandomSampler" in result.summary()) == (name in ("weighted", "masked"))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("n", [2, 10, 12])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True}])
def test_distributed_shards_hold_every_row_once(n, options):
    rows, shards = [torch.tensor([float(row)]) for row in range(n)], []
    for rank in range(3):
        sampler = DistributedSampler(rows, 3, rank, **options)
        sampler.set_epoch(4)
        shard = [int(row) for batch in batches(DataLoader(rows, 3, sampler=sampler)) for row in batch]
        assert shard == sorted(shard) and (set(shard) <= set(sampler) or set(shard) >= set(sampler))
        shards += shard
    assert sorted(shards) == list(range(n))


def test_a_sampler_that_draws_other_rows_each_time_is_refused():
    with pytest.raises(ValueError, match=r"Shuffler draws other rows on each pass.*Subset"):
        fit_select(DataLoader(ROWS, 16, sampler=Shuffler(lambda rng: rng.integers(100, size=50))))


@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: {"label": y, "x": x},
        lambda x, y: {"digit": y, "path": "a.png", "pixels": x},
        lambda x, y: {"target": np.eye(2)[y], "vector": x},
        lambda x, y: {"position": x[:2], "features": x},
        lambda x, y: {"y": y, "as a list": x.tolist()},
    ],
)
def test_the_rows_of_a_dict_batch_are_never_its_label(item):
    assert_array_equal(torch.cat(list(batches(DataLoader(list(map(item, X, GROUPS)), 32)))), X)


def test_one_column_beside_a_label():
    assert_array_equal(next(batches([{"label": GROUPS, "height": X[:, 0]}])), X[:, :1])


@pytest.mark.parametrize(
    "batch", [{"a": X, "b": X}, {"kind": GROUPS, "height": X[:, 0]}, {"label": GROUPS, "t": ["a"]}]
)
def test_an_ambiguous_dict_batch_is_refused(batch):
    with pytest.raises(ValueError, match=r'not clear which holds the rows. Name that one "x"'):
        fit_select([batch])
