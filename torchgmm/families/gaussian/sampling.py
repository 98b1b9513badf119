"""Drawing rows from Gaussian or t components, in working coordinates."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian.parameters import Parameters

Uniform = Callable[..., Tensor]


def uniform_source(device: torch.device, seed: int | None) -> Uniform:
    """A function from a shape to float64 draws in [0, 1). On a CPU, NumPy's generators are much the quicker."""
    if device.type == "cpu":
        rng = np.random.Generator(np.random.SFC64(seed))
        return lambda *size: torch.from_numpy(rng.random(size))
    generator = torch.Generator(device)
    generator.seed() if seed is None else generator.manual_seed(seed)
    return lambda *size: torch.rand(size, generator=generator, dtype=torch.float64, device=device)


def normal(uniform: Uniform, *size: int) -> Tensor:
    """By the inverse CDF, which torch vectorises in float64, as it does not `normal_`."""
    return uniform(*size).mul_(2).sub_(1 - 2**-53).erfinv_().mul_(2**0.5)


def draw_rows(p: Parameters, components: Tensor, uniform: Uniform) -> Tensor:
    """(m, d) a row from each of the listed components."""
    d = p.mean.shape[1]
    rows, sd = p.mean.new_empty(len(components), d), p.variance.sqrt()
    size = max(tile_cells(rows.device) // (4 * d), 256)
    if p.axes is None:
        for tile, own in zip(rows.split(size), components.split(size), strict=True):
            torch.addcmul(p.mean.index_select(0, own), normal(uniform, *tile.shape), sd.index_select(0, own), out=tile)
    else:
        counts = components.bincount(minlength=len(p.weight)).tolist()
        for k, members in enumerate(components.int().argsort(stable=True).split(counts)):
            for tile in members.split(4 * size):
                white = normal(uniform, len(tile), d)
                coloured = _coloured(white, p.axes[k], sd[k], None if p.noise is None else p.noise[k].sqrt())
                rows.index_copy_(0, tile, coloured.add_(p.mean[k]))
    return rows if p.dof is None else p.mean[components].lerp_(rows, _stretches(p.dof[components], uniform)[:, None])


def _stretches(dof: Tensor, uniform: Uniform) -> Tensor:
    """√(ν / χ²_ν), which turns a Gaussian offset into a t one. torch's gamma sampler takes no generator."""
    rng = np.random.default_rng(int(uniform(1) * 2**53))
    return (dof / torch.from_numpy(rng.chisquare(dof.numpy(force=True))).to(dof.device)).sqrt_()


def _coloured(white: Tensor, axes: Tensor, sd: Tensor, noise_sd: Tensor | None) -> Tensor:
    """Standard normal rows, given one component's covariance."""
    if noise_sd is None:
        return white @ (axes * sd).T
    inside = (white @ axes) * (sd - noise_sd)
    return white.mul_(noise_sd).addmm_(inside, axes.T)
