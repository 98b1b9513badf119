"""A latent class study of a questionnaire, from its file.

python examples/latent_classes.py [ANSWERS.csv [PICTURE.png]]

Every column of the file is an item. Without a file, one is simulated.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import torchgmm
from torchgmm import metrics

with TemporaryDirectory() as folder:
    file = Path(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/answers.csv")
    if len(sys.argv) == 1:
        rng = np.random.default_rng(0)
        chances = np.array(
            [[0.9, 0.8, 0.1, 0.1, 0.2, 0.1], [0.9, 0.9, 0.9, 0.8, 0.8, 0.9], [0.2, 0.1, 0.1, 0.2, 0.8, 0.8]]
        )
        answers = np.where(rng.random((800, 6)) < chances[rng.choice(3, 800, p=[0.5, 0.3, 0.2])], "yes", "no")
        answers[rng.random(answers.shape) < 0.03] = ""
        pd.DataFrame(answers, columns=["votes", "news", "donates", "canvasses", "posts", "marches"]).to_csv(
            file, index=False
        )
    x = torchgmm.read_table(file).features

result = torchgmm.fit_select(x, range(1, 6), "LCA")
print(result, end="\n\n")
print(metrics.fit_table(result, x).round(2).to_string(index=False), end="\n\n")
print(pd.concat(result.best.probabilities, axis=1).T.round(2), end="\n\n")
print(metrics.goodness_of_fit(result, x))
print(metrics.bivariate_residuals(result, x).head(3).round(3).to_string(index=False))

if len(sys.argv) > 2:
    torchgmm.plot.item_profiles(result).figure.savefig(sys.argv[2])
