"""Rows whose cluster follows a known multinomial logit."""

import numpy as np
import pandas as pd

# Log odds against the first cluster: the intercept, age, and the regions b and c against a.
ODDS = np.array([[0, 0, 0, 0], [-4.5, 0.1, 0.5, 0], [1, -0.05, 0, -1]])
CENTRES = np.array([[0, 0], [1, 0.3], [0, 1]])


def design(z):
    return np.c_[np.ones(len(z)), z["age"], z["region"] == "b", z["region"] == "c"]


def simulated(n, seed=0, spread=3.5, k=3):
    """Two measurements, the covariates, and the true clusters."""
    rng = np.random.default_rng(seed)
    z = pd.DataFrame({"age": rng.normal(40, 10, n), "region": rng.choice(list("abc"), n)})
    truth = (design(z) @ ODDS[:k].T + rng.gumbel(size=(n, k))).argmax(1)
    return spread * CENTRES[truth] + rng.normal(size=(n, 2)), z, truth


def answers(truth, seed=0):
    """Six yes/no items."""
    chances = np.array([[0.8] * 6, [0.2] * 6, [0.8, 0.2] * 3])[truth]
    return (np.random.default_rng(seed).random(chances.shape) < chances).astype(float)


def figures(mixture, name="coefficient"):
    """(K - 1, 1 + q)."""
    return mixture.coefficients[name].to_numpy().reshape(mixture.n_components - 1, -1)
