"""The M-step of the subspace models, with no d × d matrix.

The statistics know each scatter only along the current axes. The factor that they give is a lower bound that is tight
there, so maximising with it is one step of subspace iteration that never lowers the likelihood.
"""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import eigh, low_rank_factor, orthonormal
from torchgmm.core.models import SubspaceModel
from torchgmm.families.gaussian.parameters import Parameters, Statistics

SPARE_AXES = 3  # carried beyond the subspace, so that the iteration is not held up by a small gap in the spectrum
_ACTIVE_SET_ROUNDS = 20


class _Rules:
    def __init__(self, layout: Layout) -> None:
        self.dims = layout.tensor(np.array([q for fit in layout.specs for q in fit.dims]))[:, None]
        self.own_noise = layout.mask(lambda model: model.volume == "V")
        self.own_signal = layout.mask(lambda model: model.shape == "V")
        self.per_axis = layout.mask(lambda model: isinstance(model, SubspaceModel) and model.per_axis)
        shared = layout.where(lambda model: model.orientation == "E")
        self.shared = layout.select(np.flatnonzero(shared)) if shared.any() else None


def factor_spectrum(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Falling eigenvalues (C, r) of FF', and F with its columns turned along the eigenvectors."""
    values, vectors = eigh(factor.mT @ factor)
    return values.flip(1), factor @ vectors.flip(2)


def _pool_factors(fits: Layout, factor: Tensor, probes: Tensor | None) -> Tensor:
    """A factor of each fit's summed scatter."""
    if probes is None:
        probes = fits.spread(orthonormal(fits.total(factor)))
    product = fits.total(factor @ (factor.mT @ probes))
    return fits.spread(low_rank_factor(product, probes[fits.offsets[:-1]]))


def _variances(
    layout: Layout, values: Tensor, inside: Tensor, n_k: Tensor, trace: Tensor, d: int
) -> tuple[Tensor, Tensor]:
    """The MLE of a (C, q) and b (C, 1) with a ≥ b, without which the leading axes would not be the best ones.

    Where the bound binds, the two are one variance: a joins b, unless a alone is shared.
    """
    rules = layout.derived(_Rules)

    def average(total: Tensor, count: Tensor, own: Tensor) -> Tensor:
        return torch.where(own, total / count, layout.pool(total) / layout.pool(count))

    kept, bound = (values * inside).sum(1, keepdim=True) * n_k, torch.zeros_like(inside)
    for _ in range(_ACTIVE_SET_ROUNDS):
        joins_signal = bound[:, :1] & rules.own_noise & ~rules.own_signal
        apart = inside & (joins_signal | ~bound)
        outside = trace - (values * apart).sum(1, keepdim=True) * n_k
        noise = average(outside, n_k * (d - apart.sum(1, keepdim=True)), rules.own_noise)
        size = n_k * rules.dims.masked_fill(joins_signal, d)
        signal = torch.where(rules.per_axis, values, average(trace.where(joins_signal, kept), size, rules.own_signal))
        before, bound = bound, inside & (signal < noise)
        if torch.equal(before, bound):
            break
    noise = torch.where(joins_signal, signal[:, :1], noise)
    return signal.where(apart, noise), noise


def subspace_step(
    layout: Layout, s: Statistics, weight: Tensor, old: Parameters | None, added: Tensor | None = None
) -> Parameters:
    """`added` (C, 1) is a variance to add in every direction."""
    assert s.trace is not None
    rules, n_k = layout.derived(_Rules), s.n_k[:, None]
    factor, size, trace = s.scatter, n_k, s.trace[:, None]
    if rules.shared is not None:
        fits, components = rules.shared
        probes = None if old is None or old.axes is None else old.axes[components]
        factor = factor.index_copy(0, components, _pool_factors(fits, factor[components], probes))
        size = n_k.index_copy(0, components, fits.pool(n_k[components]))
    values, turned = factor_spectrum(factor)
    d, width = turned.shape[1:]
    # Every subspace of a batch is padded to the same size, which the statistics' width sets.
    inside = torch.arange(width - SPARE_AXES if width < d else d - 1, device=n_k.device) < rules.dims
    values = values[:, : inside.shape[1]] / size
    if added is not None:
        own = layout.mask(lambda model: model.orientation == "V")
        values, trace = values + added.where(own, layout.pool(added * n_k) / size), trace + d * n_k * added
    signal, noise = _variances(layout, values, inside, n_k, trace, d)
    if old is not None and old.axes is not None and width < d:
        # The weakest axis may lie in flat noise, where power steps crawl. With its last position among the probes,
        # the next step can carry on along its change.
        turned = torch.cat([turned[..., :-1], old.axes.take_along_dim(rules.dims[:, None] - 1, 2)], 2)
    return Parameters(weight, s.mean, signal, orthonormal(turned), noise[:, 0])
