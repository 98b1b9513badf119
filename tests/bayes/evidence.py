"""The log evidence from the prior's recipe in docs/priors.md. No density, chart or Jacobian of the product is used."""

import numpy as np
from scipy.linalg import fractional_matrix_power
from scipy.special import gammaln, log_ndtr, logsumexp
from scipy.stats import special_ortho_group

RATE, MEAN_SD, LOG_SHAPE_VARIANCE = 0.05, 2.0, np.pi**2 / 6


def simulate(model, n, d, k, seed, distance=12.0, contrast=1.0):
    """Rows from `model`, their labels, and the true means and covariances. `contrast=0` makes all clusters round."""
    rng = np.random.default_rng(seed)
    own = {"I": 0, "E": 0, "V": 1}
    means = distance / 2**0.5 * np.eye(k, d) @ (special_ortho_group.rvs(d, random_state=rng) if d > 1 else np.eye(1))
    turns = [special_ortho_group.rvs(d, random_state=rng) if model[2] != "I" else np.eye(d) for _ in range(k)]
    covariances = []
    for c in range(k):
        volume = np.exp(own[model[0]] * contrast * (1.0 * c - k / 2))
        lengths = np.linspace(1, -1, d) * contrast * (model[1] != "I") * (1 + own[model[1]] * (0.7 * c - 0.3))
        axes = turns[c * own[model[2]]]
        covariances.append(volume * axes * np.exp(np.roll(lengths, c * own[model[1]])) @ axes.T)
    labels = rng.integers(k, size=n)
    noise = np.linalg.cholesky(covariances)[labels] @ rng.standard_normal((n, d, 1))
    return means[labels] + noise[..., 0], labels, means, np.array(covariances)


