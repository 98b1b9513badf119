"""Cutting a known class into the clusters that it has within it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from torchgmm.core.models import Model, ModelSpec, subspace_dims
from torchgmm.data.source import Source
from torchgmm.families.gaussian.dims import DEFAULT_DIMS
from torchgmm.families.gaussian.scoring import log_joint
from torchgmm.search.grid import fit_grid
from torchgmm.search.options import Options

MOST_COMPONENTS = 5  # for a class by default, as in mclust's MclustDA


def subclasses(
    source: Source, models: Sequence[Model], asked: list[int] | None, options: Options, x: Tensor
) -> np.ndarray:
    """The cluster of each working row in `x`, under the best mixture for `source`, which holds one class.

    Each cluster has some of the class's own rows.
    """
    distinct = len(np.unique(np.nan_to_num(source.pool.probe(source.sample_limit)), axis=0))
    by_default = range(1, max(min(MOST_COMPONENTS, int(source.n / (2 * source.d + 2))), 1) + 1)
    ks = sorted({min(k, distinct) for k in asked or by_default})
    specs = [ModelSpec(model, k, subspace_dims(model, k, source.d, DEFAULT_DIMS)) for k in ks for model in models]
    fits = fit_grid(source, specs, "search", options) if ks != [1] else []
    best = max(fits, key=partial(options.score, source), default=None)
    if best is None or (p := best.parameters) is None:
        return np.zeros(len(x), int)
    used = log_joint(p, source.sample(source.sample_limit).rows().x).argmax(1).unique()
    return log_joint(p, x.to(source.device))[:, used].argmax(1).cpu().numpy()
