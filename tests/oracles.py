"""Dense SciPy formulas and simulated data, which share no code with the product."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, special_ortho_group

MODELS = ["EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"]


def log_joint(weights, means, covariances, x):
    """(n, K). Columns are scaled first, since SciPy calls a matrix singular by its eigenvalues."""
    x, columns = np.asarray(x, float).reshape(len(x), -1), []
    for weight, mean, covariance in zip(*map(np.asarray, (weights, means, covariances)), strict=True):
        sd = np.sqrt(covariance.diagonal())
        density = multivariate_normal(cov=covariance / sd / sd[:, None]).logpdf((x - mean) / sd)
        columns.append(np.log(weight) + density - np.log(sd).sum())
    return np.stack(columns, 1)


def log_likelihood(mixture, x):
    return logsumexp(log_joint(mixture.weights, mixture.means, mixture.covariances, x), 1).sum()


def clusters(n, d, k, spread=6.0, seed=0, stretch=0.4):
    """Rows of k Gaussians with their own axes, whose means are about `spread` from the origin, and their labels."""
    rng = np.random.default_rng(seed)
    labels, x = rng.integers(k, size=n), rng.standard_normal((n, d))
    for c in range(k):
        axes = special_ortho_group.rvs(d, random_state=rng) if d > 1 else np.ones((1, 1))
        mean = rng.normal(0, spread / d**0.5, d)
        x[labels == c] = x[labels == c] * np.exp(stretch * rng.standard_normal(d)) @ axes + mean
    return x, labels
