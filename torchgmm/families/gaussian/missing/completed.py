"""The subspace models' marginal densities, and moments of rows as each component completes them."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Segments
from torchgmm.core.products import product
from torchgmm.core.tensors import each, take
from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian.missing.conditional import LOG_2PI, Completion, complete
from torchgmm.families.gaussian.missing.elimination import pivots
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.densities import LOG2_E
from torchgmm.families.gaussian.routes.moments import ListedMoments, non_negligible, pack


class SubspaceMarginals:
    """With Σ = noise (I + W S W') and signs S, a row needs only S + W'W, W'z and z'z over its observed cells.

    Eliminating them as one matrix leaves the determinant in the first pivots, and the squared distance in the last.
    """

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        assert p.axes is not None and p.noise is not None
        q, scale = p.variance.shape[1], p.noise.rsqrt()[:, None]
        excess = p.variance / p.noise[:, None] - 1
        w = (p.axes[..., :q] * excess.abs().sqrt()[:, None]).permute(2, 0, 1)
        basis = torch.cat([w, -(p.mean * scale)[None]])
        self.constant = torch.cat([(line * basis[j:]).to(dtype) for j, line in enumerate(basis)]).flatten(0, 1)
        self.linear = (basis * scale).to(dtype).flatten(0, 1)
        self.signs = torch.where(excess < 0, -1.0, 1.0).T[:, :, None].to(dtype)
        self.precision, self.log_weight = scale.square().to(dtype), p.weight.log2()[:, None].to(dtype)
        self.per_cell = (-0.5 * LOG2_E * (p.noise.log() + LOG_2PI))[:, None].to(dtype)

    def __call__(self, x: Tensor, missing: Tensor, out: Tensor) -> None:
        c, q = len(out), len(self.signs)
        rows = max(4 * tile_cells(x.device) // (c * (q + 1) ** 2), 64)
        for part, gaps, joint in zip(x.split(rows), missing.split(rows), out.split(rows, 1), strict=True):
            observed = (~gaps).to(x.dtype)
            system = x.new_zeros(q + 1, q + 1, c, len(part))
            for j, line in enumerate(product(self.constant, observed.T).split([c * (q + 1 - j) for j in range(q + 1)])):
                system[j, j:] = line.unflatten(0, (-1, c))
            linear = product(self.linear, part.T).unflatten(0, (q + 1, c))
            system[:, q] += linear
            system[q, q].add_(linear[q]).addcmul_(self.precision, part.square().sum(1))
            system.diagonal().movedim(-1, 0)[:q] += self.signs
            found = pivots(system)
            deviance = found[:q].abs().log2_().sum(0).add_(found[q], alpha=LOG2_E)
            torch.add(torch.addcmul(self.log_weight, self.per_cell, observed.sum(1)), deviance, alpha=-0.5, out=joint)


class CompletedMoments(ListedMoments):
    """Moments about each component's mean, to which incomplete rows add their conditional ones."""

    def __init__(self, p: Parameters, dtype: torch.dtype) -> None:
        super().__init__(p.mean, p.axes is not None, None if p.noise is None else p.axes, dtype)
        self.p = p._replace(mean=self.origin)

    def add_completed(self, rows: Completion, r: Tensor, covariance_weight: Tensor) -> None:
        self.sums += self._sums(self.p, rows, r, covariance_weight)

    def add_listed(self, x: Tensor, missing: Tensor, r: Tensor, weight: Tensor | None) -> None:
        """For subspaces. In many dimensions a row belongs to few components, and only those pairs are completed."""
        p, cells = self.p, 2 * tile_cells(x.device)
        assert p.axes is not None
        owners, rows, roots = pack(r, non_negligible(r, weight), x.shape[1])
        step = max(cells // (x.shape[1] * max(rows.shape[1], p.variance.shape[1] * p.axes.shape[2])), 1)
        for first in range(0, len(owners), step):
            block = slice(first, first + step)
            owner = owners[block]
            runs = Segments(np.bincount(owner - owner[0]), x.device)
            own = each(lambda field: field.to(x.dtype), take(p, runs.tensor(owner)))
            share = roots[block].square()
            sums = self._sums(own, complete(own, x[rows[block]], missing[rows[block]]), share, share)
            self.sums[owner[0] : owner[-1] + 1] += runs.total(sums)

    def _sums(self, p: Parameters, rows: Completion, r: Tensor, covariance_weight: Tensor) -> Tensor:
        z = rows.offset
        weighted = z * r[:, :, None]
        if p.axes is None:
            second = (weighted * z).sum(1)
        elif p.noise is None:
            second = product(weighted.mT, z).flatten(1)
        else:
            along = product(product(z, p.axes).mT, weighted)
            second = torch.cat([along.flatten(1), (weighted * z).sum((1, 2))[:, None]], 1)
        second = second + rows.covariance(covariance_weight).flatten(1)
        return torch.cat([r.sum(1, keepdim=True), weighted.sum(1), second], 1)
