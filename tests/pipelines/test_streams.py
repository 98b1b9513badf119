import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, Dataset, TensorDataset

from tests.pipelines.cases import CASES, SEARCH, START, STEPS, TRUTH, WEIGHTS, X, assert_same, digest, in_memory
from torchgmm import GaussianMixture, Prior, fit_select
from torchgmm.data import devices


@pytest.fixture(params=["copied", "read on every pass"])
def either_way(request, monkeypatch):
    def choose():
        if request.param != "copied":
            monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)

    return choose


class Reshuffled:
    """Another order and other batch sizes on every pass."""

    def __init__(self, x):
        self.x, self.rng, self.passes = x, np.random.default_rng(0), 0

    def __iter__(self):
        self.passes += 1
        return iter(np.split(self.rng.permutation(self.x), np.sort(self.rng.integers(0, len(self.x), 5))))


class Counted(Dataset):
    def __init__(self, x):
        self.x, self.fetched = x, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.fetched += 1
        return self.x[row]


def memmap(x, folder):
    np.save(folder / "rows.npy", x)
    return np.load(folder / "rows.npy", mmap_mode="r")


FEEDS = {
    "memmap": memmap,
    "sorted loader": lambda x, _: DataLoader(TensorDataset(torch.tensor(x), torch.tensor(TRUTH)), batch_size=334),
    "shuffled loader": lambda x, _: DataLoader(
        torch.tensor(x), batch_size=256, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(0)
    ),
    "short batches": lambda x, _: np.split(x, [1, 1, 3, 700, 1002]),
}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("name", CASES)
def test_any_feed_gives_the_in_memory_fit(name, feed, either_way, tmp_path):
    (x, options), want = CASES[name], in_memory(name)
    either_way()
    result = fit_select(FEEDS[feed](x, tmp_path), **options)
    assert_same(digest(result), digest(want))
    assert_array_equal(result.labels, want.labels)


@pytest.mark.parametrize("name", ["14 models", "converged", "missing"])
def test_the_order_of_rows_may_change_on_every_pass(name, either_way):
    (x, options), want = CASES[name], in_memory(name)
    either_way()
    assert_same(digest(fit_select(Reshuffled(x), **options)), digest(want))


def test_labels_are_not_matched_to_rows_whose_order_changes(either_way):
    either_way()
    with pytest.raises(ValueError, match="changes its order"):
        fit_select(Reshuffled(X), init=TRUTH)
    with pytest.raises(ValueError, match="changes its order"):
        GaussianMixture.from_labels(Reshuffled(X), TRUTH)
    with pytest.raises(ValueError, match="changes its order"):
        GaussianMixture.from_labels(Reshuffled(X), TRUTH, prior=Prior())
    assert "cannot be matched" in fit_select(Reshuffled(X), 2, "EII").summary()


def test_weights_travel_with_their_rows(either_way):
    want = fit_select(X.repeat(WEIGHTS, 0), init=START, **STEPS)
    either_way()
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(WEIGHTS)), batch_size=300, shuffle=True)
    assert_same(digest(fit_select(loader, init=START, sample_weight=1, **STEPS)), digest(want))


def test_a_stream_is_read_once_an_iteration_for_the_whole_grid(monkeypatch):
    monkeypatch.setattr(devices, "RESIDENT_BYTES", 0)

    def passes(max_iter):
        stream = Reshuffled(X)
        assert len(fit_select(stream, init="kmeans++", tol=0, max_iter=max_iter).table) == 126
        return stream.passes

    assert passes(7) - passes(2) == 5


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("reduce", [None, 2])
def test_a_small_loader_is_read_once_and_a_batch(shuffle, reduce):
    x = np.c_[X, X.sum(1), TRUTH > 0]  # columns whose rejection is confirmed on all rows
    dataset, options = Counted(x), {"init": TRUTH, "models": "VVI", "reduce": reduce}
    result, want = fit_select(DataLoader(dataset, 100, shuffle), **options), fit_select(x, **options)
    assert dataset.fetched == len(x) + 100
    assert_same(digest(result), digest(want))
    assert_array_equal(result.labels, want.labels)


def test_any_other_small_stream_is_read_twice():
    stream = Reshuffled(X)
    fit_select(stream, 2, "VVV", init="kmeans++", reduce=2)
    assert stream.passes == 2


def test_a_loader_that_augments_its_rows_is_noticed(either_way):
    class Jittered(Counted):
        def __getitem__(self, row):
            return super().__getitem__(row) + 1e-6 * self.fetched

    either_way()
    with pytest.raises(ValueError, match="changes its order"):
        GaussianMixture.from_labels(DataLoader(Jittered(X), 100), TRUTH)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"collate_fn": lambda rows: 2 * torch.stack(rows)}])
def test_a_loader_over_a_tensor_gives_what_iterating_it_gives(options, either_way):
    loader = DataLoader(torch.tensor(X).mul(100).long(), batch_size=300, **options)
    want = fit_select(torch.cat(list(loader)), 2, "VVV", init="kmeans++")
    either_way()
    result = fit_select(loader, 2, "VVV", init="kmeans++")
    assert result.n == want.n
    assert result.table.bic[0] == pytest.approx(want.table.bic[0], abs=0.01)
    assert_array_equal(want.best.predict(loader), want.labels)


def test_the_default_search_finds_the_truth_in_a_stream(either_way):
    want = in_memory("search")
    either_way()
    result = fit_select(DataLoader(torch.tensor(X), batch_size=512, shuffle=True), **SEARCH)
    assert (result.best.model, result.best.n_components) == ("VVV", 3)
    assert result.table.bic[0] == pytest.approx(want.table.bic[0], abs=0.01)
    assert_array_equal(result.labels, want.labels)


@pytest.mark.parametrize("parts", [2, 4, 10])
def test_labels_never_meet_a_stream_that_shuffles_whole_batches(parts):
    class ShuffledBatches:
        def __init__(self, seed):
            self.rng = np.random.default_rng(seed)

        def __iter__(self):
            return (x.chunk(parts)[part] for part in self.rng.permutation(parts))

    x = torch.tensor(np.random.default_rng(0).integers(9, size=(200, 3)))
    for seed in range(30):
        with pytest.raises(ValueError, match="changes its order"):
            GaussianMixture.from_labels(ShuffledBatches(seed), np.arange(200) // 100, "EEE")


def test_a_stream_may_cut_the_same_rows_into_other_batches():
    class Recut:
        size = 20

        def __iter__(self):
            self.size += 7
            return iter(torch.tensor(x).split(self.size))

    x, labels = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) // 100
    means = GaussianMixture.from_labels(Recut(), labels, "EEE").means
    np.testing.assert_allclose(means, [x[:100].mean(0), x[100:].mean(0)], atol=1e-12)


def test_a_batch_whose_label_comes_first_is_refused():
    rows = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    with pytest.raises(ValueError, match="rows first"):
        fit_select(DataLoader(TensorDataset(torch.arange(40) % 2, rows), 16), 2, "EII")


@pytest.mark.parametrize("streamed", [False, True])
def test_rows_with_nothing_observed_are_in_no_clusters_size(streamed):
    x = np.random.default_rng(0).normal(size=(60, 2)) + 20 * (np.arange(60) < 20)[:, None]
    x = np.r_[x, np.full((30, 2), np.nan)]
    assert fit_select(np.array_split(x, 3) if streamed else x, 2, "EII").sizes == [40, 20]
