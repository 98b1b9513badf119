"""What turns the densities and moments of rows with zeros in their missing cells into the exact ones.

Raising a log density to its maximum over the missing cells, and adding the log volume there, integrates them out.
"""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgmm.core.products import product
from torchgmm.data.source import Source
from torchgmm.families.gaussian.missing.conditional import LOG_2PI
from torchgmm.families.gaussian.missing.elimination import inverse_root
from torchgmm.families.gaussian.missing.patterns import Group
from torchgmm.families.gaussian.missing.rows import Piece
from torchgmm.families.gaussian.parameters import Parameters, Statistics
from torchgmm.families.gaussian.routes.densities import HALF


class Correction(Protocol):
    def density(self, piece: Piece, x: Tensor, joint: Tensor) -> None:
        """Add to the base-2 logs `joint` (C, n) of the piece's incomplete rows `x`."""

    def add(self, piece: Piece, r: Tensor, covariance_weight: Tensor) -> None:
        """Take in the rows that `density` saw last: their conditional means under r, and then their covariances."""

    def log_volumes(self, piece: Piece) -> Tensor:
        """(C, n) the part of what `density` added that does not depend on the observed values."""

    def finish(self, source: Source) -> tuple[Tensor, Tensor, Tensor]:
        """What rounded coefficients took from each component's logs, then what to add to Σ r x and to Σ r xx'."""


def corrected(s: Statistics, first: Tensor, second: Tensor) -> Statistics:
    shift = first / s.n_k.clamp_min(1e-300)[:, None]
    middle = s.mean + shift / 2
    if second.ndim == 2:
        return Statistics(s.n_k, s.mean + shift, s.scatter + second - 2 * first * middle)
    moved = first[:, :, None] * middle[:, None]
    return Statistics(s.n_k, s.mean + shift, (s.scatter + second).sub_(moved + moved.mT))


class DiagonalCorrection:
    """The mask is one more block of features."""

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        self.p, self.sums = p, p.mean.new_zeros(2, *p.mean.shape)  # the weights of means, and of covariances
        self.exact = HALF * (p.mean.square() / p.variance + p.variance.log() + LOG_2PI)
        self.gain = self.exact.to(dtype)

    def density(self, piece: Piece, x: Tensor, joint: Tensor) -> None:
        self.gaps = piece.missing.to(x.dtype)
        joint += product(self.gain, self.gaps.T)

    def add(self, piece: Piece, r: Tensor, covariance_weight: Tensor) -> None:
        means = product(r, self.gaps)
        self.sums[0] += means
        self.sums[1] += means if covariance_weight is r else product(covariance_weight, self.gaps)

    def log_volumes(self, piece: Piece) -> Tensor:
        return product((HALF * (self.p.variance.log() + LOG_2PI)).to(self.gaps.dtype), self.gaps.T)

    def finish(self, source: Source) -> tuple[Tensor, Tensor, Tensor]:
        (n_k, spread), p = source.total(self.sums), self.p
        return ((self.exact - self.gain) * n_k).sum(1), n_k * p.mean, n_k * p.mean.square() + spread * p.variance


