"""No solver that CUDA would run one matrix at a time, and the same answers as LAPACK's."""

from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.devices.simulated import simulated
from tests.oracles import clusters
from torchgmm import fit_select
from torchgmm.core.linalg import orthonormal


@pytest.mark.parametrize(("d", "r"), [(2, 2), (6, 6), (43, 43), (60, 8), (384, 43)])
def test_orthonormal_columns_have_the_nested_spans_of_qr(d, r):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7, d, r))
    x[1] *= np.logspace(60, -60, r)
    x[2, :, -1] = x[2, :, 0] + 1e-9 * x[2, :, -1]
    x[3], x[4], x[5, :, 0], x[6] = x[3, :, :1], 0.0, 0.0, np.nan
    with simulated() as ledger:
        q = orthonormal(torch.tensor(x, device="cuda")).numpy(force=True)
    assert not ledger.looped and ledger.syncs.total() == 1
    assert_allclose(q.transpose(0, 2, 1) @ q, np.broadcast_to(np.eye(r), (7, r, r)), atol=1e-13)
    lengths = np.linalg.norm(x[:6], axis=1, keepdims=True)
    assert (np.abs(x[:6] - q[:6] @ np.triu(q[:6].transpose(0, 2, 1) @ x[:6])) <= 1e-12 * lengths).all()
    assert_allclose(np.abs((q[:3] * np.linalg.qr(x[:3])[0]).sum(1)), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "d", "units", "options"),
    [("VEV", 34, 0, {}), ("VEV", 34, 4, {}), ("AkjBkQkD", 60, 0, {}), ("AkjBkQkD", 60, 0, {"dims": 31})],
)
def test_a_fit_has_no_solver_loop_and_the_cpus_likelihood(model, d, units, options):
    x, labels = clusters(300, d, 3)
    x, options = x * np.logspace(-units, units, d), {"models": model, "init": labels, "tol": 0, **options}
    with simulated() as ledger:
        found = fit_select(x, max_iter=4, device="cuda", **options).rows[0]["log_likelihood"]
    assert ledger.looped <= Counter(qr=6)  # the finished module orthonormalises its axes, once
    assert found == pytest.approx(
        fit_select(x, max_iter=4, device="cpu", **options).rows[0]["log_likelihood"], rel=1e-10
    )
