import pytest
import torch

from torchgmm.passes import tiles

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def small_tiles(monkeypatch):
    """Many chunks, tiles and slabs from a few hundred rows, cut as for three threads."""
    monkeypatch.setattr(tiles, "CELLS", dict.fromkeys(tiles.CELLS, 2**10))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
