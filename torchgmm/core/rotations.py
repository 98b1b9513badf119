"""Unconstrained coordinates for orthonormal axes near a stored base. Zero gives the base itself, exactly.

The matrices that are orthonormalised here have full rank at every finite coordinate, so gradients stay finite where
those of `eigh` do not: at repeated eigenvalues.
"""

import torch
from torch import Tensor


def n_angles(d: int) -> int:
    return d * (d - 1) // 2


def unit_lower(coordinates: Tensor, d: int) -> Tensor:
    """Unit lower triangular (..., d, d) matrices, filled row by row from (..., d(d - 1)/2) coordinates."""
    rows, columns = torch.tril_indices(d, d, -1, device=coordinates.device)
    flat = coordinates.new_zeros(*coordinates.shape[:-1], d * d).index_copy(-1, rows * d + columns, coordinates)
    return flat.unflatten(-1, (d, d)) + torch.eye(d, dtype=flat.dtype, device=flat.device)


def positive_qr(frame: Tensor) -> tuple[Tensor, Tensor]:
    """Q and the diagonal of R, in the QR decomposition whose diagonal is positive."""
    axes, triangle = torch.linalg.qr(frame)
    pivots = triangle.diagonal(dim1=-2, dim2=-1)
    return axes * pivots.sign()[..., None, :], pivots.abs()


def rotate(base: Tensor, coordinates: Tensor) -> Tensor:
    """Orthonormal (..., d, d) axes. Up to their signs, almost every set of axes has exactly one set of coordinates."""
    return base @ positive_qr(unit_lower(coordinates, base.shape[-1]))[0]


def tilt(base: Tensor, coordinates: Tensor) -> Tensor:
    """`rotate` for (..., d, q) axes, with no d × d matrix. The coordinates are (..., d, q) too."""
    frame = base + coordinates - base @ (base.mT @ coordinates).triu()
    # Taking the difference cancels QR's rounding, which would swamp the entries of very small columns.
    return base + (positive_qr(frame)[0] - positive_qr(base)[0])
