"""Rivals to the best Gaussian mixture under a prior. EM searches, and only its few best proposals are refitted."""

from collections.abc import Sequence
from functools import partial

from torchgmm.core.criteria import OVERWHELMING
from torchgmm.core.fit_result import FitResult
from torchgmm.data.source import Source
from torchgmm.data.typed import TypedTransform
from torchgmm.search import config
from torchgmm.search.items import product_shapes
from torchgmm.search.log_columns import best_at_each_k
from torchgmm.search.options import Options
from torchgmm.search.rivals import other_shapes

_REFITTED = 5  # of all rivals, and again of those with fewer components than the winner


def proposals(source: Source, optima: Sequence[FitResult], k: int, options: Options) -> list[FitResult]:
    """EM's rivals to a winner with k components, given its plain `optima` and its own `options`."""
    score, leaders = partial(options.score, source), best_at_each_k(source, optima, options)
    if not (ks := [own for own in leaders if own <= k]) or k > config.RIVALS_UP_TO:
        return []
    winner = leaders[max(ks)]
    shapes = product_shapes if isinstance(source.transform, TypedTransform) else other_shapes
    # The ELBO has no charge for choosing logs or a box, so a suffix must first earn its price in EM's criterion.
    distinct = {
        options.family.canonical(rival.spec): rival
        for rival in reversed(shapes(source, leaders, winner, options))
        if score(rival) > max(score(leaders[rival.spec.k]), score(winner) - OVERWHELMING)
    }
    ranked = sorted(distinct.values(), key=score, reverse=True)
    fewer = [rival for rival in ranked if rival.spec.k < k]
    return list({rival.spec: rival for rival in ranked[:_REFITTED] + fewer[:_REFITTED]}.values())
