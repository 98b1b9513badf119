from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from torchgmm.metrics import ari, confusion, mismatch

CLUSTERS, CLASSES = [0, 0, 0, 1, 1, 2, 2, 2], list("aabaabbb")


def test_confusion_and_both_matchings():
    table = confusion(CLUSTERS, CLASSES)
    assert table.to_dict("list") == {"a": [2, 2, 0], "b": [1, 0, 3]}
    assert mismatch(CLUSTERS, CLASSES) == 12.5
    assert mismatch(CLUSTERS, CLASSES, "one-to-one") == 37.5


@pytest.mark.parametrize("seed", range(5))
def test_against_brute_force_and_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    clusters, classes = rng.integers(4, size=60), rng.integers(3, size=60)
    fewest = min(np.mean(np.array(order)[clusters] != classes) for order in permutations(range(4)))
    assert mismatch(clusters, classes, "one-to-one") == pytest.approx(100 * fewest)
    assert ari(clusters, classes) == pytest.approx(adjusted_rand_score(classes, clusters))


@pytest.mark.parametrize("pair", [([0, 0], [1, 1]), ([0, 1], [1, 0]), ([0, 0, 0], [0, 1, 2]), ([0], [0])])
def test_ari_of_trivial_partitions(pair):
    assert ari(*pair) == adjusted_rand_score(*pair)


@pytest.mark.parametrize("measure", [mismatch, ari])
def test_weights_are_frequencies(measure):
    weight = np.array([3, 1, 2, 0, 1, 1, 4, 1])
    repeated = measure(np.repeat(CLUSTERS, weight), np.repeat(CLASSES, weight))
    assert measure(CLUSTERS, CLASSES, sample_weight=weight) == pytest.approx(repeated)


def test_rows_pair_by_position_whatever_holds_them():
    classes = pd.Series(CLASSES, index=range(8, 0, -1), dtype="category")
    assert mismatch(torch.tensor(CLUSTERS), classes) == mismatch(pd.Series(CLUSTERS), classes) == 12.5


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((CLUSTERS, CLASSES[1:]), {}, "one label for each row"),
        (([], []), {}, "one cluster for each row"),
        (([0, 1], ["a", None]), {}, "missing"),
        ((CLUSTERS, CLASSES, "best"), {}, "one-to-one"),
        (([0, 1], [0, 1]), {"sample_weight": [1, -1]}, "negative"),
        (([0, 1], [0, 1]), {"sample_weight": [0, 0]}, "positive weight"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        mismatch(*arguments, **options)
