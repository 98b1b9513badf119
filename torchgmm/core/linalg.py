"""Batched decompositions that keep small variances and never raise for one bad matrix."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

COLLINEAR = 1e-13  # a variance this small beside its own columns' is rounding error
ILL_SCALED = 1e8  # ratio of columns' variances beyond which eigh loses the small eigenvalues
_CUDA_BATCH = 8192  # cuSOLVER's batched solvers fail on much longer batches
# Between these sizes cuSOLVER takes a batch one matrix at a time, and each is too small to fill the GPU.
_CUDA_LOOPS = range(33, 257)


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


def _solved(solver: Callable[[Tensor], tuple[Tensor, ...]], matrices: Tensor, loops: bool) -> list[Tensor]:
    """These solvers make the host wait anyway. So where CUDA `loops`, the host takes the batch, in one transfer."""
    if matrices.is_cuda and loops and matrices.shape[-1] in _CUDA_LOOPS:
        return [part.to(matrices.device) for part in solver(matrices.cpu())]
    if matrices.is_cuda and len(matrices) > _CUDA_BATCH:
        return [torch.cat(parts) for parts in zip(*map(solver, matrices.split(_CUDA_BATCH)), strict=True)]
    return list(solver(matrices))


def eigh(matrices: Tensor) -> list[Tensor]:
    """Rising eigenvalues and the eigenvectors of (C, d, d) symmetric matrices, with NaN taken for 0."""
    return _solved(torch.linalg.eigh, finite(matrices), matrices.is_cuda and torch.__version__ < "2.12")


def orthonormal(columns: Tensor) -> Tensor:
    """The Q of a QR decomposition of (C, d, r) matrices, up to signs. Dependent columns get arbitrary directions.

    CUDA's QR takes one matrix at a time, so there it is shifted Cholesky QR, which a CPU would find slower.
    """
    q = finite(columns)
    if not q.is_cuda or len(q) == 1:
        return torch.linalg.qr(q)[0].contiguous()
    d, r = q.shape[1:]
    arbitrary = torch.arange(1, d * r + 1, dtype=q.dtype, device=q.device).square_().sin_().view(d, r)
    for step in range(4):
        q = torch.nn.functional.normalize(q, dim=1, eps=1e-150)
        if step == 0:  # at the size of rounding, and so felt only where nothing else is left of a column
            q.add_(arbitrary, alpha=1e-14 / d**0.5)
        # The shift lets the factorisation succeed, and each shifted step takes six digits off the condition number.
        gram = torch.baddbmm(identity(q), q.mT, q, beta=1e-14 * r * (step < 3))
        q = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram, upper=True)[0], q, upper=True, left=False)
    return q.contiguous()


def principal_axes(matrices: Tensor, ill_scaled: bool) -> Tensor:
    """Eigenvectors of (C, d, d) covariances, as columns by falling eigenvalue."""
    if not ill_scaled:
        return eigh(matrices)[1].flip(-1)
    matrices = finite(matrices)
    order = matrices.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    ordered = matrices.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    factor, singular = torch.linalg.cholesky_ex(ordered, upper=True)
    # The SVD of the factor sees the square root of the grading.
    axes = _solved(torch.linalg.svd, finite(factor.where(singular[:, None, None] == 0, ordered)), loops=True)[2].mT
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
    values, vectors = eigh(probes.mT @ product)
    seen = values > 1e-14 * values[:, -1:].abs()
    return product @ (vectors * values.rsqrt().where(seen, 0.0)[:, None])
