"""Every route gives what the plain torch reference gives."""

import pytest
import torch

from tests.e_step.cases import CASES, VARIED, Case, check
from torchgmm.core import hardware, products
from torchgmm.families.gaussian.routes.choice import Route

every_dtype = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["64", "32"])
every_case = pytest.mark.parametrize("case", CASES, ids=str)


@every_dtype
@every_case
def test_whole_tiles(case, dtype, device):
    check(case, "plain", dtype, device)


@every_dtype
@pytest.mark.parametrize(("case", "variant"), VARIED, ids=str)
def test_small_tiles(case, variant, dtype, device, small_tiles):
    check(case, variant, dtype, device)


@every_dtype
@pytest.mark.parametrize("route", [Route.FEATURES, Route.WHITENED], ids=lambda route: route.name)
def test_long_sums(route, dtype, device):
    check(Case(route, "VVV", 3, ks=(1, 2), copies=2049), "plain", dtype, device)


@pytest.mark.parametrize("route", [Route.FEATURES, Route.WHITENED], ids=lambda route: route.name)
def test_more_than_two_billion_densities(route, device, monkeypatch):
    if device.type != "cuda" or torch.cuda.get_device_properties(device).total_memory < 2**36:
        pytest.skip("needs a GPU with 64 GiB")
    case = Case(route, "VVV", 3, ks=(1025,), copies=8193)
    check(case, "plain", torch.float32, device)
    monkeypatch.setitem(hardware.TILE_CELLS, "gpu", 2**29)  # all in one tile
    check(case, "no statistics", torch.float32, device)


@pytest.fixture
def loose_products():
    """What a training script may have set."""
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@every_case
def test_global_precision_settings_are_neither_felt_nor_changed(case, device, loose_products):
    with torch.autocast(device.type, torch.bfloat16):
        check(case, "plain", torch.float32, device)
    assert torch.get_float32_matmul_precision() == "medium"
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def test_no_float32_product_runs_where_it_may_be_rounded(loose_products, monkeypatch):
    """Processors without bfloat16 matrix units ignore the setting, so the test above cannot fail on them."""
    seen, multiply = [], torch.mm

    def spy(a, b, out):
        seen.append((a.dtype, torch.backends.mkldnn.matmul.fp32_precision))
        return multiply(a, b, out=out)

    monkeypatch.setattr(torch, "mm", spy)
    torch.testing.assert_close(products.product(torch.ones(2, 3), torch.ones(3, 4)), torch.full((2, 4), 3.0))
    assert seen == [(torch.float64, "bf16")]  # which other threads still see as they set it
