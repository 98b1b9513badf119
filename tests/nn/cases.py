"""Mixtures with known parameters, and an oracle that shares no code with the module."""

import numpy as np
import torch
from scipy.stats import multivariate_normal

from tests.oracles import MODELS
from torchgmm import GaussianMixture

CLASSIC = MODELS
SUBSPACE = [a + b + "Qk" + d for d in ("Dk", "D") for a in ("Akj", "Ak", "A") for b in ("Bk", "B")] + ["AjBQD", "ABQD"]
NAMES = [*CLASSIC, "E", "V", *SUBSPACE]
KINDS = ["VII", "EVI", "VEE", "VVV", "AkjBkQkDk", "AjBQD"]  # one of each way to store the parts


def random_rows(n, d, seed=0):
    return torch.randn(n, d, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def blank(name, k=3, d=4):
    if len(name) == 1:
        return GaussianMixture(k, 1, name, seed=0).double()
    if name not in SUBSPACE:
        return GaussianMixture(k, d, name, seed=0).double()
    dims = [1 + j % 2 for j in range(k)] if name.endswith("Dk") else 2
    return GaussianMixture(k, d, name, dims, seed=0).double()


def shaken(gmm, size=0.5):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for step in gmm.parameters():
            step += size * torch.randn(step.shape, generator=generator, dtype=step.dtype)
    return gmm.eval()


def groups(n=300, d=4, seed=0):
    """Three correlated groups of unequal size, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, n, p=[0.5, 0.3, 0.2])
    roots = np.eye(d) + 0.3 * rng.normal(size=(3, d, d))
    return np.einsum("nij,nj->ni", roots[labels], rng.normal(size=(n, d))) + 3 * rng.normal(size=(3, d))[labels], labels


def scipy_logits(gmm, x):
    parts = zip(gmm.weights.numpy(), gmm.means.numpy(), gmm.covariances.numpy(), strict=True)
    return np.stack([np.log(w) + multivariate_normal(m, c).logpdf(np.asarray(x)) for w, m, c in parts], 1)


def multiplied_out(gmm):
    return gmm.volume[:, None, None] * (gmm.orientation * gmm.shape[:, None]) @ gmm.orientation.mT
