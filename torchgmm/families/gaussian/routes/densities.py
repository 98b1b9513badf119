"""Fast ways to the log joint densities (C, m) of a tile. All give base-2 logs: exp2 is the quickest exponential."""

import math
from typing import Protocol

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.products import product
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian import reference
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.features import feature_index, features

LOG2_E = math.log2(math.e)
HALF = 0.5 * LOG2_E  # a squared distance's share of a base-2 log density


class Density(Protocol):
    def __call__(self, tile: Tile, out: Tensor) -> None: ...


def _diagonal_coefficients(peak: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    square = variance.reciprocal().mul_(-HALF)
    linear = square * mean
    return torch.cat([(linear * mean).sum(1).add_(peak, alpha=LOG2_E)[:, None], linear.mul_(-2), square], 1)


def affine_root(p: Parameters, root: Tensor) -> Tensor:
    """(C, d + 1, q): [1, x] times this is (x - mean) times `root`."""
    return torch.cat([torch.bmm(p.mean[:, None], root).neg_(), root], 1)


class FeatureDensity:
    """A log density is linear in φ(x), so a whole grid is one matrix product."""

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        self.full = p.axes is not None
        if p.axes is None:
            self.exact = _diagonal_coefficients(reference.log_normaliser(p), p.mean, p.variance)
        else:
            d = p.mean.shape[1]
            root = affine_root(p, p.axes * p.variance.rsqrt()[:, None])
            form = torch.bmm(root, root.mT).mul_(-2 * HALF)
            form.diagonal(dim1=1, dim2=2).mul_(0.5)  # the other products stand twice in the matrix, once in φ
            self.exact = form.flatten(1).gather(1, feature_index(d, form.device)[0].expand(len(form), -1))
            self.exact[:, 0].add_(reference.log_normaliser(p), alpha=LOG2_E)
        self.coefficients = self.exact.to(dtype)

    def __call__(self, tile: Tile, out: Tensor) -> None:
        product(self.coefficients, features(tile, self.full), out)


class SquaresDensity(FeatureDensity):
    """For scoring a few diagonal components: with no moments to share φ(x), copying the rows into it does not pay."""

    def __call__(self, tile: Tile, out: Tensor) -> None:
        x, d = tile.x, tile.x.shape[1]
        constant, linear, square = self.coefficients.split([1, d, d], 1)
        product(linear, x.T, out).add_(product(square, (x * x).T)).add_(constant)


class RotatedDensity:
    """Components that share an orientation are diagonal once the rows are rotated, which is done once per fit."""

    def __init__(self, layout: Layout, p: Parameters, dtype: torch.dtype) -> None:
        assert p.axes is not None
        mean = torch.bmm(p.mean[:, None], p.axes)[:, 0]
        self.coefficients = _diagonal_coefficients(reference.log_normaliser(p), mean, p.variance).to(dtype)
        self.rotations = p.axes.index_select(0, layout.offsets[:-1]).mT.flatten(0, 1).to(dtype)
        self.groups = layout.groups

    def __call__(self, tile: Tile, out: Tensor) -> None:
        d = tile.x.shape[1]
        rows = max(2 * tile_cells(out.device) // len(self.rotations), 256)
        sizes = [k * fits for k, fits in self.groups]
        for x, joint in zip(tile.x.split(rows), out.split(rows, 1), strict=True):
            rotated = product(self.rotations, x.T).view(-1, d, len(x)).split([fits for _, fits in self.groups])
            for y, theta, part in zip(rotated, self.coefficients.split(sizes), joint.split(sizes), strict=True):
                constant, linear, square = theta.view(len(y), -1, 2 * d + 1).split([1, d, d], 2)
                lower = product(linear, y).add_(constant)
                torch.add(lower, product(square, y.square_()), out=part.view_as(lower))


class SubspaceDensity:
    """A spherical density, corrected along each component's few axes: linear in d."""

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        assert p.axes is not None and p.noise is not None
        q = p.variance.shape[1]
        # The mean is one more axis, so that one product serves both terms.
        self.axes = torch.cat([p.axes[..., :q].mT, p.mean[:, None]], 1).flatten(0, 1).to(dtype)
        self.shift = torch.bmm(p.mean[:, None], p.axes[..., :q]).mT.to(dtype)
        noise = HALF / p.noise[:, None]
        self.gain = (noise - HALF / p.variance)[:, :, None].to(dtype)
        peak = reference.log_normaliser(p)[:, None] * LOG2_E - noise * p.mean.square().sum(1, keepdim=True)
        self.peak, self.noise = peak.to(dtype), noise.to(dtype)

    def __call__(self, tile: Tile, out: Tensor) -> None:
        rows = max(2 * tile_cells(out.device) // len(self.axes), 256)
        for x, joint in zip(tile.x.split(rows), out.split(rows, 1), strict=True):
            y = product(self.axes, x.T).view(len(out), -1, len(x))
            inside = y[:, :-1].sub_(self.shift).square_().mul_(self.gain).sum(1)
            outside = torch.add(torch.linalg.vector_norm(x, dim=1).square_(), y[:, -1], alpha=-2)
            torch.addcmul(inside.add_(self.peak), self.noise, outside, value=-1, out=joint)


class CentredDensity:
    """The reference formula, a few rows at a time: nothing cancels, however tight and distant a component is."""

    def __init__(self, p: Parameters) -> None:
        self.p = p

    def __call__(self, tile: Tile, out: Tensor) -> None:
        rows = max(tile_cells(out.device) // self.p.mean.numel(), 16)
        for x, joint in zip(tile.x.split(rows), out.split(rows, 1), strict=True):
            torch.mul(reference.log_joint(self.p, x.double()).T, LOG2_E, out=joint)
