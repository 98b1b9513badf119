"""Batched decompositions that keep small variances and never raise for one bad matrix."""

import numpy as np
import torch
from torch import Tensor

COLLINEAR = 1e-13  # a variance this small beside its own columns' is rounding error
ILL_SCALED = 1e8  # ratio of columns' variances beyond which eigh loses the small eigenvalues
_CUDA_BATCH = 8192  # cuSOLVER's batched solvers fail on much longer batches


def identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def add_by_label(sums: Tensor, labels: Tensor, values: Tensor) -> Tensor:
    """Add each of `values` to its own one of `sums`, in place. On CUDA, `index_add_` is not deterministic."""
    return sums.index_add_(0, labels, values) if sums.is_cpu else sums.index_put_((labels,), values, accumulate=True)


def finite(matrices: Tensor) -> Tensor:
    """One NaN would fail the whole batch; its fit is caught later, by its variances."""
    return matrices.nan_to_num(0.0, 0.0, 0.0)


def is_ill_scaled(variances: Tensor) -> bool:
    """Whether any row of `variances` (..., d) spans more than `eigh` can resolve."""
    return bool((variances.amax(-1) > ILL_SCALED * variances.amin(-1)).any())


def principal_axes(matrices: Tensor, ill_scaled: bool) -> Tensor:
    """Eigenvectors of (C, d, d) covariances, as columns by falling eigenvalue."""
    if matrices.is_cuda and len(matrices) > _CUDA_BATCH:
        return torch.cat([principal_axes(part, ill_scaled) for part in matrices.split(_CUDA_BATCH)])
    matrices = finite(matrices)
    if not ill_scaled:
        return torch.linalg.eigh(matrices)[1].flip(-1)
    order = matrices.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    ordered = matrices.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    factor, singular = torch.linalg.cholesky_ex(ordered, upper=True)
    # The SVD of the factor sees the square root of the grading.
    axes = torch.linalg.svd(finite(factor.where(singular[:, None, None] == 0, ordered)))[2].mT
    return axes.take_along_dim(order.argsort(1)[:, :, None], 1)


def variances_along(axes: Tensor, matrices: Tensor) -> Tensor:
    """diag(axes' matrices axes)."""
    return torch.bmm(matrices, axes).mul_(axes).sum(1)


def spectrum(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Falling eigenvalues (C, d) and eigenvectors (C, d, d) of covariances, whatever the columns' scales."""
    axes = principal_axes(matrices, is_ill_scaled(matrices.diagonal(dim1=1, dim2=2)))
    return variances_along(axes, matrices), axes


def triangular_axes(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The unit upper triangular B that makes B' W B diagonal, and that diagonal; NaN unless W is positive definite."""
    factor, singular = torch.linalg.cholesky_ex(matrices, upper=True)
    pivots = factor.diagonal(dim1=1, dim2=2).masked_fill(singular.bool()[:, None], torch.nan)
    return torch.linalg.solve_triangular(factor, torch.diag_embed(pivots), upper=True), pivots.square()


def random_probes(means: Tensor, width: int) -> Tensor:
    """(C, d, width) fixed directions from which subspace iteration starts, for components with `means` (C, d)."""
    c, d = means.shape
    return means.new_tensor(np.random.default_rng(0).standard_normal((d, width))).expand(c, -1, -1)


def low_rank_factor(product: Tensor, probes: Tensor) -> Tensor:
    """From W·probes alone, the F with FF' ≤ W and FF'·probes = W·probes (Nyström)."""
    values, vectors = torch.linalg.eigh(finite(probes.mT @ product))
    seen = values > 1e-14 * values[:, -1:].abs()
    return product @ (vectors * values.rsqrt().where(seen, 0.0)[:, None])
