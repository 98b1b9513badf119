import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """The constructor draws from the global generator."""
    torch.manual_seed(0)


@pytest.fixture
def use_small_chunks(monkeypatch):
    """A function after which a few hundred rows are scored and differentiated in several chunks, as millions are."""

    def use():
        for module in "evaluation", "snapshot":
            monkeypatch.setattr(f"torchgmm.nn.{module}.tile_cells", lambda device: 16)

    return use
