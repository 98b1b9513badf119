"""The linear map from a standard Normal to about the posterior: the inverse square root of the Hessian at the mode."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.parameterisation import n_coordinates
from torchgmm.bayes.results import joined
from torchgmm.bayes.target import Target
from torchgmm.core.fit_result import FitResult
from torchgmm.core.linalg import finite

_STEP = 1e-4  # of the finite differences of the gradient
_LEAST_CURVATURE = 0.02  # as a share of what known labels would give
_MOST_CURVATURE = 1e8  # beyond it, rounding the root to float32 would change its determinant
_PADDED_UP_TO = 127  # parameters; smaller roots of like size share one product


def paired_noise(seed: list[int], draws: int, width: int, device: torch.device) -> Tensor:
    """(draws, width) in antithetic pairs. All fits share it, so none depends on which others are in its batch."""
    noise = torch.as_tensor(np.random.default_rng(seed).standard_normal((width, draws // 2)), device=device).T
    return torch.stack([noise, -noise], 1).flatten(0, 1)


def _gradients(target: Target, modes: Sequence[FitResult], axes: Sequence[np.ndarray]) -> list[Tensor]:
    """For each mode, the gradient after a small step along each of its listed coordinate `axes`; -1 is no step."""
    counts, single = [len(own) for own in axes], target.around(*joined(target, modes))
    repeated = single.repeat(np.array(counts))
    layout = repeated.layout
    moved = layout.tensor(np.concatenate(axes))[:, None] == torch.arange(repeated.width, device=layout.device)
    z = (moved.double() * _STEP).requires_grad_()
    point = repeated(z)
    density = target.log_likelihood(layout, point) + target.log_prior(repeated, point) + point.log_jacobian
    parts = torch.autograd.grad(density.sum(), z)[0].split(counts)
    return [part[:, :size] for part, size in zip(parts, single.sizes.tolist(), strict=True)]


def inverse_roots(target: Target, modes: Sequence[FitResult]) -> list[tuple[Tensor, float]]:
    """For each mode, the lower triangle of the symmetric root, row by row in float32, and its log determinant."""
    pieces = []  # a fit and as many of its coordinates as memory allows at once
    for f, mode in enumerate(modes):
        axes = np.arange(-1, n_coordinates(mode.spec, target.source.d, target.equal_weights))
        count = min(int(len(axes) * target.memory_share(mode.spec)) + 1, len(axes))
        pieces += [(f, part) for part in np.array_split(axes, count)]
    rows = defaultdict(list)
    for batch in target.batches([modes[f].spec for f, _ in pieces], np.array([len(axes) for _, axes in pieces])):
        owners, moves = zip(*(pieces[place] for place in batch), strict=True)
        for f, gradients in zip(owners, _gradients(target, [modes[f] for f in owners], moves), strict=True):
            rows[f].append(gradients)
    return [_inverse_root(torch.cat(rows.pop(f))) for f in range(len(modes))]


def _lower(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).tril_()


def _inverse_root(gradients: Tensor) -> tuple[Tensor, float]:
    hessian = finite(gradients[0] - gradients[1:]) / _STEP
    values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    lengths = values.abs().clamp(_LEAST_CURVATURE, _MOST_CURVATURE).rsqrt()
    root = (vectors * lengths) @ vectors.T
    return root.masked_select(_lower(len(root), root.device)).float(), float(lengths.log().sum())


def _symmetric(triangle: Tensor, size: int) -> Tensor:
    lower = triangle.new_zeros(size, size).masked_scatter_(_lower(size, triangle.device), triangle)
    return lower.tril(-1).T + lower


class Preconditioner:
    """Maps the guide's coordinates u (F, draws, width) to the parameterisation's. With no triangle, a fit has z = u."""

    def __init__(self, triangles: Sequence[Tensor | None], sizes: np.ndarray, device: torch.device) -> None:
        classes: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for f, (triangle, size) in enumerate(zip(triangles, sizes.tolist(), strict=True)):
            if triangle is not None:
                classes[size if size > _PADDED_UP_TO else size.bit_length()][f] = _symmetric(triangle, size)
        self.groups: list[tuple[Tensor, Tensor]] = []
        for members in classes.values():
            width = max(map(len, members.values()))
            roots = torch.eye(width, dtype=torch.float64, device=device).repeat(len(members), 1, 1)
            for root, own in zip(roots, members.values(), strict=True):
                root[: len(own), : len(own)] = own
            self.groups.append((torch.tensor(list(members), device=device), roots))

    def log_determinant(self) -> float:
        """Summed over the fits."""
        return sum(float(torch.linalg.slogdet(roots)[1].sum()) for _, roots in self.groups)

    def __call__(self, u: Tensor) -> Tensor:
        z = u.clone()
        for fits, roots in self.groups:
            z[fits, :, : roots.shape[1]] = u[fits, :, : roots.shape[1]] @ roots
        return z
