"""Three real gloo processes on loopback run this file as a script; the tests compare what they saw."""

import os
import pickle
import time

import numpy as np
import pytest
import torch.distributed as dist
from numpy.testing import assert_array_equal
from torch.utils.data import DataLoader, DistributedSampler

from tests import gloo
from tests.items.cases import TYPES, customers, one_scale
from tests.pipelines.cases import (
    CASES,
    HOLED,
    LABELS,
    SEARCH,
    START,
    STEPS,
    TRUTH,
    WEIGHTS,
    X,
    assert_same,
    digest,
    in_memory,
)
from torchgmm import GaussianMixture, Prior, fit_select
from torchgmm.data import devices

RNG = np.random.default_rng(0)
CUTS = {"two uneven": [0, 900, 1003], "three uneven": [0, 1, 600, 1003], "three, one empty": [0, 0, 800, 1003]}
PATIENCE = 60  # seconds after which a collective gives up
WIDE = np.tile(5 * RNG.normal(size=(4, 60)), (20, 1)) + RNG.normal(size=(80, 60)) + RNG.normal(size=(80, 1))
SURVEY = np.r_[np.ones(950), RNG.lognormal(size=53)]  # some shards alone would take theirs for frequencies
CODED, WILD = np.nan_to_num(HOLED, nan=-9999), np.where(np.arange(1003)[:, None] == 700, 1e25, X)
KNOWN = np.where(np.arange(1003) % 9 | (np.arange(1003) > 890), None, np.array(list("bca"))[TRUTH])
WITH_KNOWN = {"models": "VVV", "n_components": 3, "tol": 1e-9}
CUSTOMERS = customers(150, holes=0.05)[0].sort_values("plan")  # so that no shard has every level
ITEMS = {
    "mixed": (CUSTOMERS, {"n_components": 2, "models": ["VVV", "EEI+log"], "column_types": TYPES}),
    "vi": (CUSTOMERS, {"n_components": 2, "models": "VVI", "method": "vi", "column_types": TYPES, "max_iter": 10}),
    "trait": (one_scale(150)[0], {"n_components": [1, 2], "column_types": "ordinal"}),
}
NARROW_START = GaussianMixture.from_parameters([0.5, 0.5], np.eye(2), [np.eye(2)] * 2)

# name -> every rank's options, what rank 1 gives instead, and the message
MISTAKES = {
    "method": ({}, {"method": "emm"}, "On rank 1: Unknown method"),
    "tol": ({}, {"tol": -1}, "On rank 1: tol=-1"),
    "seed": ({}, {"seed": -1}, "On rank 1: seed=-1"),
    "model": ({}, {"models": "XYZ"}, "On rank 1: Unknown model"),
    "prior": ({}, {"prior": 1}, "On rank 1: method='em' uses no prior"),
    "reduce": ({}, {"reduce": -2}, "On rank 1: reduce"),
    "rule": ({"models": "ABQD"}, {"dims": "elbow"}, "On rank 1: Unknown dims"),
    "size": ({"models": "ABQD", "dims": 2}, {"dims": 0}, "On rank 1: dims=0"),
    "labels": ({"init": LABELS}, {"init": LABELS[1:]}, "On rank 1: The labels have shape"),
    "other codes": ({}, {"missing": -1}, "differ in missing"),
    "other K": ({"n_components": 2}, {"n_components": 5000}, "differ in n_components"),
    "other model": ({"models": "VVV"}, {"models": "E"}, "differ in models"),
    "other size": ({"models": "ABQD", "dims": 2}, {"dims": 1}, "differ in dims"),
    "other prior": ({"method": "map"}, {"prior": Prior(rate=1)}, "differ in prior"),
    "no start": ({"init": LABELS}, {"init": 3}, "differ in init"),
    "other kind of start": ({}, {"init": LABELS}, "differ in init"),
    "start of another width": ({"init": START}, {"init": NARROW_START}, "differ in init"),
}


class Dying:
    """A stream whose process ends in the middle of the fit."""

    def __init__(self, x, passes):
        self.x, self.passes = x, passes

    def __iter__(self):
        self.passes -= 1
        if not self.passes:
            os._exit(0)
        yield self.x


def fits_of_shard(own, group):
    def fit(x, options):
        result = fit_select(x, **options, process_group=group)
        return digest(result), result.labels, result.sizes

    seen = {"search": fit(X[own], SEARCH)}
    for name, (x, options) in CASES.items():
        seen[name] = fit(x[own], options | ({"init": LABELS[own]} if options["init"] is LABELS else {}))
    seen["weights"] = fit(X[own], {"init": START, "sample_weight": WEIGHTS[own], **STEPS})
    seen["sampling"] = fit(X[own], {"init": START, "sample_weight": SURVEY[own], **STEPS})
    seen["codes"] = fit(CODED[own], CASES["missing"][1] | {"missing": -9999})
    seen["wild"] = fit(WILD[own], {"init": START, **STEPS})
    seen["stream"] = fit(DataLoader(X[own], batch_size=300), CASES["14 models"][1])
    seen["known"] = fit(X[own], {"labels": KNOWN[own], **WITH_KNOWN})
    return seen


def refusal(rank, options, mistake):
    with pytest.raises(ValueError) as caught:
        fit_select(X, **options | (mistake if rank == 1 else {}), process_group=dist.group.WORLD)
    return str(caught.value)


