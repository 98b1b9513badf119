"""Agreement between clusters and known classes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchgmm.assess.rows import checked_weights
from torchgmm.data.reader import Table
from torchgmm.em.labelled import label_codes
from torchgmm.request import one_of

if TYPE_CHECKING:
    import pandas as pd


def _coded(labels: Any, truth: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each row's code, and the sorted distinct values, for the clusters and for the classes."""
    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"labels has shape {tuple(np.shape(labels))}. Give one cluster for each row, as predict does.")
    pairs = (label_codes(values, len(labels)) for values in (labels, truth))
    return [(codes.numpy(), names) for codes, names in pairs]


def confusion(labels: Any, truth: Any, *, sample_weight: Any = None) -> "pd.DataFrame":
    """The number of rows in each cluster (down) and class (across)."""
    import pandas as pd

    (cluster, clusters), (known, classes) = _coded(labels, truth)
    weight = Table(cluster, sample_weight).weight
    frequency = None if weight is None else checked_weights(weight).double().numpy(force=True)
    counts = np.bincount(cluster * len(classes) + known, frequency, len(clusters) * len(classes))
    return pd.DataFrame(
        counts.reshape(len(clusters), -1), pd.Index(clusters, name="cluster"), pd.Index(classes, name="class")
    )


def mismatch(labels: Any, truth: Any, matching: str = "majority", *, sample_weight: Any = None) -> float:
    """The percentage of rows whose cluster is matched to another class than their own.

    "majority" gives each cluster its commonest class, so splitting a class costs nothing. "one-to-one" gives each
    class at most one cluster, in the best way, and counts the rows of spare clusters as wrong.
    """
    matching = one_of("matching", matching, ("majority", "one-to-one"))
    counts = confusion(labels, truth, sample_weight=sample_weight).to_numpy(copy=True)
    if not (total := counts.sum()):
        raise ValueError("sample_weight is 0 for every row. Give some row a positive weight.")
    if matching == "majority":
        counts[np.arange(len(counts)), counts.argmax(1)] = 0
    else:
        from scipy.optimize import linear_sum_assignment

        counts[linear_sum_assignment(counts, maximize=True)] = 0
    return float(100 * counts.sum() / total)


def ari(labels: Any, truth: Any) -> float:
    """The adjusted Rand index: 1 for the same partition, and 0 on average for a random one."""
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(*(codes for codes, _ in _coded(labels, truth))))
