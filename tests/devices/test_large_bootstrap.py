"""The bootstrap on stand-in rows, and on counted ones, gives on a simulated GPU what it gives on the CPU."""

import pytest
import torch
from numpy.testing import assert_allclose

from tests.assess.test_stand_ins import TRUTH, X
from tests.devices.simulated import simulated
from torchgmm import fit_select, metrics


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("x", [X[:900], X[:900].round()])
def test_standard_errors_are_the_same(x, device):
    def errors(device):
        rows = torch.tensor(x, dtype=torch.float32, device=device)
        result = fit_select(rows, models="EII", init=TRUTH[:900], column_types="continuous")
        return metrics.stability(result, rows, 3, rows_per_cluster=100).standard_error("means")

    want = errors("cpu")
    with simulated(device):
        assert_allclose(errors(device), want, atol=1e-3)
