"""The log joint density: its gradient, its normalisation, and the ELBO against the evidence."""

import math

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import special_ortho_group

import torchgmm
from tests.bayes.evidence import sampled_evidence, separated_evidence, simulate
from tests.oracles import MODELS, clusters, log_joint
from torchgmm.bayes.density import log_axes_density
from torchgmm.bayes.target import Target
from torchgmm.core.layout import Layout
from torchgmm.core.tensors import each
from torchgmm.data.prepare import make_source

X, LABELS = clusters(50, 3, 2, spread=3)


def parameterised(model, x, weight=None):
    mixture = torchgmm.GaussianMixture.from_labels(X, LABELS, model)
    target = Target.of(make_source(x, sample_weight=weight), torchgmm.Prior(), [mixture.fit_spec])
    origin = each(torch.Tensor.detach, mixture.working_parameters())
    return target, target.around(Layout([mixture.fit_spec], target.source.device), origin)


@pytest.mark.parametrize("model", MODELS)
def test_the_gradient_from_the_statistics_is_the_derivative(model):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(X.shape) < 0.1 * (model[0] == "V"), np.nan, X)
    target, parameterisation = parameterised(model, x, rng.uniform(0.5, 2, len(X)))
    assert parameterisation.width == parameterisation.layout.specs[0].n_parameters(3)

    def density(parameterisation, z):
        return sum(target.terms(parameterisation, z, integrate=True).values())

    z = torch.tensor(rng.standard_normal((1, parameterisation.width)), requires_grad=True)
    steps, many = (
        1e-5 * torch.eye(parameterisation.width, dtype=z.dtype),
        parameterisation.repeat(parameterisation.width),
    )
    differences = (density(many, z.detach() + steps) - density(many, z.detach() - steps)) / 2e-5
    torch.testing.assert_close(
        torch.autograd.grad(density(parameterisation, z), z)[0][0], differences, atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("model", ["VVI", "VEE", "VVE", "EEV"])
def test_the_likelihood_off_the_origin_is_scipys(model):
    target, parameterisation = parameterised(model, X)
    point = parameterisation(torch.tensor(np.random.default_rng(1).normal(0, 3, (1, parameterisation.width))))
    p = point.parameters()
    axes = torch.eye(3).double() if p.axes is None else p.axes
    covariances = torch.linalg.inv(axes / p.variance[:, None] @ axes.mT)
    want = logsumexp(log_joint(p.weight, p.mean, covariances, target.source.rows().x), 1).sum()
    assert float(target.log_likelihood(parameterisation.layout, point)) == pytest.approx(want, abs=1e-8)


def test_the_density_of_axes_integrates_to_one():
    axes = torch.tensor(special_ortho_group.rvs(3, 40_000, random_state=0))
    log_shape, log_spread = torch.tensor([[0.6, -0.1, -0.5], [-1.0, 1.5, 0.2]]).double()
    density = log_axes_density(axes, log_shape.expand(len(axes), -1), log_spread).exp()
    assert density.std() > 0.3
    assert float(density.mean()) == pytest.approx(1, abs=0.015)


@pytest.mark.parametrize("model", ["VII", "EVI", "EEE", "VVE", "VEV"])
def test_the_elbo_is_just_below_the_evidence(model):
    pytest.importorskip("pyro")
    x, labels, *_ = simulate(model, 60, 2, 2, seed=1)
    elbo = torchgmm.fit_select(x, models=model, method="vi", init=labels).rows[0]["elbo"]
    assert -1 < elbo - separated_evidence(model, x, labels, particles=1000, moves=15) < 0.3


@pytest.mark.parametrize(("model", "equal_weights"), [("E", False), ("V", True)])
def test_the_elbo_stays_a_bound_where_components_overlap(model, equal_weights):
    pytest.importorskip("pyro")
    x = np.random.default_rng(0).standard_normal((12, 1)) + np.arange(12)[:, None] % 2
    result = torchgmm.fit_select(x, 2, model, "vi", equal_weights=equal_weights)
    evidence = sampled_evidence(f"{model}II", x, 2, 100_000, equal_weights=equal_weights)
    assert -1.5 < result.rows[0]["elbo"] - evidence < 0.1


def test_units_do_not_handicap_the_oriented_models():
    pytest.importorskip("pyro")
    x, labels = clusters(150, 3, 2)
    costs = []
    for scale in (1, [1, 1e4, 1e-4]):
        table = torchgmm.fit_select(x * scale, models=["VVV", "VVE", "VEV"], method="vi", init=labels).table
        costs.append(table.set_index("model").eval("log_likelihood - elbo").sort_index())
    assert costs[1]["VVV"] == pytest.approx(costs[0]["VVV"], abs=0.5)
    # Uniform axes would pay half the log ratio of the variances for each pair of columns: 37 nats for each frame.
    assert (costs[1] - costs[0]).max() < math.log(1e16) / 4
