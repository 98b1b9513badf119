"""Calls from several threads give what they give one after another, and leave global state alone."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.testing import assert_close

from tests.nn.cases import groups
from torchgmm import fit_select


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_map_and_vi(frequent_switches):
    pyro = pytest.importorskip("pyro")

    def fit(seed):
        x, labels = groups(90, 2 + seed // 2, seed)
        best = fit_select(x, models="VVI", method=("map", "vi")[seed % 2], init=labels, max_iter=15).best
        return best.means, best.covariances

    settings = pyro.settings.get()
    with pyro.get_param_store().scope():
        own = pyro.param("loc", fit(0)[0])
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(fit, range(4)))
        assert list(pyro.get_param_store().keys()) == ["loc"] and pyro.param("loc") is own
    assert pyro.settings.get() == settings
    assert_close(together, [fit(seed) for seed in range(4)], rtol=0, atol=0)
