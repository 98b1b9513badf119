"""The linear map under which a posterior is about a standard Normal: the inverse root of the Hessian at the mode."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.target import Target
from torchgmm.core.linalg import finite
from torchgmm.core.models import ModelSpec
from torchgmm.families.gaussian.parameters import Parameters

_STEP = 1e-4
_LEAST_CURVATURE = 0.02  # as a share of what known labels would give
_MOST_CURVATURE = 1e8  # beyond it, rounding the root to float32 would change its determinant
_PADDED_UP_TO = 127  # parameters; smaller roots of like size share one product


def paired_noise(seed: list[int], draws: int, width: int, device: torch.device) -> Tensor:
    """(draws, width) in antithetic pairs. All fits share it, so none depends on which others are in its batch."""
    noise = torch.as_tensor(np.random.default_rng(seed).standard_normal((width, draws // 2)), device=device).T
    return torch.stack([noise, -noise], 1).flatten(0, 1)


def _gradients(
    target: Target, fits: Sequence[ModelSpec], modes: Sequence[Parameters], axes: list[np.ndarray]
) -> list[Tensor]:
    """For each fit, the gradient after a step along each of its listed `axes`; -1 is no step."""
    counts, chart = [len(own) for own in axes], target.chart(fits, modes)
    sizes, chart = chart.sizes, chart.repeat(np.array(counts))
    moved = chart.layout.tensor(np.concatenate(axes))[:, None] == torch.arange(chart.width, device=chart.layout.device)
    z = (moved.double() * _STEP).requires_grad_()
    point = chart(z)
    density = target.log_likelihood(chart.layout, point) + target.log_prior(chart, point) + point.log_jacobian
    parts = torch.autograd.grad(density.sum(), z)[0].split(counts)
    return [part[:, :size] for part, size in zip(parts, sizes.tolist(), strict=True)]


def whiteners(target: Target, fits: Sequence[ModelSpec], modes: Sequence[Parameters]) -> list[tuple[Tensor, float]]:
    """Each symmetric root's lower triangle, row by row in float32, and its log determinant."""
    pieces = []
    for f, fit in enumerate(fits):
        axes = np.arange(-1, fit.n_parameters(target.source.d, target.equal_weights))
        pieces += [(f, part) for part in np.array_split(axes, min(int(len(axes) * target.load(fit)) + 1, len(axes)))]
    rows = defaultdict(list)
    for batch in target.batches([fits[f] for f, _ in pieces], np.array([len(axes) for _, axes in pieces])):
        owners, moves = zip(*(pieces[place] for place in batch), strict=True)
        found = _gradients(target, [fits[f] for f in owners], [modes[f] for f in owners], list(moves))
        for f, gradients in zip(owners, found, strict=True):
            rows[f].append(gradients)
    return [_inverse_root(torch.cat(rows.pop(f))) for f in range(len(fits))]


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


class Colouring:
    """From whitened coordinates u (F, draws, width) to the chart's. A fit without a whitener keeps its own."""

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
        return _Symmetric.apply(u, self.groups)


class _Symmetric(torch.autograd.Function):
    """A symmetric map is its own adjoint, which spares autograd a copy of u for each group."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, groups: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.groups, z = groups, u.clone()
        for fits, roots in groups:
            z[fits, :, : roots.shape[1]] = u[fits, :, : roots.shape[1]] @ roots
        return z

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Symmetric.apply(upstream, ctx.groups), None
