"""The contract for the kernels, which test_kernels.py runs under Triton's slow interpreter."""

import torch

from tests.e_step.cases import VARIANTS, Case, check
from torchgmm.core import hardware
from torchgmm.families.gaussian import kernels
from torchgmm.families.gaussian.routes.choice import Route

CPU = torch.device("cpu")
assert kernels.enabled(CPU)
for dtype in (torch.float64, torch.float32):
    for variant in VARIANTS:
        check(Case(Route.WHITENED, "VVV", 3, 33, (2, 1)), variant, dtype, CPU)
    for d, n, ks in [(1, 129, (1, 2)), (17, 63, (2,)), (100, 31, (2,))]:
        check(Case(Route.WHITENED, "VVV", d, n, ks), "plain", dtype, CPU)
check(Case(Route.WHITENED, "VVV", 3, 31, (33,)), "plain", torch.float32, CPU)
check(Case(Route.WHITENED, "VVV", 3, 513, (1,)), "plain", torch.float64, CPU)
check(Case(Route.ROTATED, "VVE", 17, 65, (3,), spread=20), "plain", torch.float64, CPU)

hardware.LONGEST_SUM = 300  # two slabs, and an odd row
for variant, dtype in [("plain", torch.float32), ("weights", torch.float32), ("fit weights", torch.float64)]:
    check(Case(Route.FEATURES, "VVV", 3, 577, (7, 9, 17)), variant, dtype, CPU)
