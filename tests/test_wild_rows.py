"""A few typos change no answer of the E-step, and leave the other rows on the fast routes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from tests.oracles import clusters
from tests.test_missing import by_row, holed, log_likelihood, random_parameters
from torchgmm import fit_many, fit_select
from torchgmm.core import hardware
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.data.prepare import make_source, source_for
from torchgmm.data.transform import Transform
from torchgmm.data.wild import bulk_of
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.e_step import e_step
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.missing.methods import Centred
from torchgmm.families.gaussian.routes.densities import CentredDensity
from torchgmm.families.student.family import StudentT
from torchgmm.search.wide.units import units_differ


@pytest.mark.parametrize("name", ["VVI", "VVV", "AkjBkQkDk", "VVV+t"])
@pytest.mark.parametrize("share", [0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_pass_is_that_of_the_centred_formula(name, share, dtype, monkeypatch):
    """One component sits on two typos, and shares the rows that lack their column. Another spans two more."""
    monkeypatch.setitem(hardware.TILE_CELLS, "cpu", 200)
    rng = np.random.default_rng(0)
    x, weight = holed(rng.normal(size=(600, 6)), share), rng.integers(1, 4, 600)
    x[5, 2], x[400, 2], x[77, 4], x[78, 4] = 1e8, 1e8 + 1, -1e4, 2e4
    p = random_parameters(name, 4, 6)
    p.mean[0, 2], p.variance[1] = 1e8, 1e7
    if name.endswith("+t"):
        p = p._replace(dof=torch.full_like(p.weight, 4.0))

    def one_pass(may_be_wild, dtype):
        source = source_for(x, Transform.identity(6), weight)
        source.may_be_wild, family = may_be_wild, Gaussian() if p.dof is None else StudentT()
        request = EStepInput(Layout([ModelSpec(get_model(name), 4)], source.device), p, dtype)
        [share] = family.accumulators(source, request)
        assert isinstance(share.accumulator.density, CentredDensity) != may_be_wild
        return e_step(source, family, [request])[0]

    found, expected = one_pass(True, dtype), one_pass(False, torch.float64)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-7
    assert_allclose(found.logs, expected.logs, rtol=tolerance / 100)
    if p.dof is None:
        exact = weight @ logsumexp(by_row(p.weight, p.mean, p.covariance(), x)[0], 1)
        assert_allclose(found.log_likelihood, exact, rtol=tolerance / 100)
    s, t = found.statistics, expected.statistics
    assert_allclose(s.n_k, t.n_k, rtol=tolerance)
    assert_allclose(s.mean, t.mean, rtol=tolerance, atol=tolerance)
    for own, other in zip(s.scatter, t.scatter, strict=True) if s.trace is None else zip(s.trace, t.trace, strict=True):
        assert_allclose(own, other, atol=tolerance * (1 + float(other.abs().max())))


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_fit_takes_only_the_typo_through_the_centred_formula(share, streamed, monkeypatch):
    x = holed(clusters(300, 3, 2, spread=12)[0], share)
    x[7] = 1, 2, 3e9
    rows, densities = [], Centred.densities
    monkeypatch.setattr(Centred, "densities", lambda *args: rows.append(args[1].size) or densities(*args))
    result = fit_select(np.split(x, 3) if streamed else x, 3, "EEE")
    assert set(rows) == {1}
    assert (result.labels == result.labels[7]).sum() == 1 or share
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-4)


@pytest.mark.parametrize(("value", "count", "wild"), [(175.0, 1, 1), (1e7, 3, 3), (3.0, 1, None), (1e7, 100, None)])
def test_only_a_few_huge_cells_are_wild(value, count, wild):
    x = np.random.default_rng(0).normal(1.7, 0.07, (400, 2))
    x[:count, 0] = value
    source = make_source(x, drop_wild_rows=True)
    assert ((bulk := bulk_of(source)) and bulk.wild_rows) == wild
    assert abs(float(source.transform.centre[0]) - (x[:, 0].mean() if value < 1e3 or not wild else 1.7)) < 0.05


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_typo_beside_a_discrete_column(share, monkeypatch):
    """In float32, against the fit that takes all of them through the centred formula."""
    x, labels = clusters(2000, 3, 2, spread=12)
    x = np.c_[holed(x, share), labels ^ (np.arange(len(x)) % 5 == 0)]
    x[7, :3], labels[7] = (1, 2, 3e9), 2
    options = {"models": "EEE", "column_types": {3: "nominal"}, "init": labels, "tol": 0, "max_iter": 3}
    rows, densities = [], Centred.densities
    monkeypatch.setattr(Centred, "densities", lambda *args: rows.append(args[1].size) or densities(*args))
    found = fit_select(x.astype(np.float32), **options).rows[0]["log_likelihood"]
    assert set(rows) == {1}
    monkeypatch.setattr("torchgmm.families.gaussian.missing.accumulators.bulk_of", lambda _: None)
    assert found == pytest.approx(fit_select(x.astype(np.float32), **options).rows[0]["log_likelihood"], abs=0.01)


def test_a_typo_is_not_taken_for_a_unit_in_wide_data():
    x = clusters(200, 60, 2)[0]
    x[7, 2] = 3e7
    assert not units_differ(make_source(x, drop_wild_rows=True))


def test_many_data_sets_take_a_typo_among_holes():
    x = holed(clusters(200, 3, 2, spread=12)[0], 0.1)
    x[7] = 1, 2, 3e7
    result = fit_many([x, x[::-1].copy()], 3, "EEE")[0]
    assert result.rows[0]["log_likelihood"] == pytest.approx(log_likelihood(result.best, x), abs=1e-3)
