"""Agreement between clusters and known classes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchgmm.data.labels import label_codes
from torchgmm.data.reader import TableReader
from torchgmm.data.weights import WeightSums, check_weight_type, check_weights
from torchgmm.request import one_of

if TYPE_CHECKING:
    import pandas as pd


MATCHINGS = ("majority", "one-to-one")


def confusion(labels: Any, truth: Any, *, sample_weight: Any = None, weight_type: str = "auto") -> "pd.DataFrame":
    """The number of rows in each cluster and class.

    Args:
        labels: (n,) each row's cluster.
        truth: (n,) each row's class: numbers, text or any values that can be sorted.
        sample_weight: (n,) row weights, as in `fit_select`.
        weight_type: As in `fit_select`. Sampling weights are scaled to sum to their effective n, as `result.sizes` are.

    Returns:
        A DataFrame of counts, with clusters down and classes across.

    Example:
        >>> from torchgmm import metrics
        >>> metrics.confusion([0, 0, 1, 1], ["a", "a", "a", "b"]).to_numpy().tolist()
        [[2, 0], [1, 1]]
    """
    import pandas as pd

    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"labels has shape {tuple(np.shape(labels))}. Give one cluster for each row, as predict does.")
    (cluster, clusters), (known, classes) = (label_codes(values, len(labels)) for values in (labels, truth))
    check_weight_type(weight_type)
    frequency = None
    if (weight := TableReader(cluster, sample_weight).weights) is not None:
        check_weights(weight)
        frequency = weight.numpy(force=True) * WeightSums.of(weight).scale(weight_type)
    counts = np.bincount((cluster * len(classes) + known).numpy(), frequency, len(clusters) * len(classes))
    if not counts.any():
        raise ValueError("sample_weight is 0 for every row. Give some row a positive weight.")
    return pd.DataFrame(
        counts.reshape(len(clusters), -1), pd.Index(clusters, name="cluster"), pd.Index(classes, name="class")
    )


def mismatch(labels: Any, truth: Any, matching: str = "majority", *, sample_weight: Any = None) -> float:
    """The percentage of rows whose cluster is matched to another class than their own.

    Args:
        labels: (n,) each row's cluster.
        truth: (n,) each row's class: numbers, text or any values that can be sorted.
        matching: "majority" gives each cluster its commonest class, so splitting a class costs nothing. "one-to-one"
            gives each class at most one cluster, in the best way, and counts the rows of unmatched clusters as wrong.
        sample_weight: (n,) row weights, as in `fit_select`.

    Returns:
        A number from 0 to 100.

    Example:
        >>> from torchgmm import metrics
        >>> metrics.mismatch([0, 0, 1, 2], ["a", "a", "b", "b"])
        0.0
        >>> metrics.mismatch([0, 0, 1, 2], ["a", "a", "b", "b"], "one-to-one")
        25.0
    """
    from scipy.optimize import linear_sum_assignment

    matching = one_of("matching", matching, MATCHINGS)
    counts = confusion(labels, truth, sample_weight=sample_weight).to_numpy()
    wrong = counts.copy()
    if matching == "majority":
        wrong[np.arange(len(counts)), counts.argmax(1)] = 0
    else:
        wrong[linear_sum_assignment(counts, maximize=True)] = 0
    return float(100 * wrong.sum() / counts.sum())


def ari(labels: Any, truth: Any, *, sample_weight: Any = None, weight_type: str = "auto") -> float:
    """The adjusted Rand index between clusters and classes.

    Args:
        labels: (n,) each row's cluster.
        truth: (n,) each row's class: numbers, text or any values that can be sorted.
        sample_weight: (n,) row weights, as in `fit_select`.
        weight_type: As in `fit_select`. Sampling weights are scaled to sum to their effective n, as `result.sizes` are.

    Returns:
        1 for the same partition, and 0 on average for a random one.

    Example:
        >>> from torchgmm import metrics
        >>> metrics.ari([1, 1, 0, 0], ["a", "a", "b", "b"])
        1.0
    """
    counts = confusion(labels, truth, sample_weight=sample_weight, weight_type=weight_type).to_numpy()
    if ((counts > 0).sum(0) <= 1).all() and ((counts > 0).sum(1) <= 1).all():
        return 1.0
    # Pairs of rows in the same cluster and class, the same cluster, the same class, and in all.
    sizes = counts, counts.sum(1), counts.sum(0), counts.sum()
    both, clusters, classes, pairs = (float(np.sum(size * (size - 1.0))) for size in sizes)
    chance = clusters * classes / pairs
    return (both - chance) / ((clusters + classes) / 2 - chance)