def run_rank(rank, folder):
    groups, seen = {2: dist.new_group([0, 1]), 3: dist.group.WORLD}, {}
    for name, cuts in CUTS.items():
        if rank < len(cuts) - 1:
            seen[name] = fits_of_shard(slice(cuts[rank], cuts[rank + 1]), groups[len(cuts) - 1])
    seen["mistakes"] = {name: refusal(rank, *case[:2]) for name, case in MISTAKES.items()}
    with pytest.raises(ValueError) as caught:  # each shard has one cell of it, which alone could be real
        fit_select(np.r_[X[rank::3], [[9999, 100, 100, 100]]], process_group=groups[3])
    padded = fit_select(DataLoader(X, 64, sampler=DistributedSampler(X)), 1, "VVV", process_group=groups[3])
    seen["code"], seen["padded"] = str(caught.value), (padded.n, padded.best.means.numpy())
    wide = fit_select(WIDE[rank::3], range(1, 5), process_group=groups[3])
    seen["wide"] = wide.best.model, wide.best.n_components, wide.rows[0]["bic"]
    for name, (x, options) in ITEMS.items():
        result = fit_select(x[(0, 0, 60)[rank] : (0, 60, 150)[rank]], **options, process_group=groups[3])
        seen[name] = result.table.bic.tolist(), result.labels
    (folder / str(rank)).write_bytes(pickle.dumps(seen))

    devices.RESIDENT_BYTES, began = 0, time.monotonic()
    with pytest.raises(RuntimeError):
        fit_select(Dying(X, 8 if rank == 2 else -1), init=START, tol=0, max_iter=20, process_group=groups[3])
    (folder / f"waited{rank}").write_text(str(time.monotonic() - began))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    gloo.launch(__file__, folder, 3 * PATIENCE)
    return folder


@pytest.fixture(params=CUTS)
def ranks(request, folder):
    size = len(CUTS[request.param]) - 1
    return [pickle.loads((folder / str(rank)).read_bytes())[request.param] for rank in range(size)]


def common_fit(ranks, name):
    """The one fit that every rank holds, bit for bit, and all ranks' labels."""
    (first, _, sizes), labels = ranks[0][name], np.concatenate([seen[name][1] for seen in ranks])
    for seen in ranks:
        for got, want in zip(seen[name][0], first, strict=True):
            assert_array_equal(got, want)
        assert seen[name][2] == sizes
    return first, labels, sizes


@pytest.mark.parametrize("name", [*CASES, "stream"])
def test_shards_give_the_in_memory_fit(ranks, name):
    want = in_memory("14 models" if name == "stream" else name)
    fit, labels, sizes = common_fit(ranks, name)
    assert_same(fit, digest(want))
    assert_array_equal(labels, want.labels)
    assert sizes == want.sizes


def test_weights_are_sharded_with_their_rows(ranks):
    assert_same(common_fit(ranks, "weights")[0], digest(fit_select(X.repeat(WEIGHTS, 0), init=START, **STEPS)))


@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("sampling", X, {"init": START, "sample_weight": SURVEY, **STEPS}),
        ("codes", *CASES["missing"]),
        ("wild", np.delete(X, 700, 0), {"init": START, **STEPS}),
    ],
)
def test_weights_codes_and_wild_rows_are_judged_over_all_ranks(ranks, name, x, options):
    assert_same(common_fit(ranks, name)[0], digest(fit_select(x, **options)))


def test_every_rank_names_a_code_and_no_padded_row_counts_twice(folder):
    for rank in range(3):
        seen = pickle.loads((folder / str(rank)).read_bytes())
        assert "On rank 0: x has 9999 at row 335, column 0" in seen["code"]
        assert seen["padded"][0] == len(X)
        np.testing.assert_allclose(seen["padded"][1][0], X.mean(0), rtol=1e-12)


def test_the_default_search_gives_every_rank_the_in_memory_winner(ranks):
    (figures, weights, *_), labels, _ = common_fit(ranks, "search")
    want = in_memory("search")
    assert len(weights) == 3
    assert figures[:, 1].min() == pytest.approx(want.table.bic[0], abs=0.01)
    assert_array_equal(labels, want.labels)


@pytest.mark.parametrize("name", MISTAKES)
def test_one_ranks_bad_option_raises_on_all(folder, name):
    for rank in range(3):
        assert MISTAKES[name][2] in pickle.loads((folder / str(rank)).read_bytes())["mistakes"][name]


def test_every_rank_parts_the_wide_clusters_that_share_a_factor(folder):
    [found] = {pickle.loads((folder / str(rank)).read_bytes())["wide"] for rank in range(3)}
    assert found == ("AjBQD", 4, pytest.approx(fit_select(WIDE, range(1, 5)).rows[0]["bic"], abs=0.01))


def test_a_rank_that_dies_gives_the_others_an_error_not_a_timeout(folder):
    assert not (folder / "waited2").exists()
    assert all(float((folder / f"waited{rank}").read_text()) < PATIENCE for rank in (0, 1))


def test_known_labels_stay_with_their_rows(ranks):
    (table, *_), labels, sizes = common_fit(ranks, "known")
    want = fit_select(X, labels=KNOWN, **WITH_KNOWN)
    assert (table[0, 0], sizes) == (pytest.approx(want.rows[0]["log_likelihood"]), want.sizes)
    assert_array_equal(labels, want.labels)


if __name__ == "__main__":
    gloo.serve(run_rank, PATIENCE)


@pytest.mark.parametrize("name", ITEMS)
def test_shards_with_discrete_columns_give_the_fit_of_the_whole_table(folder, name):
    (x, options), seen = ITEMS[name], [pickle.loads((folder / str(rank)).read_bytes())[name] for rank in range(3)]
    wanted = fit_select(x, **options)
    assert seen[0][0] == seen[1][0] == seen[2][0] == pytest.approx(wanted.table.bic.tolist(), abs=0.1)
    assert_array_equal(np.concatenate([labels for _, labels in seen]), wanted.labels)
