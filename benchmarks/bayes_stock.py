"""One VVV cell the stock way, with MixtureSameFamily, AutoNormal and Adam, under torchgmm's default prior."""

import math
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value

RATE, MEAN_SD = 0.05, 2.0


def _lower(d):
    return torch.ones(d, d, dtype=torch.bool).tril()


def model(z, k, scales):
    """For z-scores. The precision has a Wishart's direction, about either of `scales`, and an exponential trace."""
    d = z.shape[1]
    weights = pyro.sample("weights", dist.Dirichlet(z.new_ones(k)))
    means = pyro.sample("means", dist.Normal(z.new_zeros(k, d), MEAN_SD).to_event(2))
    free = pyro.sample("free", dist.Normal(z.new_zeros(k, d * (d + 1) // 2), 1.0).mask(False).to_event(2))
    lower = z.new_zeros(k, d, d).masked_scatter(_lower(d), free)
    factor = dist.transforms.LowerCholeskyTransform()(lower)
    precision, trace = factor @ factor.mT, factor.square().sum((1, 2))
    traces = (scales[:, None] * precision).sum((2, 3))
    directions = -(d * d + d) / 2 * traces.log() + (d + 1) / 2 * scales.logdet()[:, None]
    constant = math.lgamma((d * d + d) / 2) - torch.mvlgamma(z.new_tensor((d + 1) / 2), d) - math.log(2)
    density = (
        directions.logsumexp(0) + constant + trace.log() + dist.Exponential(z.new_tensor(RATE / d)).log_prob(trace)
    )
    jacobian = d * math.log(2) + factor.diagonal(0, 1, 2).log() @ torch.arange(d + 1, 1, -1, dtype=z.dtype)
    pyro.factor("covariances", (density + jacobian).sum())
    mixture = dist.MixtureSameFamily(
        dist.Categorical(weights), dist.MultivariateNormal(means, precision_matrix=precision)
    )
    with pyro.plate("rows", len(z)):
        pyro.sample("x", mixture, obs=z)


def fit(x, start, seconds, rate, draws):
    """The ELBO after `seconds` of SVI from the mixture `start`, with the K! of its labels, and the steps taken."""
    centre, sd, k = x.mean(0), x.std(0, correction=0), start.n_components
    z, factor = (x - centre) / sd, torch.linalg.cholesky(torch.linalg.inv(start.covariances / sd / sd[:, None]))
    free = dist.transforms.LowerCholeskyTransform().inv(factor)[:, _lower(x.shape[1])]
    values = {"weights": start.weights, "means": (start.means - centre) / sd, "free": free}
    spectrum, axes = torch.linalg.eigh(z.T.corrcoef())
    scales = torch.stack([axes * spectrum**power @ axes.T for power in (0, 1 - 2 * len(axes) / len(z))])
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        guide = AutoNormal(model, init_loc_fn=init_to_value(values=values), init_scale=len(x) ** -0.5)
        optimiser, steps = pyro.optim.ClippedAdam({"lr": rate}), 0
        svi = SVI(model, guide, optimiser, Trace_ELBO(max_plate_nesting=1))
        svi.step(z, k, scales)  # loads torch's optimisers, which is not timed
        started = time.perf_counter()
        while (used := (time.perf_counter() - started) / seconds) < 1:
            for own in optimiser.optim_objs.values():
                own.param_groups[0]["lr"] = rate * 0.03**used
            svi.step(z, k, scales)
            steps += 1
        losses = torch.tensor([svi.evaluate_loss(z, k, scales) for _ in range(draws)], dtype=torch.float64)
    elbo = -losses.mean() + math.lgamma(k + 1) - len(x) * sd.log().sum()
    return float(elbo), float(losses.std() / draws**0.5), steps
