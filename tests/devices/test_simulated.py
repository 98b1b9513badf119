"""The simulator refuses what CUDA refuses, and allows what CUDA allows."""

import copy

import numpy as np
import pytest
import torch

from tests.devices.simulated import simulated

REFUSED = [
    "g + c",
    "c + g",
    "g @ c",
    "torch.cat([g, c])",
    "torch.stack([g[0], c[0]])",
    "g.numpy()",
    "np.asarray(g)",
    "g * np.ones(3)",
    "np.ones(3) * g",
    "c[gi]",
    "g.index_select(0, ci)",
    "g.gather(0, ci)",
    "c.add_(g[0])",
    "c[0].add_(g[0])",
    "torch.where(c > 0, g, g)",
    "torch.searchsorted(g, c)",
    "g.normal_(generator=torch.Generator())",
    "torch.rand(3, device='cuda', generator=torch.Generator('cpu'))",
    "torch.rand(3, generator=torch.Generator('cuda'))",
    "gi[None] @ gi[:, None]",
    "g + g.to('cuda:1')",
    "g.__setitem__(gi, c)",
    "torch.nn.Linear(3, 2)(g)",
    "torch.nn.Linear(3, 2).cuda()(c)",
    "torch.mul(g, g, out=c)",
    "g + torch.arange(3)",
    "g + torch.tensor([1., 2, 3])",
    "g + torch.from_numpy(np.ones(3))",
    "g.cpu() + g",
    "g + torch.zeros_like(g, device='cpu')",
    "np.bincount(gi)",
    "np.ones(3)[gi]",
]
ALLOWED = [
    "g + c[0]",
    "c[0] * g",
    "g[ci]",
    "g[[0, 1]]",
    "g[np.array([0, 1])]",
    "g.clone().copy_(c)",
    "c.to(g)",
    "g.new_tensor([1., 2])",
    "torch.as_tensor(np.ones(3), device=g.device)",
    "torch.zeros_like(g)",
    "g.new_zeros(2)",
    "torch.eye(3, device='cuda')",
    "copy.deepcopy(g)",
    "torch.nn.Linear(3, 2).cuda()(g)",
    "torch.rand(3, device='cuda', generator=torch.Generator('cuda'))",
    "torch.cov(torch.stack([g, g]))",
    "torch.where(g > 0, 1.0, 0.0)",
    "g.double()[1:]",
    "copy.deepcopy(torch.nn.Linear(3, 2).cuda()).weight",
]


def names():
    c, ci = torch.rand(3), torch.arange(3)
    return dict(copy=copy, np=np, torch=torch, c=c, ci=ci, g=c.cuda(), gi=ci.to("cuda"))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("code", REFUSED)
def test_refused(code, mode):
    with (
        simulated(),
        mode(),
        pytest.raises((RuntimeError, TypeError), match=r"device|not implemented|unsupported operand"),
    ):
        eval(code, names())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("code", ALLOWED)
def test_allowed(code, mode):
    with simulated(), mode():
        out = eval(code, names())
        assert out.is_cuda and not out.is_cpu and out.device == torch.device("cuda:0")


def test_gradients_come_home():
    with simulated():
        c, g = torch.rand(4, requires_grad=True), torch.rand(3, device="cuda", requires_grad=True)
        (c[1:].cuda() * g)[1].backward()
        assert c.grad.is_cpu and g.grad.is_cuda


@pytest.mark.parametrize(
    "code",
    [
        "g[0].item()",
        "bool(g[0])",
        "g.cpu()",
        "g.tolist()",
        "g.nonzero()",
        "g[g > 0]",
        "gi.unique()",
        "g.repeat_interleave(gi)",
        "torch.linalg.eigh(g.diag())",
        "torch.linalg.cholesky(g.diag())",
        "torch.equal(g, g)",
        "g.numpy(force=True)",
    ],
)
def test_one_sync(code):
    with simulated() as ledger:
        eval(code, names())
    assert (ledger.syncs.total(), ledger.uploads.total()) == (1, 2)


def test_counts():
    with simulated() as ledger:
        a = torch.ones(4, 5, device="cuda")
        (a @ a.T).view(-1)[:3]
    assert ledger.launches == {"ones": 1, "mm": 1} and ledger.flops == {torch.float32: 160} and not ledger.syncs


def test_solvers_that_loop_over_a_batch():
    with simulated() as ledger:
        small, large = (torch.eye(d, device="cuda").expand(3, d, d) for d in (32, 33))
        for solver in torch.linalg.qr, torch.linalg.svd, torch.linalg.eigh, torch.linalg.cholesky_ex:
            solver(small), solver(large), solver(large[0])
    assert ledger.looped == {"qr": 6, "svd": 3, "eigh": 3}


def test_mps():
    with simulated("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(3, device="mps").double()
