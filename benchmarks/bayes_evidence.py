"""The log evidence of overlapping clusters, by importance sampling in the variables of the prior's recipe.

It uses no density, chart or symmetry term of the product. It counts all K! modes in full, so they must be distinct.
"""

import math

import torch
from torch.distributions import Normal
from torch.func import grad, jacrev, vmap

from tests.bayes.evidence import LOG_SHAPE_VARIANCE, MEAN_SD, RATE, covariance_scale

STEPS, DRAWS = 250, 8000


def log_normal(z, variance):
    return Normal(0.0, variance**0.5, validate_args=False).log_prob(z).sum()


def polar(y):
    """By Newton's iteration, which has second derivatives."""
    y = y / y.norm() * len(y) ** 0.5
    for _ in range(8):
        y = (y + y.inverse().T) / 2
    return y


def log_joint_and_start(x, mixture):
    """For EEI, VEI, EVI, VVI, EVE and VVE. The uniform rotation has Cayley coordinates about the mixture's own."""
    k, d, rotated = mixture.n_components, x.shape[1], mixture.model[2] == "E"
    scale, eye = torch.tensor(covariance_scale(x.numpy())), torch.eye(d, dtype=x.dtype)
    log_volume = mixture.volume.log()[: k if mixture.model[0] == "V" else 1]
    log_shape = mixture.shape.log()[: k if mixture.model[1] == "V" else 1]
    start = [mixture.weights.log()[1:] - mixture.weights[0].log(), mixture.means, log_volume]
    if rotated:
        common, (rows, columns) = log_shape.mean(0), torch.tril_indices(d, d, -1)
        planes = eye[rows, :, None] * eye[columns, None]
        base = polar(scale.rsqrt()[:, None] * mixture.orientation[0] * common.exp())
        start += [log_shape - common, common, x.new_zeros(len(planes))]
    else:
        start += [scale.log() - scale.log().mean() - log_shape]

    def log_joint(flat):
        parts = flat.split([part.numel() for part in start])
        logits, means, log_volume, own, *rest = (a.view(b.shape) for a, b in zip(parts, start, strict=True))
        log_weights = torch.cat([logits.new_zeros(1), logits]).log_softmax(0)
        total = math.lgamma(k + 1) + math.lgamma(k) + log_weights.sum()
        total = total + log_normal(means - x.mean(0), MEAN_SD**2 * x.var(0, correction=0))
        logs = rest[0] + own if rotated else scale.log() - own
        logs, axes = logs - logs.mean(1, keepdim=True), eye
        if rotated:
            total = total + log_normal(own, LOG_SHAPE_VARIANCE)
            total = total + log_normal(rest[0], LOG_SHAPE_VARIANCE + scale.log().var(correction=0))
            skew = (rest[1][:, None, None] * (planes - planes.mT)).sum(0) / 2
            haar = -(d - 1) * torch.linalg.cholesky(eye - skew @ skew).diagonal().log().sum()
            unsigned_axes = sum(j / 2 * math.log(math.pi) - math.lgamma(j / 2) for j in range(1, d + 1))
            total = total + haar - unsigned_axes + math.lgamma(d + 1)
            uniform = base @ (eye + skew) @ (eye - skew).inverse()
            axes = polar(scale.sqrt()[:, None] * uniform * logs.mean(0).exp())
        else:
            total = total + (own - own.exp()).sum()
        trace = (scale @ axes.square() * (-logs).exp()).sum(1)
        log_u = (RATE / d * (trace if len(log_volume) > 1 else trace.mean())).log() - log_volume
        sd = ((logs + log_volume[:, None]) / 2).exp()
        each = Normal(means @ axes, sd, validate_args=False).log_prob((x @ axes)[:, None]).sum(2)
        return total + (log_u - log_u.exp()).sum() + (log_weights + each).logsumexp(1).sum()

    return log_joint, torch.cat([part.flatten() for part in start])


def estimate(x, mixture):
    """The ELBO of a full-rank Normal proposal, and the log evidence by importance sampling from it."""
    log_joint, start = log_joint_and_start(x, mixture.requires_grad_(False))
    values, vectors = torch.linalg.eigh(-jacrev(grad(log_joint))(start))
    root, rng = vectors * values.abs().clamp_min(0.3).rsqrt(), torch.Generator().manual_seed(0)
    loc, factor = torch.zeros_like(start).requires_grad_(), torch.zeros_like(root).requires_grad_()

    def log_weights(draws):
        lower = factor.tril(-1) + factor.diagonal().exp().diag()
        u = loc + torch.randn(draws, len(loc), generator=rng, dtype=loc.dtype) @ lower.T
        proposal = torch.distributions.MultivariateNormal(loc.detach(), scale_tril=lower.detach())
        return vmap(log_joint)(start + u @ root.T) + root.slogdet()[1] - proposal.log_prob(u)

    optimiser = torch.optim.Adam([{"params": loc, "lr": 0.05}, {"params": factor, "lr": 0.01}])
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.02, STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        (-log_weights(16).mean()).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        weights = torch.cat([log_weights(200) for _ in range(DRAWS // 200)])
    return float(weights.mean()), float(weights.logsumexp(0) - math.log(DRAWS))
