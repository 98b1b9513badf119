"""What each component expects of a row's missing cells, in plain, differentiable torch and without cancellation.

A marginal density is the full density at the conditional mean, times the volume of the conditional Gaussian.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchgmm.core.linalg import identity
from torchgmm.core.products import product
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters

LOG_2PI = math.log(2 * math.pi)


class Completion(NamedTuple):
    """Rows as each component would complete them.

    `covariance(r)` is Σ r Cov(x | observed cells) for r (C, m): its diagonal (C, d), the matrix (C, d, d), or, for
    a subspace, its product with the axes and then its trace, flat (C, r·d + 1).
    """

    offset: Tensor  # (C, m, d) conditional mean minus the component's mean
    log_volume: Tensor  # (C, m) ½ log det 2π Cov(missing cells | observed cells)
    covariance: Callable[[Tensor], Tensor]

    def squared_distances(self, p: Parameters) -> Tensor:
        """(m, C) over the observed cells."""
        return reference.squared_lengths(p, self.offset)

    def log_joint(self, p: Parameters) -> Tensor:
        """(m, C) log weight + log density of the observed cells."""
        return reference.log_normaliser(p) + self.log_volume.T - 0.5 * self.squared_distances(p)


def _diagonal(p: Parameters, offset: Tensor, missing: Tensor) -> Completion:
    gaps = missing.to(offset.dtype)
    return Completion(offset, 0.5 * (p.variance.log() + LOG_2PI) @ gaps.T, lambda r: (r @ gaps) * p.variance)


def _full(p: Parameters, offset: Tensor, missing: Tensor) -> Completion:
    """Least squares in the missing cells. QR loses half the digits that factoring the precision would."""
    assert p.axes is not None
    c, n, d = offset.shape
    root = p.axes * p.variance.rsqrt()[:, None]
    slope, counts = (offset @ root) @ root.mT, missing.sum(1)
    offset, log_volume, groups = offset.clone(), offset.new_zeros(c, n), []
    for m in counts[counts > 0].unique().tolist():
        rows = (counts == m).nonzero()[:, 0]
        columns = missing[rows].nonzero()[:, 1].view(-1, m)
        patterns, pattern = distinct_rows(columns)
        factor = torch.linalg.qr(root[:, patterns].mT, "reduced" if root.requires_grad else "r")[1]
        spread = torch.linalg.solve_triangular(factor, identity(factor), upper=True)
        log_volume[:, rows] = (m * LOG_2PI / 2 - factor.diagonal(dim1=2, dim2=3).abs().log().sum(2))[:, pattern]
        own = spread[:, pattern]
        whitened = (own * slope[:, rows[:, None], columns, None]).sum(2)
        offset[:, rows[:, None], columns] = -(own * whitened[:, :, None]).sum(3)
        groups.append((rows, columns, own))

    def covariance(r: Tensor) -> Tensor:
        total = r.new_zeros(c, d, d)
        for rows, columns, own in groups:
            wide = r.new_zeros(c, d, *columns.shape)
            wide[:, columns, torch.arange(len(rows), device=r.device)[:, None]] = own * r[:, rows, None, None].sqrt()
            total.baddbmm_(wide.flatten(2), wide.flatten(2).mT)
        return total

    return Completion(offset, log_volume, covariance)


def _subspace(p: Parameters, offset: Tensor, missing: Tensor) -> Completion:
    """Woodbury's identity, in a form that holds where a variance equals the noise or lies below it."""
    assert p.axes is not None and p.noise is not None
    probes, noise, q = p.axes, p.noise[:, None], p.variance.shape[1]
    axes, gaps, ratio = probes[..., :q], missing.to(offset.dtype), p.variance / noise
    gram = product(1 - gaps, (axes[..., None] * axes[:, :, None]).flatten(2)).unflatten(2, (q, q))
    excess = (ratio - 1)[:, None, :, None]
    system = identity(gram) + excess * gram
    factor, pivots, _ = torch.linalg.lu_factor_ex(system)
    latent = torch.linalg.lu_solve(factor, pivots, excess * product(offset, axes)[..., None])[..., 0]
    shrinkage = ratio.log().sum(1, keepdim=True) - factor.diagonal(dim1=2, dim2=3).abs().log().sum(2)
    log_volume = 0.5 * (shrinkage + gaps.sum(-1) * (noise.log() + LOG_2PI))

    def covariance(r: Tensor) -> Tensor:
        hidden = product(gaps, (axes[..., None] * probes[:, :, None]).flatten(2)).unflatten(2, (q, -1))
        solved = torch.linalg.lu_solve(factor, pivots, hidden.mul_(excess * r[:, :, None, None]))
        along = product(gaps.mT, solved.flatten(2)).unflatten(2, (q, -1)).mul_(axes[..., None]).sum(2)
        n_k = product(r[:, None], gaps.expand(len(r), -1, -1)).mT
        trace = solved.diagonal(dim1=2, dim2=3).sum((1, 2)) + n_k.sum((1, 2))
        return torch.cat([along.addcmul_(n_k, probes).mT.flatten(1), trace[:, None]], 1).mul_(noise)

    return Completion(torch.addcmul(offset, gaps, product(latent, axes.mT)), log_volume, covariance)


def distinct_rows(columns: Tensor) -> tuple[Tensor, Tensor]:
    """`unique(dim=0, return_inverse=True)` for column numbers (n, m), many times faster."""
    base, code, bound = int(columns.max()) + 1, columns.new_zeros(len(columns)), 1
    for column in columns.T:
        if bound * base >= 2**62:
            code, bound = code.unique(return_inverse=True)[1], len(code)
        code, bound = code * base + column, bound * base
    codes, inverse = code.unique(return_inverse=True)
    return columns.new_empty(len(codes), columns.shape[1]).index_copy_(0, inverse, columns), inverse


def complete(p: Parameters, x: Tensor, missing: Tensor) -> Completion:
    """For rows x (m, d) and `p` in float64. Subspaces may be in float32, and each have their own rows, (C, m, d)."""
    offset = (x - p.mean[:, None]).masked_fill_(missing, 0.0)
    return (_diagonal if p.axes is None else _full if p.noise is None else _subspace)(p, offset, missing)


def cells_per_row(p: Parameters, missing: int) -> int:
    """For each row with that many missing cells, the size of the largest tensor that `complete` makes."""
    c, d = p.mean.shape
    if p.axes is None:
        return c * d
    if p.noise is None:
        return c * d * max(missing, 1)
    return c * (d + p.variance.shape[1] * p.axes.shape[2])
