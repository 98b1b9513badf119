import pytest
import torch

from torchgmm.core.memory import total_memory
from torchgmm.families.gaussian.routes.features import feature_index


@pytest.fixture(autouse=True)
def own_caches(monkeypatch):
    """What is cached for a device must not pass between a simulated GPU and a real one."""
    monkeypatch.delenv("TORCHGMM_KERNELS", raising=False)
    for cached in (total_memory, feature_index):
        cached.cache_clear()
    yield
    for cached in (total_memory, feature_index):
        cached.cache_clear()


@pytest.fixture
def tf32():
    """What a training script may have set."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before
