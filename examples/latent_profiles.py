"""A latent profile analysis of simulated questionnaire scales.

python examples/latent_profiles.py [PICTURE.png]
"""

import sys

import numpy as np
import pandas as pd

import torchgmm
from torchgmm import metrics

# (variances, covariances) across profiles
MODELS = {
    "EEI": ("equal", "zero"),
    "VVI": ("varying", "zero"),
    "EEE": ("equal", "equal"),
    "VVV": ("varying", "varying"),
}

rng = np.random.default_rng(0)
profiles = np.array([[4.0, 3.9, 2.0, 3.8], [3.2, 2.6, 3.9, 2.5], [1.9, 2.0, 2.3, 2.9]])
scores = profiles[rng.choice(3, 500, p=[0.5, 0.3, 0.2])] + rng.normal(0, 0.55, (500, 4))
x = pd.DataFrame(scores, columns=["interest", "effort", "anxiety", "confidence"])

result = torchgmm.fit_select(x, range(1, 5), list(MODELS))
for model, (variances, covariances) in MODELS.items():
    print(f"\n{model}: {variances} variances, {covariances} covariances")
    print(metrics.fit_table(result, x, model).round(2).to_string(index=False))

stability = metrics.stability(result.best, x)
print(f"\n{stability}\n")
print(stability.summary().query("parameter != 'variance'").round(2).to_string(index=False))

if len(sys.argv) > 1:
    torchgmm.plot.profiles(result, standardize=False, intervals=stability).figure.savefig(sys.argv[1])
