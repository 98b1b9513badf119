"""EM with two components on simulated heights, an iteration at a time.

python examples/heights.py [PICTURE.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import torchgmm

rng = np.random.default_rng(0)
heights = pd.Series(np.concatenate([rng.normal(163, 6, 1200), rng.normal(178, 6, 800)]), name="height (cm)")
guess = torchgmm.GaussianMixture.from_parameters([0.5, 0.5], [[165.0], [180.0]], [[[225.0]], [[225.0]]])

figure, axes = plt.subplots(2, 2, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
print("Simulated: 60% at 163 cm and 40% at 178 cm, both with sd 6.")
for ax, iterations in zip(axes.flat, (1, 20, 25, 50), strict=True):
    result = torchgmm.fit_select(heights, models="E", init=guess, tol=0, max_iter=iterations)
    mixture = result.best
    parts = zip(mixture.weights, mixture.means[:, 0], mixture.covariances[:, 0, 0].sqrt(), strict=True)
    described = ", ".join(f"{weight:.0%} at {mean:.1f} (sd {sd:.1f})" for weight, mean, sd in parts)
    print(f"iteration {iterations:4}: log-likelihood {result.history[-1]:.2f}, {described}")
    torchgmm.plot.density(mixture, heights, ax=ax).set_title(f"iteration {iterations}")

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1])
