"""Every route gives what the plain torch reference gives."""

import pytest
import torch

from tests.passes.cases import CASES, VARIANTS, check

every_dtype = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["64", "32"])
every_case = pytest.mark.parametrize("case", CASES, ids=str)


@every_dtype
@every_case
def test_whole_tiles(case, dtype, device):
    check(case, "plain", dtype, device)


@every_dtype
@pytest.mark.parametrize("variant", VARIANTS)
@every_case
def test_small_tiles(case, variant, dtype, device, small_tiles):
    check(case, variant, dtype, device)
