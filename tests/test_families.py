"""The contract of `Family`, held over the Gaussian and over a Poisson family that the package has never seen."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from scipy.stats import poisson
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.testing import assert_close

from torchgmm import fit_select
from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, ModelSpec
from torchgmm.data.prepare import make_source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.e_step import e_step
from torchgmm.families.base import Family, OwnModel
from torchgmm.families.gaussian.family import Gaussian


class Rates(NamedTuple):
    weight: Tensor  # (C,)
    rate: Tensor  # (C, d)


class Counts(NamedTuple):
    n_k: Tensor  # (C,)
    total: Tensor  # (C, d)


class Poisson(Family):
    """Counts that are independent within a cluster."""

    def n_parameters(self, spec, d):
        return spec.k * d

    def log_prob(self, parameters, x):
        return x @ parameters.rate.log().T - parameters.rate.sum(1) - (x + 1).lgamma().sum(1, keepdim=True)

    def accumulate(self, x, responsibilities):
        return Counts(responsibilities.sum(1), responsibilities @ x)

    def m_step(self, layout, statistics, weight, previous):
        return Rates(weight, (statistics.total / statistics.n_k[:, None]).clamp_min(1e-12))

    def split(self, source, statistics, direction):
        column = statistics.total.argsort(1, descending=True).gather(1, direction[:, None] % source.d)
        half = statistics.total / 2
        shift = half * torch.zeros_like(half).scatter(1, column, 0.3)
        return Counts(statistics.n_k / 2, half + shift), Counts(statistics.n_k / 2, half - shift)

    def sample(self, parameters, components, seed):
        return torch.poisson(parameters.rate[components], torch.Generator().manual_seed(seed))


RATES = np.array([[1.0, 12, 4], [9, 2, 4], [10, 14, 20]])


def counts(n=600, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    return rng.poisson(RATES[labels]).astype(float), labels


def log_densities(weights, rates, x):
    return logsumexp(np.log(weights) + poisson.logpmf(x[:, None], rates).sum(2), 1)


@pytest.mark.parametrize(("n", "seed"), [(600, 0), (600, 1), (30_000, 2)])
def test_a_new_family_is_searched_selected_and_scored(n, seed):
    x, labels = counts(n, seed)
    result = fit_select(x, range(1, 6), Poisson())
    best, row = result.best, result.rows[0]
    assert (best.model, best.n_components, row["n_parameters"]) == ("Poisson", 3, 11)
    assert adjusted_rand_score(labels, result.labels) > 0.95
    assert_allclose(best.rate, RATES, rtol=0.2)
    wanted = log_densities(best.weight.numpy(), best.rate.numpy(), x)
    assert_allclose(best.log_prob(x), wanted)
    assert row["bic"] == pytest.approx(11 * np.log(n) - 2 * wanted.sum())
    assert result["Poisson", 2].n_components == 2 and "Poisson with K = 3" in result.summary()
    assert_allclose(best.sample(20_000, seed=0)[0].mean(0), x.mean(0), rtol=0.03)


def test_a_generic_optimiser_finds_nothing_higher():
    x, _ = counts(300)

    def loss(v):
        return -log_densities(np.exp(log_softmax(v[:3])), np.exp(v[3:]).reshape(3, 3), x).sum()

    wanted = -minimize(loss, np.r_[0, 0, 0, np.log(RATES).ravel()]).fun
    assert fit_select(x, 3, Poisson()).rows[0]["log_likelihood"] == pytest.approx(wanted, abs=1e-3)


def test_weights_streams_frames_and_other_starts_come_with_it():
    x, labels = counts(200)
    times = 1 + np.arange(200) % 3
    wanted = fit_select(x.repeat(times, 0), 3, Poisson(), tol=1e-9).rows[0]["bic"]
    frame = pd.DataFrame(x, columns=list("abc"))
    for rows, options in [
        (frame, {"sample_weight": times, "init": labels}),
        (np.array_split(x.repeat(times, 0), 4), {"init": "kmeans++"}),
    ]:
        assert fit_select(rows, 3, Poisson(), tol=1e-9, **options).rows[0]["bic"] == pytest.approx(wanted, abs=1e-5)
    best = fit_select(frame, 3, Poisson(), "cem", equal_weights=True).best
    assert_allclose(best.weight, 1 / 3)
    assert (best.predict(frame[["c", "a", "b"]]) == best.predict(x)).all()


@pytest.mark.parametrize(
    "option", [{"method": "map"}, {"standardize": True}, {"reduce": 2}, {"dims": 2}, {"reg_covar": 0.1}]
)
def test_what_only_gaussians_have_is_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}.*Gaussian"):
        fit_select(counts()[0], 2, Poisson(), **option)


def test_missing_cells_and_saving_are_refused(tmp_path):
    x, _ = counts(60)
    with pytest.raises(ValueError, match="state_dict"):
        fit_select(x, 2, Poisson()).save(tmp_path / "result")
    x[3, 1] = np.nan
    with pytest.raises(ValueError, match="missing cells"):
        fit_select(x, 2, Poisson())


@pytest.fixture(params=["Poisson", "VVV", "VEE", "EVE", "EEV"])
def case(request):
    """A family, its source and layout, and the statistics of soft, random memberships."""
    family = Poisson() if request.param == "Poisson" else Gaussian()
    source = make_source(counts(90)[0], raw=True)
    layout = Layout([ModelSpec(MODELS.get(request.param) or OwnModel.of(family), 3)], source.device)
    memberships = torch.randn(3, 90, generator=torch.Generator().manual_seed(0), dtype=torch.float64).mul(3).softmax(0)
    return family, source, layout, memberships


def test_statistics_merge_as_their_rows_would(case):
    family, source, _, memberships = case
    x = source.rows().x
    parts = family.accumulate(x[:37], memberships[:, :37]), family.accumulate(x[37:], memberships[:, 37:])
    assert_close(family.merge(*parts), family.accumulate(x, memberships))


@pytest.mark.parametrize("direction", [0, 1, -1])
def test_merging_undoes_a_split(case, direction):
    family, source, _, memberships = case
    whole = family.accumulate(source.rows().x, memberships)
    first, second = family.split(source, whole, torch.full((3,), direction))
    assert_close(family.merge(first, second), whole)
    assert not torch.allclose(first[1], second[1])


def test_the_e_step_is_its_definition_and_em_never_falls(case):
    family, source, layout, memberships = case
    x, parameters, last = source.rows().x, None, -np.inf
    statistics = family.accumulate(x, memberships)
    for _ in range(8):
        parameters = family.m_step(layout, statistics, statistics.n_k / 90, parameters)
        [result] = e_step(source, family, [EStepInput(layout, parameters)])
        joint = family.log_prob(parameters, x) + parameters.weight.log()
        assert_close(result.log_likelihood[0], joint.logsumexp(1).sum())
        assert_close(result.statistics, family.accumulate(x, joint.softmax(1).T))
        assert result.log_likelihood[0] >= last
        statistics, last = result.statistics, result.log_likelihood[0]


def test_samples_give_back_their_parameters(case):
    family, source, layout, memberships = case
    statistics = family.accumulate(source.rows().x, memberships)
    parameters = family.finished(layout, family.m_step(layout, statistics, statistics.n_k / 90, None))
    components = torch.arange(3).repeat(20_000)
    rows = family.sample(parameters, components, 0)
    # The score has mean zero, so no other component explains a component's own rows as well.
    means = torch.stack([family.log_prob(parameters, rows[components == c]).mean(0) for c in range(3)])
    assert means.argmax(1).tolist() == [0, 1, 2]
    assert torch.equal(rows, family.sample(parameters, components, 0))


def test_a_model_is_the_same_on_another_rank():
    model = OwnModel.of(Poisson())
    assert {model} == {deepcopy(model)}
