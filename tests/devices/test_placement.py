"""Where work runs, where its results go, and what travels between processes."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from tests.devices.calls import LABELS, X, need_pyro
from tests.devices.simulated import simulated
from tests.oracles import clusters, log_likelihood
from torchgmm import GaussianMixture, fit_select, load, metrics
from torchgmm.cli import main


def devices(module):
    return {tensor.device.type for tensor in module.state_dict().values()}


@pytest.mark.parametrize(
    ("shape", "options", "chosen"),
    [
        ((150, 4), {}, "cpu"),
        ((9000, 4), {}, "cpu"),
        ((100, 300), {}, "cpu"),
        ((300_000, 16), {"n_components": 5, "models": "VVI"}, "cpu"),
        ((3000, 50), {}, "cuda"),
        ((300_000, 8), {}, "cuda"),
        ((3000, 384), {"n_components": 16, "models": "VVV"}, "cuda"),
    ],
)
def test_an_array_goes_to_the_gpu_only_if_its_arithmetic_outweighs_the_launches(shape, options, chosen, monkeypatch):
    def stop(reader, ranks, device, seed):
        raise LookupError(device.type)

    monkeypatch.setattr("torchgmm.data.prepare.summarise", stop)
    with simulated(), pytest.raises(LookupError, match=chosen):
        fit_select(np.zeros(shape, np.float32), **options)


def test_a_large_array_goes_to_the_gpu_and_its_results_come_back(monkeypatch):
    monkeypatch.setattr("torchgmm.core.hardware.GPU_STEP", 1e7)
    x, labels = clusters(20_000, 10, 2, spread=12)
    with simulated() as ledger:
        result = fit_select(x.astype(np.float32), [1, 2, 100], "VVI", max_iter=3, init="random")
        assert ledger.flops[torch.float32] > 1e7
        ledger.launches.clear()
        gmm = result["VVI", 2]
        assert devices(result.best) == devices(gmm) == {"cpu"} and isinstance(result.labels, np.ndarray)
        row = result.table.set_index("n_components").loc[2]
        assert log_likelihood(gmm, x) == pytest.approx(row.log_likelihood)
        assert metrics.ari(gmm.predict(x), labels) > 0.99
        assert not ledger.launches and not any(cell.parameters.mean.is_cuda for cell in result.cells if cell.parameters)


@pytest.mark.parametrize("method", ["em", "vi"])
@pytest.mark.parametrize(
    ("home", "work"), [(None, "cuda"), ("cpu", "cuda"), ("cuda", "cpu"), ("mps", "cpu"), (None, "mps")]
)
def test_device_says_where_the_work_runs_and_not_where_results_go(home, work, method):
    if method == "vi":
        need_pyro()
    with simulated("mps" if "mps" in (home, work) else "cuda") as ledger:
        x = X if home is None else torch.tensor(X, device=home)
        result = fit_select(x, 2, "VVI", method, init=LABELS, max_iter=2, device=work)
        assert bool(ledger.flops) == (work == "cuda")
        for gmm in result.best, GaussianMixture.from_labels(x, LABELS, device=work):
            assert gmm.means.device.type == (home or "cpu")
            assert metrics.ari(gmm.predict(x), LABELS) == 1
        assert isinstance(result.labels, np.ndarray) if home is None else result.labels.device == x.device


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_command(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(X, columns=list("abcd")).to_csv("rows.csv", index=False)
    with simulated(kind) as ledger:
        assert main(f"fit rows.csv --models VVI --components 2 --merge 1 --out run --device {kind}".split()) == 0
    assert bool(ledger.flops) == (kind == "cuda")
    assert metrics.ari(pd.read_csv("run/assignments.csv").cluster, LABELS) == 1


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_search_over_batches_that_do_not_fit_the_gpu(home):
    x, labels = clusters(3000, 3, 2, spread=12)
    with simulated(memory=2**30) as ledger, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (2**12, 2**30))
        batches = list(torch.tensor(x, dtype=torch.float32, device=home).split(1000))
        result = fit_select(batches, 2, "VVV", device="cuda")
        assert devices(result.best) == {home} and ledger.launches
    assert metrics.ari(result.labels, labels) > 0.99


@pytest.mark.parametrize("method", ["map", "vi"])
def test_a_named_device_overrides_the_default_one(method):
    need_pyro()
    options = {"method": method, "max_iter": 3, "device": "cpu"}
    with torch.device("meta"):
        found = fit_select(X, 2, "VVV", **options).best.means
    assert_array_equal(found, fit_select(X, 2, "VVV", **options).best.means)


def test_a_trip_to_mps_and_back_loses_nothing():
    gmm = GaussianMixture.from_labels(X + np.float64(1e6), LABELS, "VEV")
    before = gmm.log_prob(X + np.float64(1e6))
    with simulated("mps"):
        network = nn.Sequential(gmm).to("mps")
        assert {(step.device.type, step.dtype) for step in network.parameters()} == {("mps", torch.float32)}
        network.half().to("cpu").double()
    assert_array_equal(pickle.loads(pickle.dumps(gmm)).log_prob(X + np.float64(1e6)), before)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_result_is_saved_after_its_winner_has_moved_and_trained(kind, tmp_path):
    result = fit_select(X, 2, "VVV", init=LABELS)
    with simulated(kind):
        result.best.to(kind)
        result.save(tmp_path / "moved")
        result.best.log_prob(torch.tensor(X + 1, device=kind)).mean().neg().backward()
        torch.optim.SGD(result.best.parameters(), 0.01).step()
        result.save(tmp_path / "trained")
        expected = result.best.log_prob(X)
    assert_allclose(load(tmp_path / "trained").best.log_prob(X), expected, rtol=1e-5)
    assert not np.allclose(load(tmp_path / "moved").best.log_prob(X), expected, rtol=1e-3)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_batch_too_large_for_one_chunk(kind, monkeypatch):
    monkeypatch.setattr("torchgmm.core.hardware.TILE_CELLS", {"cpu": 64, "gpu": 64})

    def scores(device):
        gmm = GaussianMixture.from_labels(X, LABELS).to(device)
        x = torch.tensor(np.tile(X, (5, 1)), device=device).requires_grad_()
        gmm.log_prob(x).sum().backward()
        found = x.grad, gmm.predict_proba(x.detach().round().long())
        assert {values.device.type for values in found} == {device}
        return np.hstack([values.numpy(force=True) for values in found])

    expected = scores("cpu")
    with simulated(kind):
        assert_allclose(scores(kind), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("backends", "wire"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_a_process_group_is_sent_tensors_that_it_takes(backends, wire, monkeypatch):
    """The other of two ranks is a mock that holds the same rows."""
    sent = set()

    def all_reduce(values, group):
        sent.add(values.device.type)
        values.mul_(2)

    def all_gather_object(items, item, group):
        items[:] = [item, item]

    answers = {"get_world_size": 2, "get_rank": 0, "get_backend": "undefined", "get_backend_config": backends}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda group, answer=answer: answer)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    with simulated():
        result = fit_select(X, 2, "VVV", process_group=object())
        assert sent == {wire} and devices(result.best) == {"cpu"}
    assert result.n == 2 * len(X) and metrics.ari(result.labels, LABELS) == 1
