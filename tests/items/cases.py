"""Simulated tables with discrete columns, and their likelihoods computed without the package."""

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, multivariate_t

TYPES = {"plan": "nominal", "member": "nominal", "rating": "ordinal"}


def likert(n=400, seed=0):
    """Three classes on eight items with five levels."""
    rng = np.random.default_rng(seed)
    labels, means = rng.choice(3, n, p=[0.5, 0.3, 0.2]), np.array([[1] * 8, [-0.8] * 8, [1] * 4 + [-0.8] * 4])
    return np.digitize(means[labels] + rng.normal(size=(n, 8)), [-1.6, -0.8, 0, 0.9]) + 1, labels


def one_scale(n=400, items=6, seed=0):
    rng = np.random.default_rng(seed)
    trait = rng.normal(size=n)
    return (3.3 + 0.7 * trait[:, None] + 0.7 * rng.normal(size=(n, items))).round().clip(1, 5), trait


def customers(n=300, seed=0, holes=0.0):
    """Two clusters, on two positive measurements, text, a boolean and a rating."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(n) < 0.4).astype(int)
    frame = pd.DataFrame(
        {
            "age": rng.normal(40 + 12 * labels, 5),
            "plan": np.array(["basic", "plus", "pro"])[rng.binomial(2, 0.2 + 0.6 * labels)],
            "spend": rng.lognormal(3 + 0.5 * labels, 0.25),
            "member": rng.random(n) < 0.15 + 0.7 * labels,
            "rating": 1 + rng.binomial(3, 0.3 + 0.4 * labels),
        }
    )
    return (frame.mask(rng.random(frame.shape) < holes) if holes else frame), labels


def log_joint(gmm, frame):
    """(n, K) from the module's reported parameters, row by row."""
    joint = np.tile(np.log(gmm.weights.numpy()), (len(frame), 1))
    measured = frame[gmm.continuous_columns].astype(float)
    for name, table in gmm.probabilities.items():
        cells = frame[name]
        if name in measured:  # a pile
            cells = cells.where(cells.isna() | (cells == table.columns[1]), "other")
            measured[name] = measured[name].mask(cells == table.columns[1])
        logs = np.log(table)
        joint += [np.zeros(len(table)) if pd.isna(cell) else logs.iloc[:, list(logs).index(cell)] for cell in cells]
    if gmm.continuous is None:
        return joint
    logged = np.isin(gmm.continuous_columns, gmm.log_columns)
    axes = gmm.orientation.numpy()
    scales = (axes * (gmm.volume[:, None] * gmm.shape).numpy()[:, None]) @ axes.transpose(0, 2, 1)
    for row, values in zip(joint, measured.to_numpy(), strict=True):
        if (seen := ~np.isnan(values)).any():
            values = np.log(values, where=logged, out=values.copy())
            row -= values[seen & logged].sum()
            for k, (mean, scale) in enumerate(zip(gmm.locations.numpy(), scales, strict=True)):
                shape = mean[seen], scale[seen][:, seen]
                dof = float(gmm.dof)
                row[k] += (multivariate_normal(*shape) if dof == np.inf else multivariate_t(*shape, dof)).logpdf(
                    values[seen]
                )
    return joint


def log_likelihood(gmm, frame):
    return logsumexp(log_joint(gmm, frame), 1).sum()
