"""The choice among routes, through `e_step`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.e_step.cases import SUBSPACE, Case, assert_statistics, expected, mixtures
from torchgmm.core.layout import Layout
from torchgmm.core.tensors import each, take
from torchgmm.data.prepare import make_source, source_for
from torchgmm.data.transform import Transform
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.e_step import e_step
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.routes import choice as routes
from torchgmm.families.gaussian.routes.choice import Route


def assert_reference(source, job, tolerance, first=0):
    [totals] = e_step(source, Gaussian(), [job])
    x = source.rows().x
    for f in range(len(job.layout)):
        components = torch.arange(*job.layout.bounds[f : f + 2], device=x.device)
        p = take(job.parameters, components)
        total, _, *moments = expected(p, x, x.new_ones(len(x)), False, None)
        assert_close(totals.log_likelihood[f], total, rtol=tolerance, atol=0)
        for c in range(first, len(components)):  # one at a time, so that a wide component hides no error in a tight one
            own = components[c : c + 1]
            found, wanted = take(totals.statistics, own), [moment[c : c + 1] for moment in moments]
            assert_statistics(found, take(job.parameters, own), *wanted, 30 * tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-5)], ids=["64", "32"])
@pytest.mark.parametrize("tightness", [1e-2, 1e-4, 1e-5, 1e-7, 1e-9])
@pytest.mark.parametrize(
    ("model", "d"), [("VVI", 3), ("VVI", 100), ("VVV", 3), ("VVV", 50), ("VVE", 50), (SUBSPACE, 50)]
)
def test_tight_distant_cluster_beside_ordinary_fits(model, d, tightness, dtype, tolerance, device):
    generator = torch.Generator().manual_seed(0)
    fits, p, x = mixtures(Case(None, model, d, ks=(2, 2, 3)), generator)
    x[:100] = 3 + tightness * x[:100]
    source = make_source(x.to(device), keep_columns=True)
    p = each(lambda field: field.to(device), p)
    p.mean[3] = source.rows().x[:100].mean(0)
    p.variance[3] *= tightness**2
    if p.noise is not None:
        p.noise[3] *= tightness**2
    assert_reference(source, EStepInput(Layout(fits, source.device), p, dtype), tolerance)


@pytest.mark.parametrize(("model", "d"), [("VVI", 3), ("VVV", 3), ("VVE", 50)])
def test_the_reference_formula_is_the_last_resort(model, d):
    fits, p, _ = mixtures(Case(None, model, d, ks=(2, 2, 2)), torch.Generator().manual_seed(0))
    p.variance[2:] *= 1e-10
    shares = routes.choose(Layout(fits, p.mean.device), p, torch.float32, np.array([1, 1e10, 1e14]), 1e6, True)
    plans = {int(own[0]): (route, dtype) for route, dtype, own in shares}
    assert plans[0][1] == torch.float32
    assert (plans[1], plans[2]) == ((Route.WHITENED, torch.float64), (Route.CENTRED, torch.float64))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["64", "32"])
@pytest.mark.parametrize(("model", "d"), [("VVI", 3), ("VVV", 3), ("VVV", 50), ("VVE", 50), (SUBSPACE, 50)])
def test_wild_rows_spoil_no_component_that_leaves_them_alone(model, d, dtype, device):
    fits, p, x = mixtures(Case(None, model, d, ks=(3,)), torch.Generator().manual_seed(0))
    x[0, 0], x[1, 0] = 1e10, -1e10
    p.variance[0] *= 1e20
    if p.noise is not None:
        p.noise[0] *= 1e20
    source = source_for(x.to(device), Transform.identity(d).to(device), None)
    source.variance = x.square().mean(0).to(device)
    job = EStepInput(Layout(fits, source.device), each(lambda field: field.to(device), p), dtype)
    assert_reference(source, job, 1e-11, first=1)  # the wide component's mean is a difference of 1e10s
    assert routes.cancellation(job.layout, job.parameters, source.variance) > 1e12


@pytest.mark.parametrize("scale", [1e-45, 1e-39, 1.0, 1e38, 1e60])
def test_separated_components_are_exact_beyond_the_range_of_float32(scale, device):
    fits, p, x = mixtures(Case(None, "VVV", 96, 400, (4,), spread=20), torch.Generator().manual_seed(0))
    source = make_source((x * scale).to(device), keep_columns=True)
    rows = source.rows().x.cpu()
    scale = rows.std() / (x - x.mean(0)).std()
    p = p._replace(mean=(p.mean - x.mean(0)) * scale, variance=p.variance * scale**2)
    layout = Layout(fits, source.device)
    [totals] = e_step(source, Gaussian(), [EStepInput(layout, each(lambda field: field.to(device), p))])
    total, _, n_k, _, _ = expected(p, rows, rows.new_ones(len(x)), False, None)
    assert_close(totals.log_likelihood.cpu()[0], total, rtol=1e-13, atol=0)
    assert_close(totals.statistics.n_k.cpu(), n_k)


def test_one_source_serves_inside_and_outside_inference_mode(device):
    fits, p, x = mixtures(Case(None, "VVV", 3), torch.Generator().manual_seed(0))
    source = make_source(x.to(device))
    job = EStepInput(Layout(fits, source.device), each(lambda field: field.to(device), p))
    with torch.inference_mode():
        [inside] = e_step(source, Gaussian(), [job])
    assert torch.equal(e_step(source, Gaussian(), [job])[0].log_likelihood, inside.log_likelihood)
