"""What can be known about the Triton kernels without a GPU. With one, the contract test runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from torchgmm.families.gaussian import kernels  # noqa: E402
from torchgmm.families.gaussian.kernels import fused, programs  # noqa: E402

INDICES = ("bounds", "cells")
INTEGERS = ("m", "components", "fits", "weight_slab", "weight_fit", "stride", "shares")


def test_kernels_keep_the_contract_under_the_interpreter():
    pytest.importorskip("triton", minversion="3.7")  # older interpreters fail under NumPy 2.4
    # Triton reads the variable as it is imported.
    environment = {**os.environ, "TRITON_INTERPRET": "1", "TORCHGMM_KERNELS": "1"}
    command = [sys.executable, "-m", "tests.e_step.interpreted"]
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_kernels_serve_only_on_request(monkeypatch):
    monkeypatch.delenv("TORCHGMM_KERNELS", raising=False)
    assert not kernels.enabled(torch.device("cuda"))
    monkeypatch.setenv("TORCHGMM_KERNELS", "1")
    assert kernels.enabled(torch.device("cuda"))
    assert not kernels.enabled(torch.device("cpu"))


def compiled(program, dtype, blocks):
    def kind(name):
        if name in blocks or name in INTEGERS:
            return "constexpr" if name in blocks else "i32"
        return "*i64" if name in INDICES else "*fp64" if name == "logs" or dtype == torch.float64 else "*fp32"

    signature = {name: kind(name) for name in program.arg_names}
    constants = {name: value for name, value in blocks.items() if name in signature}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    options = {name: value for name, value in blocks.items() if name not in signature}
    source = triton.compiler.ASTSource(program, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), options)


@pytest.mark.parametrize(("dtype", "d"), [(torch.float64, 17), (torch.float32, 100)])
def test_kernels_compile_for_hopper(dtype, d, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for program, blocks in [
        (programs.softmax, {"WEIGHTED": True, "NORMALISE": True, **fused.SOFTMAX_BLOCKS}),
        (programs.distances, fused.distance_blocks(d, dtype)),
        (programs.scatter, fused.scatter_blocks(d, dtype)),
    ]:
        assert compiled(program, dtype, blocks).metadata.shared <= 227 * 1024
