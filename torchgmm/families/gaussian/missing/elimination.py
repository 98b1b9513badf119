"""Gaussian elimination on very many small symmetric matrices (m, m, ...), whose batch axes come last."""

import torch
from torch import Tensor

_ELEMENTWISE_UP_TO = 32  # beyond this, one LAPACK call for each matrix is quicker


def pivots(matrices: Tensor) -> Tensor:
    """(m, ...) the pivots, without exchanges. Only the upper triangles are read, and they are overwritten."""
    m = len(matrices)
    for j in range(m - 1):
        line = matrices[j, j + 1 :]
        matrices[j + 1 :, j + 1 :].addcmul_((line / matrices[j, j])[:, None], line, value=-1)
    return matrices.diagonal().movedim(-1, 0)


def inverse_root(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The lower triangular T with T'T the inverse, and log₂ det T. NaN for a matrix that is not positive definite.

    The input is overwritten, and what stands above T's diagonal has no meaning.
    """
    m = len(matrices)
    if m > _ELEMENTWISE_UP_TO:
        factor, failed = torch.linalg.cholesky_ex(matrices.movedim((0, 1), (-2, -1)))
        eye = torch.eye(m, dtype=factor.dtype, device=factor.device)
        matrices.copy_(torch.linalg.solve_triangular(factor, eye, upper=False).movedim((-2, -1), (0, 1)))
        return matrices, matrices.diagonal().log2().sum(-1).masked_fill_(failed.bool(), torch.nan)
    scale = torch.empty_like(matrices[0])
    for j, line in enumerate(matrices):
        torch.rsqrt(line[j], out=scale[j])
        # A row holds the inverse so far to the left of its pivot, and what remains of the matrix to the right.
        line[j] = 1
        line *= scale[j]
        if j + 1 < m:
            matrices[j + 1 :, j] = 0
            matrices[j + 1 :].addcmul_(line[j + 1 :, None], line, value=-1)
    return matrices, scale.log2_().sum(0)