def covariance_scale(x):
    """S, for columns with no ties."""
    gaps = np.diff(np.sort(x, 0), axis=0)
    ordinary = np.sort(gaps, 0)[::-1][min(20, len(gaps) // 4) :].sum(0)
    closed = np.r_[np.zeros_like(x[:1]), np.minimum(gaps, ordinary).cumsum(0)]
    return np.minimum(x.var(0), 2 * closed.var(0))


def _exponential(normal):
    return -log_ndtr(normal)


def correlated_root(x):
    """R^(-g/2), so that S* = S^½ R^g S^½."""
    n, d = x.shape
    return fractional_matrix_power(np.corrcoef(x.T).reshape(d, d), -max(1 - 2 * d / n, 0) / 2)


def precisions(model, spread, turn, base):
    """(m, K, d, d) draws from the prior, as a function of standard Normal `base` (m, K + 1, d + 2, d + 1)."""
    k, d = base.shape[1] - 1, len(spread)
    volume, shape, orientation = (base[:, : k if rule == "V" else 1] for rule in model)
    if model[1] == "I":
        inverse = np.eye(d)[None, None]
    elif model[2] == "I":
        inverse = np.eye(d) * (_exponential(shape[..., d, :d]) / spread)[..., None]
    elif model[1] == model[2]:
        normal = shape[..., :d, :]
        root = np.where(shape[..., -1:, 1:2] > 0, normal, turn @ normal) / np.sqrt(spread)[:, None]
        inverse = root @ root.swapaxes(-1, -2)
    else:
        common = np.sqrt(LOG_SHAPE_VARIANCE + np.log(spread).var()) * base[:, k:, d, :d]
        logs = common + np.sqrt(LOG_SHAPE_VARIANCE) * shape[..., d, :d]
        q, r = np.linalg.qr(orientation[..., :d, :d])
        uniform = q * np.sign(r.diagonal(0, -2, -1))[..., None, :]
        left, _, right = np.linalg.svd(np.sqrt(spread)[:, None] * uniform * np.exp(logs.mean(1))[:, None, None])
        axes = left @ right
        inverse = axes * np.exp(logs.mean(-1, keepdims=True) - logs)[..., None, :] @ axes.swapaxes(-1, -2)
    inverse = inverse / np.linalg.det(inverse)[..., None, None] ** (1 / d)
    trace = inverse.diagonal(0, -2, -1) @ spread
    volumes = (
        RATE * (trace if model[0] == "V" else trace.mean(1, keepdims=True)) / (d * _exponential(volume[..., -1, 0]))
    )
    return np.broadcast_to(inverse / volumes[..., None, None], (len(base), k, d, d))


def separated_evidence(model, x, labels, particles=1000, moves=25, seed=0):
    """For clusters so far apart that the labels are sure: weights and means are integrated exactly, and covariances
    by tempered sequential Monte Carlo from draws of the prior."""
    rng, spread, (n, d) = np.random.default_rng(seed), x.var(0), x.shape
    groups = [x[labels == c] - x.mean(0) for c in range(labels.max() + 1)]
    k, sizes, centres = len(groups), np.array([len(g) for g in groups]), np.array([g.mean(0) for g in groups])
    scatters = np.array([np.cov(g.T, ddof=0).reshape(d, d) * len(g) for g in groups])

    scale, turn = covariance_scale(x), correlated_root(x)

    def log_likelihood(base):
        precision = precisions(model, scale, turn, base)
        total = np.linalg.inv(precision) / sizes[:, None, None] + MEAN_SD**2 * np.diag(spread)
        squares = (precision * scatters).sum((2, 3)) + (
            centres * np.linalg.solve(total, centres[..., None])[..., 0]
        ).sum(2)
        logs = (sizes - 1) * np.linalg.slogdet(precision)[1] - np.linalg.slogdet(total)[1] - d * np.log(sizes)
        return (logs - squares).sum(1) / 2 - n * d / 2 * np.log(2 * np.pi)

    evidence = gammaln(k + 1) + gammaln(k) + gammaln(sizes + 1).sum() - gammaln(n + k)
    base = rng.standard_normal((particles, k + 1, d + 2, d + 1))
    values, heat, reach = log_likelihood(base), 0.0, 0.7
    while heat < 1:
        step = 1 - heat
        while 2 * logsumexp(step * values) - logsumexp(2 * step * values) < np.log(0.6 * particles):
            step *= 0.8
        evidence, heat = evidence + logsumexp(step * values) - np.log(particles), heat + step
        odds = np.exp(step * values - logsumexp(step * values)).cumsum()
        kept = np.searchsorted(odds, (np.arange(particles) + rng.random()) / particles).clip(max=particles - 1)
        base, values = base[kept], values[kept]
        for _ in range(moves if heat < 1 else 0):  # Crank-Nicolson moves of a random subset, which keep the prior
            angle = (rng.random(base.shape) < 0.3) * np.minimum(reach * rng.lognormal(0, 0.5, (particles, 1, 1, 1)), 1)
            trial = np.sqrt(1 - angle**2) * base + angle * rng.standard_normal(base.shape)
            found = log_likelihood(trial)
            taken = np.log(rng.random(particles)) < heat * (found - values)
            base[taken], values[taken] = trial[taken], found[taken]
            reach *= np.exp(taken.mean() - 0.3)
    return evidence


def sampled_evidence(model, x, k, draws, seed=0, equal_weights=False):
    """For a few rows that may overlap: the plain average of the likelihood over draws of the prior."""
    rng, spread, d = np.random.default_rng(seed), x.var(0), x.shape[1]
    logs = []
    for _ in range(draws // 20_000):
        precision = precisions(
            model, covariance_scale(x), correlated_root(x), rng.standard_normal((20_000, k + 1, d + 2, d + 1))
        )
        gaps = x - x.mean(0) - MEAN_SD * np.sqrt(spread) * rng.standard_normal((20_000, k, 1, d))
        weights = 1 / k if equal_weights else rng.dirichlet(np.ones(k), 20_000)
        peaks = np.log(weights) + np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
        logs.append(np.logaddexp.reduce(peaks[..., None] - (gaps @ precision * gaps).sum(3) / 2, 1).sum(1))
    return logsumexp(logs) - np.log(np.size(logs))
