"""k-means is a mixture: equal spheres, equal weights and hard assignments. The data is scikit-learn's iris.

python examples/kmeans.py
"""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris

import torchgmm
from torchgmm.metrics import ari

x, species = load_iris(return_X_y=True)
start = np.random.default_rng(0).integers(3, size=len(x))
centres = np.array([x[start == cluster].mean(0) for cluster in range(3)])

lloyd = KMeans(3, init=centres, n_init=1, tol=0).fit(x)
ours = torchgmm.fit_select(x, models="EII", method="cem", equal_weights=True, init=start)
print(f"From the same start, the ARI with scikit-learn's k-means is {ari(ours.labels, lloyd.labels_):.3f}.\n")

print("Dropping its assumptions one at a time:")
for name, options in {
    "k-means": {"models": "EII", "method": "cem", "equal_weights": True},
    "soft assignments": {"models": "EII", "equal_weights": True},
    "free weights": {"models": "EII"},
    "any of the 14 shapes": {},
}.items():
    result = torchgmm.fit_select(x, 3, **options)
    print(f"{name:21} {result.best.model}  BIC {result.rows[0]['bic']:6.1f}  ARI {ari(result.labels, species):.3f}")
