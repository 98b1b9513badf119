"""A few rows that stand in for a large table in a bootstrap.

Each counts as many rows as it stands for, and a resample still draws all n. So the refits vary as much as those of the
whole table would, at the cost of the few: one bag of Kleiner, Talwalkar, Sarkar and Jordan's little bootstraps (2014).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from torchgmm.assess.rows import generator
from torchgmm.data.sampling import Pool
from torchgmm.data.source import Source


class StandIns(NamedTuple):
    source: Source  # their weights sum to about the table's
    positions: np.ndarray  # in the table
    stands_for: np.ndarray  # so many of the table's rows, which is one over the chance of being drawn


def stand_ins(
    source: Source, labels: np.ndarray, log_density: np.ndarray, per_cluster: int, seed: int
) -> StandIns | None:
    """A sample of each cluster that has more than `per_cluster` rows, and all rows of the others; or None for all.

    Rows that move the estimates more are likelier to be drawn: heavy ones, and those of low density, such as the few
    outliers that can make most of a variance's error.
    """
    weight, chance = source.row_weights().cpu().numpy(), np.zeros(len(labels))
    for members in (np.flatnonzero((labels == cluster) & (weight > 0)) for cluster in np.unique(labels)):
        if (excess := len(members) / per_cluster) <= 1:
            chance[members] = 1.0
            continue
        surprise = np.median(log_density[members]) - log_density[members]  # for a Gaussian, about half of distance²
        influence = weight[members] * np.fmin(np.fmax(1 + surprise, 1), excess)
        chance[members] = np.minimum(influence / influence.mean() / excess, 1.0)
    if chance.sum() > (weight > 0).sum() / 2:
        return None  # too little is saved to pay for the sample's error
    rng = generator(seed).spawn(2)[1]  # apart from the resamples and their restarts
    positions = np.flatnonzero(rng.random(len(chance)) < chance)
    assert source.reader.indexed is not None
    rows, stands_for = source.reader.indexed.take(positions)[0], 1 / chance[positions]
    pool = Pool.of((rows, torch.from_numpy(weight[positions] * stands_for)), rng.permutation(len(positions)))
    few = replace(source, reader=pool.table, pool=pool, n_rows=len(rows), weight_scale=1.0, keeps_copy=True)
    return StandIns(few, positions, stands_for)