class FullCorrection:
    """With precision L, the missing cells M have covariance inv(L[M, M]), and mean that times (L(mean - x))[M].

    Components are the last axis of everything here, so that small eliminations are elementwise operations. Missing
    cells are in units that give L a unit diagonal: the commonest patterns, of one cell, then have no rounding to share.
    """

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        assert p.axes is not None
        c, d = p.mean.shape
        precision = torch.bmm(p.axes * (HALF / p.variance)[:, None], p.axes.mT)
        self.unit = precision.diagonal(dim1=1, dim2=2).T.contiguous().rsqrt_()
        slopes = torch.cat([torch.bmm(precision, p.mean[:, :, None]), precision.neg_()], 2)
        self.exact = slopes.flatten(1).T.contiguous().view(d, d + 1, c).mul_(self.unit[:, None])
        self.slopes = self.exact.to(dtype)
        self.precision = (self.exact[:, 1:] * -self.unit).to(dtype).view(d * d, c)
        self.log_width = (self.unit * math.sqrt(2 * math.pi * HALF)).log2_().to(dtype)
        self.mixed, self.hidden = p.mean.new_zeros(d, (d + 1) * c), p.mean.new_zeros(d * d, c)

    def density(self, piece: Piece, x: Tensor, joint: Tensor) -> None:
        patterns, c = piece.patterns, len(joint)
        rows = pad(pad(x, (1, 0), value=1.0), (0, 0, 0, 1))
        self.blocks = rows.index_select(0, patterns.slot_row).view(len(patterns.column), -1, rows.shape[1])
        slots = product(self.blocks, self.slopes.index_select(0, patterns.column))
        slopes = slots.view(-1, c).index_select(0, patterns.slot).split([g.m * g.rows for g in patterns.groups])
        gain = x.new_empty(len(x), c)
        self.log_roots: list[Tensor] = []  # of each group's patterns
        parts = zip(patterns.groups, slopes, gain.split([g.rows for g in patterns.groups]), strict=True)
        self.solved = [self._whiten(group, slope.view(group.m, -1, c), out) for group, slope, out in parts]
        joint += gain.T

    def _whiten(self, group: Group, slope: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The roots by pattern and by row, and the whitened slopes, whose squares go to `gain` with the log volume."""
        m = group.m
        root, log_root = inverse_root(self.precision.index_select(0, group.block).view(m, m, group.patterns, -1))
        log_root += self.log_width.index_select(0, group.columns).view_as(root[0]).sum(0)
        self.log_roots.append(log_root)
        if group.pattern is None:
            own = root
            gain.copy_(log_root)
        else:
            own = root.index_select(2, group.pattern)
            torch.index_select(log_root, 0, group.pattern, out=gain)
        whitened = own[:, 0] * slope[0]
        for j in range(1, m):
            whitened[j:].addcmul_(own[j:, j], slope[j])
        for part in whitened:
            gain.addcmul_(part, part)
        return root, own, whitened

    def log_volumes(self, piece: Piece) -> Tensor:
        groups = zip(piece.patterns.groups, self.log_roots, strict=True)
        return torch.cat([own if group.pattern is None else own[group.pattern] for group, own in groups]).T

    def add(self, piece: Piece, r: Tensor, covariance_weight: Tensor) -> None:
        patterns, c = piece.patterns, len(r)
        groups = patterns.groups
        weighted, pairs = r.new_empty(len(patterns.slot), c), r.new_empty(sum(patterns.pair_sizes), c)
        outputs = iter(pairs.split(patterns.pair_sizes))
        sizes = [g.rows for g in groups]
        shares = r.T.contiguous().split(sizes)
        spreads = iter(shares if covariance_weight is r else covariance_weight.T.contiguous().split(sizes))
        cells = weighted.split([g.m * g.rows for g in groups])
        for group, (root, own, whitened), share, out in zip(groups, self.solved, shares, cells, strict=True):
            m = group.m
            mean = own[-1] * whitened[-1]
            for i in range(m - 1):
                mean[: i + 1].addcmul_(own[i, : i + 1], whitened[i])
            out = torch.mul(mean, share, out=out.view_as(mean))
            second = torch.mul(mean[:, None], out, out=next(outputs).view_as(own))
            share = next(spreads)
            if group.by_pattern is not None:
                share, second = group.by_pattern.sums(share), next(outputs).view_as(root).zero_()
            for i in range(m):
                line = root[i, : i + 1]
                second[: i + 1, : i + 1].addcmul_(line[:, None], line * share, value=HALF)
        patterns.by_pair.add(self.hidden, pairs)
        slots = weighted.index_select(0, patterns.slot_cell).view(len(self.blocks), -1, c)
        patterns.by_column.add(self.mixed, product(self.blocks.mT, slots).flatten(1))

    def finish(self, source: Source) -> tuple[Tensor, Tensor, Tensor]:
        d, unit = len(self.unit), self.unit
        mixed, hidden = source.total(self.mixed).view(d, d + 1, -1), source.total(self.hidden).view(d, d, -1)
        rounding = 2 * (self.exact - self.slopes).mul_(mixed).sum((0, 1))
        hidden.diagonal().mul_(0.5)
        half = torch.addcmul(mixed[:, 1:], hidden, unit).mul_(unit[:, None])
        return rounding, (mixed[:, 0] * unit).T, (half + half.transpose(0, 1)).permute(2, 0, 1)
