"""One M-step for every model: orientation, then shape, then volume."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout, Segments
from torchgmm.core.linalg import COLLINEAR, identity, principal_axes, spectrum, triangular_axes, variances_along
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.rotation import rotate_shared_axes
from torchgmm.families.gaussian.subspace_step import subspace_step


class _Pooled(NamedTuple):
    """Some components of a batch, in pools that share an orientation."""

    components: Tensor
    pools: Segments


def _pooled(layout: Layout, fits: np.ndarray) -> _Pooled | None:
    if not fits.any():
        return None
    chosen = np.flatnonzero(fits)
    sizes, own = layout.sizes[chosen], layout.where(lambda model: model.orientation == "V")[chosen]
    pools = np.repeat(np.where(own, 1, sizes), np.where(own, sizes, 1))
    return _Pooled(layout.tensor(np.flatnonzero(fits[layout.owner])), Segments(pools, layout.device))


class _Rules:
    """The letters of each component's model, as masks and index tensors."""

    def __init__(self, layout: Layout) -> None:
        self.own_volume = layout.mask(lambda model: model.volume == "V")
        self.own_shape = layout.mask(lambda model: model.shape == "V")
        self.round = layout.mask(lambda model: model.shape == "I")
        self.free = bool(layout.where(lambda model: model.covariance in ("V", "VVI", "VVV")).all())
        self.stretched = bool(layout.where(lambda model: model.covariance in ("EVE", "EVV")).any())
        oriented = layout.where(lambda model: model.orientation != "I")
        # Where shape and orientation go together, any axes that make the matrix diagonal will do.
        together = oriented & (layout.where(lambda model: model.shape == model.orientation) | (layout.sizes == 1))
        own = layout.where(lambda model: model.orientation == "V")
        # A batch of only these reads its variances off the Cholesky factors.
        self.own_factors = bool((together & (own | (layout.sizes == 1))).all())
        self.one_factor = bool(layout.where(lambda model: model.covariance == "EEE").all())
        self.triangular = _pooled(layout, together)
        self.principal = _pooled(layout, oriented & ~together & own)
        self.rotated = _pooled(layout, oriented & ~together & ~own)


def _orient(rules: _Rules, scatter: Tensor, volume: Tensor, old: Parameters | None, ill_scaled: bool) -> Tensor:
    axes = identity(scatter).expand_as(scatter).clone()
    if part := rules.triangular:
        pooled = part.pools.total((scatter / volume[:, :, None]).index_select(0, part.components))
        axes.index_copy_(0, part.components, part.pools.spread(triangular_axes(pooled)[0]))
    if part := rules.principal:
        axes.index_copy_(0, part.components, principal_axes(scatter.index_select(0, part.components), ill_scaled))
    if part := rules.rotated:
        own = scatter.index_select(0, part.components)
        if old is None or old.axes is None:
            turned = part.pools.spread(principal_axes(part.pools.total(own), ill_scaled))
        else:
            precision = old.variance.index_select(0, part.components).reciprocal_()
            turned = rotate_shared_axes(part.pools, own, old.axes.index_select(0, part.components), precision)
        axes.index_copy_(0, part.components, turned)
    return axes


def _variances(layout: Layout, diagonal: Tensor, volume: Tensor, n_k: Tensor, total: Tensor) -> Tensor:
    """Shape times volume, from the scatter's `diagonal` along the axes, and any multiple of the last volumes."""
    rules, d = layout.derived(_Rules), diagonal.shape[1]
    if rules.free:
        return diagonal / n_k
    shape: Tensor | float = 1.0
    if d > 1:
        logs = (
            torch.where(rules.own_shape, diagonal, layout.pool(diagonal / volume))
            .masked_fill_(rules.round, 1.0)
            .log2_()
        )
        shape = logs.sub_(logs.sum(1, keepdim=True), alpha=1 / d).exp2_()
        diagonal = (diagonal / shape).mean(1, keepdim=True)
    return torch.where(rules.own_volume, diagonal / n_k, layout.pool(diagonal).div_(total)) * shape


def m_step(
    layout: Layout,
    s: Statistics,
    weight: Tensor,
    old: Parameters | None = None,
    ill_scaled: bool = True,
    added: Tensor | None = None,
) -> Parameters:
    """One round of conditional maximisation from `old`, which never lowers the likelihood.

    A collapsed component gets NaN or zero variances. `ill_scaled=False` promises columns of comparable scale.
    `added` (C, d) are variances to add to each component's own before its model's constraints apply.
    """
    total = layout.pool(s.n_k)
    if s.trace is not None:
        return subspace_step(layout, s, weight, old, None if added is None else added.mean(1, keepdim=True))
    if added is not None:
        extra = added * s.n_k[:, None]
        s = s._replace(scatter=s.scatter + (extra if s.scatter.ndim == 2 else extra.diag_embed()))
    rules = layout.derived(_Rules)
    # Under a shared shape, any one variance is proportional to the volume.
    volume = torch.ones_like(weight)[:, None] if old is None else old.variance[:, :1]
    axes, diagonal = None, s.scatter
    if diagonal.ndim == 3 and rules.own_factors:
        axes, diagonal = triangular_axes(s.scatter)
    elif diagonal.ndim == 3 and rules.one_factor:  # any split of the pooled variances among the components will do
        axes, diagonal = map(layout.spread, triangular_axes(layout.total(s.scatter)))
        diagonal *= (s.n_k / total).unsqueeze(1)
    elif diagonal.ndim == 3:
        axes = _orient(rules, s.scatter, volume, old, ill_scaled)
        diagonal = variances_along(axes, s.scatter)
    if axes is not None and rules.stretched:
        # An equal volume would stretch what rounding leaves of a singular scatter until it passed for a variance.
        rounding = torch.bmm(s.scatter.diagonal(dim1=1, dim2=2)[:, None], axes.square())[:, 0].mul_(COLLINEAR)
        diagonal.masked_fill_(diagonal < rounding, 0.0)
    return Parameters(
        weight, s.mean, _variances(layout, diagonal, volume, s.n_k.unsqueeze(1), total.unsqueeze(1)), axes
    )


def orthonormalise(layout: Layout, p: Parameters) -> Parameters:
    """The same Gaussians, with principal axes in place of triangular ones."""
    part = layout.derived(_Rules).triangular if p.noise is None else None
    if part is None or p.axes is None:
        return p
    leaders = part.components[part.pools.offsets[:-1]]
    factor = torch.linalg.inv_ex(p.axes[leaders])[0]
    variance, axes = spectrum(factor.mT @ (factor * p.variance[leaders, :, None]))
    volume = p.variance[part.components, :1] / part.pools.spread(p.variance[leaders, :1])
    # The pivots know the determinant better than the eigenvalues do.
    variance = variance * (p.variance[leaders] / variance).log().mean(1, keepdim=True).exp()
    return p._replace(
        variance=p.variance.index_copy(0, part.components, part.pools.spread(variance) * volume),
        axes=p.axes.index_copy(0, part.components, part.pools.spread(axes)),
    )
