"""Model-based agglomeration (Fraley 1998), the start that mclust and the paper use."""

import numpy as np

MAX_ROWS = 2000
MAX_COLUMNS = 100
_PAIR_CELLS = 2**22  # numbers in the scatter matrices of the pairs that are compared at once


def agglomerate(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The n - 1 merges, as (kept row, absorbed row).

    Each raises Σ n_k log(det(W_k / n_k) + (tr W_k + α) / n_k) least, where α is the mean squared centred entry of x.
    The result depends on the columns' units.
    """
    n, d = x.shape
    size, mean = weight.copy(), x.copy()
    alpha = np.average(((x - np.average(x, 0, weight)) ** 2).mean(1), weights=weight)
    scatter, trace = np.zeros((n, d, d)), np.zeros(n)
    term = size * np.log(alpha / size)

    def merged_terms(i: int | np.ndarray, others: np.ndarray) -> np.ndarray:
        total = size[i] + size[others]
        gap = (mean[others] - mean[i]) * np.sqrt(size[i] * size[others] / total)[:, None]
        logs = np.log((trace[i] + trace[others] + np.einsum("ij,ij->i", gap, gap) + alpha) / total)
        solid = np.flatnonzero(total > d)
        if len(solid):
            own = scatter[i[solid] if isinstance(i, np.ndarray) else i]
            pooled = scatter[others[solid]] + own + gap[solid, :, None] * gap[solid, None]
            logs[solid] = np.logaddexp(logs[solid], np.linalg.slogdet(pooled)[1] - d * np.log(total[solid]))
        return total * logs

    cost = np.full((n, n), np.inf)
    pairs = np.stack(np.tril_indices(n, -1))
    for later, earlier in np.array_split(pairs, 1 + pairs.size * d * d // _PAIR_CELLS, 1):
        cost[later, earlier] = cost[earlier, later] = merged_terms(later, earlier) - term[later] - term[earlier]
    nearest = cost.argmin(1)
    lowest = cost[np.arange(n), nearest]
    alive, merges = np.ones(n, bool), np.empty((n - 1, 2), int)
    for step in range(n - 1):
        closest = int(lowest.argmin())
        i, j = merges[step] = sorted((closest, nearest[closest]))
        term[i] += term[j] + cost[i, j]
        gap, total = mean[j] - mean[i], size[i] + size[j]
        scatter[i] += scatter[j] + np.outer(gap, gap) * (size[i] * size[j] / total)
        mean[i] += gap * (size[j] / total)
        size[i], trace[i] = total, scatter[i].trace()
        alive[i] = alive[j] = False
        others = np.flatnonzero(alive)
        alive[i] = True
        cost[j] = cost[:, j] = lowest[j] = np.inf
        cost[i, others] = cost[others, i] = merged_terms(i, others) - term[i] - term[others]
        stale = np.flatnonzero(alive & ((nearest == i) | (nearest == j) | (cost[i] < lowest)))
        stale = np.append(stale, i)
        nearest[stale] = cost[stale].argmin(1)
        lowest[stale] = cost[stale, nearest[stale]]
    return merges


def cut(merges: np.ndarray, ks: list[int]) -> np.ndarray:
    """(len(ks), n) labels from 0, with k groups each."""
    n = len(merges) + 1
    labels = np.empty((len(ks), n), np.int64)
    for place, k in enumerate(ks):
        parent = np.arange(n)
        parent[merges[: n - k, 1]] = merges[: n - k, 0]
        while not np.array_equal(parent, higher := parent[parent]):
            parent = higher
        labels[place] = np.unique(parent, return_inverse=True)[1]
    return labels


def ward(x: np.ndarray) -> np.ndarray:
    """Ward's merges in the same form: far cheaper, and as good a start for a search."""
    from scipy.cluster.hierarchy import linkage

    n = len(x)
    # In float32, ties fall the same way whatever the data's unit was.
    pairs = linkage(x.astype(np.float32), "ward")[:, :2].astype(int)
    stand_in = list(range(n))
    for first, _ in pairs.tolist():
        stand_in.append(stand_in[first])
    return np.array(stand_in)[pairs]
