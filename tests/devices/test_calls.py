"""On a simulated GPU every public call gives what it gives on the CPU, and its tensors are where the input was."""

import re
from functools import cache
from inspect import getsource

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import torchgmm
from tests.devices import calls
from tests.devices.simulated import simulated
from torchgmm.nn.posterior import Posterior
from torchgmm.ranking import RankedFits
from torchgmm.sklearn import ModelBasedClustering

# The steps of saving, which run inside `save` and `load`, and reading files, which makes no tensor.
NOT_CALLED = {"pack", "unpack", "of", "read_table"}

every_program = pytest.mark.parametrize("program", calls.PROGRAMS, ids=lambda program: program.__name__)


def leaves(value):
    if isinstance(value, list | tuple | dict):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


def run(program, device, folder):
    """Each result's device, or None if it is no tensor, and its values."""
    found = leaves(program(lambda values: torch.tensor(values, device=device), folder))
    return [(v.device.type, v.numpy(force=True)) if isinstance(v, torch.Tensor) else (None, v) for v in found]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    on_the_cpu = cache(lambda program: run(program, "cpu", tmp_path_factory.mktemp("cpu")))

    def check(program, found, device):
        expected = on_the_cpu(program)
        assert [place for place, _ in found] == [place and device for place, _ in expected]
        for (_, values), (_, wanted) in zip(found, expected, strict=True):
            assert_allclose(np.asarray(values, float), np.asarray(wanted, float), rtol=1e-3, atol=1e-3)

    return check


@every_program
def test_on_cuda(program, check, tmp_path, tf32):
    with simulated("cuda") as ledger:
        found = run(program, "cuda", tmp_path)
    check(program, found, "cuda")
    assert ledger.launches
    # TF32 is allowed, so nothing may multiply in float32, forward or backward.
    assert ledger.flops[torch.float32] == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_program
def test_on_a_real_gpu(program, check, tmp_path):
    check(program, run(program, "cuda", tmp_path), "cuda")


@every_program
def test_on_mps(program, check, tmp_path):
    with simulated("mps"):
        found = run(program, "mps", tmp_path)
    check(program, found, "mps")


@every_program
def test_with_cpu_input_under_another_default_device(program, check, tmp_path):
    with simulated("cuda"), torch.device("cuda"):
        found = run(program, "cpu", tmp_path)
    check(program, found, "cpu")


def test_no_public_call_is_left_out():
    names = {*torchgmm.__all__, *torchgmm.metrics.__all__, *torchgmm.plot.__all__} - {"Result"}
    for owner in torchgmm.GaussianMixture, torchgmm.Result, RankedFits, Posterior, ModelBasedClustering:
        members = (name for name, member in vars(owner).items() if hasattr(member, "__get__"))
        names |= {name for name in members if not re.match(r"_|set_.*_request", name) and not hasattr(nn.Module, name)}
    assert names - set(re.findall(r"\w+", getsource(calls))) <= NOT_CALLED
