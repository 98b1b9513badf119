"""A customer segmentation from the raw file, and how often each segment leaves.

python examples/customers.py [CUSTOMERS.csv]

The file has a column "churn", which is not fitted. Without a file, one is simulated.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import torchgmm

with TemporaryDirectory() as folder:
    file = Path(sys.argv[1] if len(sys.argv) > 1 else f"{folder}/customers.csv")
    if len(sys.argv) == 1:
        rng = np.random.default_rng(0)
        loyal = rng.random(500) < 0.6
        columns = {
            "customer_id": [f"C{number:04}" for number in range(500)],
            "months": rng.normal(20 + 20 * loyal, 6).round(),
            "extras": (rng.normal(25 + 10 * loyal, 5) * (rng.random(500) < 0.4 + 0.4 * loyal)).round(2),
            "contract": np.array(["monthly", "one year", "two years"])[rng.binomial(2, 0.15 + 0.6 * loyal)],
            "autopay": np.where(rng.random(500) < 0.2 + 0.6 * loyal, "yes", "no"),
            "rating": 1 + rng.binomial(4, 0.4 + 0.3 * loyal),
            "churn": np.where(rng.random(500) < 0.45 - 0.35 * loyal, "yes", "no"),
        }
        pd.DataFrame(columns).to_csv(file, index=False)
    table = torchgmm.read_table(file, labels="churn")

result = torchgmm.fit_select(table.features, range(1, 5))
segments = result.best
print(result, end="\n\n")
print(pd.DataFrame(segments.means.numpy(), columns=segments.continuous_columns).T.round(1), end="\n\n")
print(pd.concat(segments.probabilities, axis=1).T.round(2), end="\n\n")
print(pd.crosstab(result.labels, table.labels, rownames=["segment"], normalize="index").round(2))
