import pytest
import torch

from torchgmm.core import hardware


@pytest.fixture(params=["cpu", "cuda", "kernels"] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch):
    if request.param == "kernels":
        pytest.importorskip("triton")
    monkeypatch.setenv("TORCHGMM_KERNELS", "1" if request.param == "kernels" else "0")
    return torch.device("cpu" if request.param == "cpu" else "cuda")


@pytest.fixture
def small_tiles(monkeypatch):
    """Many chunks, tiles and slabs from a few hundred rows, cut as for three threads."""
    monkeypatch.setattr(hardware, "TILE_CELLS", dict.fromkeys(hardware.TILE_CELLS, 2**10))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
