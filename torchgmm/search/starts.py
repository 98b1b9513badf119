"""The fits from which a search begins: partitions of a sample's rows, as statistics."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import WIDE, ModelSpec
from torchgmm.data.source import Source
from torchgmm.data.typed import continuous_part
from torchgmm.em.batch import FitBatch, concatenate, shared_starts
from torchgmm.families.base import Family
from torchgmm.search import config, hierarchical, partitions, tree
from torchgmm.search.subsamples import first_sample_rows

INITS = ("search", "hierarchical", "kmeans++", "random")
TREE = "tree"  # what the search comes down to for many components


def from_partitions(
    source: Source, family: Family, specs: Sequence[ModelSpec], labels: Tensor, ks: list[int]
) -> FitBatch:
    """Every spec from every partition in `labels` (len(ks), rows) that has its K."""
    return shared_starts(specs, family.group_statistics(source, specs, labels, ks), ks)


def views_for(source: Source, specs: Sequence[ModelSpec]) -> list[tree.View]:
    """The coordinates in which these models' clusters may be round."""
    shaped = any(spec.model.shape != "I" and not spec.dims for spec in specs)
    unequal = source.variance.sum() ** 2 < config.UNEQUAL_SCALES * source.d * source.variance.square().sum()
    turned = any(spec.model.kind == "full" for spec in specs) and source.d <= WIDE
    wanted: dict[tree.View, bool] = {"given": True, "z-scores": shaped and bool(unequal), "sphered": turned}
    return [view for view in wanted if wanted[view]]


def tree_starts(source: Source, family: Family, specs: Sequence[ModelSpec]) -> FitBatch:
    """A cut of the tree in each view, for each K."""
    rows, ks = first_sample_rows(specs, source.d), sorted({spec.k for spec in specs})
    # Items that are mere noise would cut up the tree, so any continuous columns also get one of their own.
    parts = [part for part in dict.fromkeys([source, continuous_part(source)]) if part.d]
    views, labels = [(own, view) for own in parts for view in views_for(own, specs)], []
    for own, view in views:
        x, weight = tree.viewed(own, rows, view)
        labels += [tree.tree_of(own, k, view).partition(k, x, weight) for k in ks]
    return from_partitions(source.sample(rows), family, specs, torch.stack(labels), ks * len(views))


def single_starts(source: Source, family: Family, specs: Sequence[ModelSpec], init: str, seed: int) -> FitBatch:
    """One partition for each K, shared by all models."""
    if init == TREE and max(spec.k for spec in specs) <= config.LARGEST_CUT:
        return tree_starts(source, family, specs)
    sample = source.sample(hierarchical.MAX_ROWS if init == "hierarchical" else first_sample_rows(specs, source.d))
    x, weight = partitions.filled_rows(sample)
    ks, rng = sorted({spec.k for spec in specs}), np.random.default_rng(seed)
    if init == "hierarchical":
        labels = partitions.model_based(partitions.as_given(sample), weight, ks)
    else:
        labels = (partitions.random_rows if init == "random" else partitions.kmeans)(x, weight, ks, rng)
    return from_partitions(sample, family, specs, labels, ks)


def cheap_single_starts(source: Source, family: Family, specs: Sequence[ModelSpec], seed: int) -> FitBatch:
    """The very starts of the other `init` methods, as far as the table is small enough for them."""
    inits = ["kmeans++"]
    if source.n_rows <= 2 * first_sample_rows(specs, source.d):
        inits.append("random")
    if source.n_rows <= config.MODEL_BASED_ROWS and source.d <= WIDE:
        inits.append("hierarchical")
    return concatenate([single_starts(source, family, specs, init, seed) for init in inits])


def search_starts(sample: Source, family: Family, specs: Sequence[ModelSpec], rng: np.random.Generator) -> FitBatch:
    """Hierarchical partitions that do not depend on the columns' units, and some by k-means if they are cheap."""
    ks = sorted({spec.k for spec in specs})
    sample = sample.sample(hierarchical.MAX_ROWS)
    x, weight = partitions.filled_rows(sample)
    work = sum(spec.k for spec in specs) * (len(x) + 200) * max(sample.d / 8, 1)
    repeats = int(np.clip(config.KMEANS_WORK // work, 0, config.MOST_KMEANS_STARTS))
    wide = bool(specs[0].dims) or sample.d > WIDE
    if wide:  # z-scores and sphering would blow up the directions that hold only noise
        views, repeats = [x], max(repeats, 1)
    else:
        views = [partitions.z_scores(x), partitions.sphered(x, 0.5)]
    second = partitions.model_based if len(x) <= config.MODEL_BASED_ROWS else partitions.ward
    if sample.d == 1:
        second = partitions.quantiles
    labels = [method(view, weight, ks) for method, view in zip((partitions.ward, second), views, strict=False)]
    if repeats:
        labels.append(partitions.kmeans(views[0], weight, ks * repeats, rng))
    return from_partitions(sample, family, specs, torch.cat(labels), ks * (len(views) + repeats))
