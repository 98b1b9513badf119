"""What a fit must make up before it can win, where too few rows let its likelihood reward noise.

The likelihood is unbounded, and a good search finds its spikes. Such a fit still comes back. It just gets no credit
for being narrow, and needs overwhelming evidence besides.
"""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import OVERWHELMING, too_many_parameters
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import finite, identity
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian.degeneracy import column_precision, column_variance, missing_floor
from torchgmm.families.gaussian.floors import Floors, handful, rows_needed
from torchgmm.families.gaussian.parameters import Parameters

_NEGLIGIBLE_NOISE = 1e-10


def _own_rows(layout: Layout, d: int) -> Tensor:
    """(C,) `rows_needed`, or -inf for a component that cannot be narrower than the others."""
    free = layout.where(lambda model: model.varies or model.kind == "subspace") & (layout.sizes > 1)
    free |= layout.where(lambda model: model.noise)  # even a lone component can leave all but a few rows to it
    return layout.tensor(np.where(free[layout.owner], rows_needed(layout, d), -np.inf))


def _noise_share(layout: Layout, p: Parameters) -> Tensor:
    """(C,) what each component's fit leaves to a background: 0 unless it has one."""
    return 1 - layout.pool(p.weight) if layout.models[0].noise else torch.zeros_like(p.weight)


def _spikes(source: Source, layout: Layout, p: Parameters, n_k: Tensor) -> Tensor:
    """(C,) whether an eigenvalue of Σ̄⁻¹Σ_k is below exp(rows needed - n_k), where Σ̄ = Σ π_k Σ_k."""
    needed = layout.derived(_own_rows, source.d)
    if p.noise is not None:
        return (p.noise < _NEGLIGIBLE_NOISE * source.variance.mean()) & (needed > 0)
    bound = (needed - n_k).clamp_(min=-200).exp_()[:, None]
    noise = _noise_share(layout, p)[:, None] * source.variance  # which is about as wide as the data
    if p.axes is None:
        return (p.variance < bound * layout.pool(p.weight[:, None] * p.variance).add_(noise)).any(1)
    root = p.axes * p.variance.rsqrt()[:, None]
    factor = torch.linalg.inv_ex(p.axes)[0] * p.variance.sqrt()[:, :, None]
    average = layout.pool(torch.bmm(factor.mT, factor).mul_(p.weight[:, None, None]))
    average.diagonal(dim1=1, dim2=2).add_(noise)
    margin = identity(root) - torch.bmm(root.mT, torch.bmm(average, root)).mul_(bound[:, :, None])
    return torch.linalg.cholesky_ex(finite(margin))[1] != 0


def too_few_rows(layout: Layout, n_k: Tensor, d: int, floors: Floors | None = None) -> Tensor:
    """(C,) components without the rows for their own covariance, and floored ones that hold only a handful."""
    needed = layout.derived(_own_rows, d)
    few = n_k < needed + 0.5
    if floors is None:
        return few
    floored = (floors.pseudo_rows > 0) | ((needed > 0) & floors.in_use())
    return few | (floored & (n_k < layout.derived(handful, d)))


def _margins(layout: Layout, d: int) -> Tensor:
    """(C,) nats. A component flatters itself by about one for each parameter of its covariance."""
    return layout.tensor(OVERWHELMING + rows_needed(layout, d) * d / 2)


def charges(source: Source, layout: Layout, p: Parameters, n_k: Tensor, doubtful: Tensor) -> np.ndarray:
    """(F,) nats: for each `doubtful` component, what it gains by being narrower than the others, and a margin."""
    if not doubtful.any():
        return np.zeros(len(layout))
    volume = p.log_determinant()
    usual = layout.pool(p.weight * volume) + _noise_share(layout, p) * source.variance.log().sum(-1).nan_to_num()
    gain = (usual - volume).clamp_(min=0).mul_(n_k / 2).nan_to_num_()
    return layout.total((gain + layout.derived(_margins, p.mean.shape[1])) * doubtful).cpu().numpy()


def _oversized(layout: Layout, n: float, d: int) -> np.ndarray:
    sizes = {fit: too_many_parameters(fit, n, d) for fit in set(layout.specs)}
    return np.array([sizes[fit] for fit in layout.specs])


def component_handicaps(source: Source, fits: FitBatch, spikes: bool = True) -> np.ndarray:
    """(F,) nats. Without `spikes` it only counts rows, which is quicker."""
    layout, p, n_k = fits.layout, fits.parameters, fits.statistics.n_k
    assert p is not None
    doubtful = too_few_rows(layout, n_k, source.d, fits.floors)
    found = charges(source, layout, p, n_k, doubtful | _spikes(source, layout, p, n_k) if spikes else doubtful)
    # Small components are all that an oversized model can have, and its size handicap stands for them.
    oversized = layout.derived(_oversized, source.n, source.d)
    return found * (~oversized | fits.floored) if oversized.any() else found


def tie_handicaps(source: Source, fits: FitBatch) -> np.ndarray:
    """(F,) nats that tied values have bought fits with no floor for them, and a margin."""
    layout, p = fits.layout, fits.parameters
    assert p is not None
    precision = column_precision(p)
    if (floor := missing_floor(source, layout, p, precision, column_variance(fits.statistics))) is None:
        return np.zeros(len(layout))
    bought = layout.total((floor * precision).clamp_(min=1).log_().sum(1).nan_to_num_() * p.weight * source.n / 2)
    return (bought + OVERWHELMING * (bought > 0)).cpu().numpy()
