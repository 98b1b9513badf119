"""Clusters that are not ellipses: fit many Gaussians, then merge them. The data is simulated by scikit-learn.

python examples/merging.py [PICTURE.png]
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import make_moons

import torchgmm

points, moon = make_moons(600, noise=0.08, random_state=0)
x = pd.DataFrame(points, columns=["x", "y"])

result = torchgmm.fit_select(x, range(1, 13), "all")
hierarchy = torchgmm.merge_components(result.best, x)
print(result, hierarchy, sep="\n\n")
# The suggestion is a rule of thumb. Read the entropies too: here they all but vanish at two clusters.
for n_clusters in (result.best.n_components, hierarchy.suggested):
    agreement = torchgmm.metrics.ari(hierarchy.predict(x, n_clusters), moon)
    print(f"ARI of {n_clusters} clusters with the two moons: {agreement:.3f}")

if len(sys.argv) > 1:
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    torchgmm.plot.criterion(result, ax=axes[0]).set_title("Choose", loc="left")
    torchgmm.plot.clusters(result, x, ax=axes[1]).set_title("Cluster", loc="left")
    torchgmm.plot.merged(hierarchy, x, ax=axes[2]).set_title("Merge", loc="left")
    figure.savefig(sys.argv[1], dpi=90)
