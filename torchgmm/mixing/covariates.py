"""Weights that depend on each row's covariates z, through a multinomial logit (latent class regression).

A row's weights are the softmax of log w_k + γ_k · (1, z), where w_k is the usual weight. So a start with no γ is the
plain mixture, and the halves of a split component can keep their parent's γ.

The M-step improves γ without maximising. The log of the softmax's normaliser changes by at most half the sum, over the
components, of what each one's logistic regression against the rest changes by under twice the step (Cauchy-Schwarz for
two components). So half of a safe step in each of those regressions never lowers the likelihood, and they need only
statistics that add over rows and lie along the components.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import identity
from torchgmm.core.logit import Regression, standardised
from torchgmm.core.products import product
from torchgmm.core.tensors import each
from torchgmm.data.source import Source
from torchgmm.data.variables import Design
from torchgmm.em.batch import FitBatch
from torchgmm.em.reseeding import EMPTY
from torchgmm.em.softmax import Softmax
from torchgmm.em.tiles import over_slabs, tile_cells
from torchgmm.mixing.base import Around, Mixing, Rows

_LEAST_LOG_WEIGHT = -64.0  # in base 2, for the statistics, which denormal numbers would slow down


class Slopes(NamedTuple):
    """Three values of γ, each (C, 1 + q)."""

    current: Tensor  # that go with the fits' parameters
    proposed: Tensor  # for the next step
    earlier: Tensor  # what was proposed for this one, from which momentum extrapolates


@dataclass(frozen=True, eq=False, kw_only=True)
class WithCovariates(Around):
    """It serves one table on one rank, in any coordinates, and that table's samples."""

    design: Design
    table: Source
    z: Tensor  # (1 + q, the table's rows) ones above uncorrelated z-scores; 0 for a row that is not fitted
    unscale: Tensor  # (1 + q, 1 + q) from coefficients on z to those on the design
    radius: float  # the largest length of a row's z
    held: bool = False  # whether γ are the whole coefficients, and stay as they are
    by_row = True

    @classmethod
    def of(cls, design: Design, matrix: np.ndarray, table: Source) -> "WithCovariates":
        """`matrix` is the design's. Its rows with NaN must have no weight in the table."""
        fitted = table.row_weights().cpu().numpy() > 0
        scores, unscale = standardised(matrix[fitted], design.terms)
        root = np.transpose(np.linalg.qr(scores, "r")) / len(scores) ** 0.5
        whitener = np.linalg.inv(root * np.sign(root.diagonal()))
        z = np.zeros((scores.shape[1], len(matrix)))
        z[:, fitted] = whitener @ scores.T
        radius = float(np.linalg.norm(z, axis=0).max())
        rows, units = (torch.from_numpy(own).to(table.device) for own in (z, whitener @ unscale))
        return cls(inner=Mixing(), design=design, table=table, z=rows, unscale=units, radius=radius)

    def over(self, inner: Mixing) -> "WithCovariates":
        return replace(self, inner=inner)

    def n_slopes(self, k: int) -> int:
        return (k - 1) * (len(self.z) - 1)

    def at(self, source: Source, fits: FitBatch) -> "Regressions":
        count, size = len(fits.layout.owner), len(self.z)
        slopes = fits.mixing or Slopes(*self.z.new_zeros(3, count, size))
        sums, places = self.z.new_zeros(count, size + size * size), torch.arange(count, device=self.z.device)
        return Regressions(inner=self.inner, of=self, z=self._z_of(source), slopes=slopes, sums=sums, places=places)

    def stepped(self, source: Source, fits: FitBatch, reach: Tensor | None) -> "Regressions":
        now = self.at(source, fits)
        _, proposed, earlier = now.slopes
        current = proposed if reach is None else earlier.lerp(proposed, reach[:, None])
        return replace(now, slopes=Slopes(current, proposed, proposed))

    def coefficients(self, weight: Tensor, slopes: Tensor) -> Tensor:
        """(C, 1 + q) on z, with the weights in their intercepts."""
        return slopes if self.held else _with_intercepts(slopes, weight.log())

    def regression(self, weight: Tensor, slopes: Slopes | None) -> Regression:
        own = self.z.new_zeros(len(weight), len(self.z)) if slopes is None else slopes.current
        return Regression(self.design, self.coefficients(weight, own) @ self.unscale)

    def slopes(self, weight: Tensor, regression: Regression) -> Slopes:
        """The inverse of `regression`."""
        on_z = torch.linalg.solve(self.unscale, regression.coefficients.to(weight.device), left=False)
        return Slopes(*[_with_intercepts(on_z, -weight.log())] * 3)

    def _z_of(self, source: Source) -> Tensor:
        if source.n_rows == self.table.n_rows:
            return self.z
        if Slopes not in source.cache:  # a sample keeps its rows' keys and their order
            pool = self.table.pool
            places = torch.from_numpy(pool.positions[np.isin(pool.keys, source.pool.keys)])
            source.cache[Slopes] = self.z[:, places.to(self.z.device)]
        return source.cache[Slopes]


def _with_intercepts(slopes: Tensor, more: Tensor) -> Tensor:
    return torch.cat([slopes[:, :1] + more[:, None], slopes[:, 1:]], 1)


def _by_k(layout: Layout, values: Tensor) -> list[Tensor]:
    """Views (..., fits, K, m) of `values` (..., C, m), one for each stretch of fits with the same K."""
    parts = values.split([k * fits for k, fits in layout.groups], -2)
    return [part.unflatten(-2, (fits, k)) for part, (k, fits) in zip(parts, layout.groups, strict=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Regressions(Around):
    """The weights of some fits for one E-step, and the statistics that it adds up for them."""

    of: WithCovariates
    z: Tensor  # of the source's rows
    slopes: Slopes  # of the whole batch, as are
    sums: Tensor  # each component's gradient (1 + q), and then its curvature, flattened
    places: Tensor  # the components, in that batch, of the fits at hand

    @property
    def gradient(self) -> Tensor:
        """(C, 1 + q) that of the log-likelihood in γ, once the E-step is over."""
        return self.sums[:, : len(self.z)]

    def select(self, components: Tensor) -> "Regressions":
        return replace(self, places=self.places[components])

    def assign(
        self, softmax: Softmax, layout: Layout, weight: Tensor, rows: Rows, hard: bool, normalise: bool
    ) -> tuple[Tensor, Tensor | None]:
        joint = softmax.joint
        z, share = rows.columns(self.z).to(joint.dtype), weight / layout.pool(weight)
        coefficients = self.of.coefficients(share, self.slopes.current[self.places]) / math.log(2)
        prior = product(coefficients.to(z.dtype), z)
        joint.sub_(share.log2().to(z.dtype)[:, None])
        for part, own in zip(_by_k(layout, prior), _by_k(layout, joint), strict=True):
            own.add_(part.sub_(part.amax(-2, keepdim=True)))
            total = part.clamp_min_(_LEAST_LOG_WEIGHT).exp2_().sum(-2, keepdim=True)
            part.div_(total)
            own.sub_(total.log2_())
        found = self.inner.assign(softmax, layout, weight, rows, hard, normalise)
        if normalise:
            self._add(layout, joint, prior, z)
        return found

    def _add(self, layout: Layout, responsibilities: Tensor, prior: Tensor, z: Tensor) -> None:
        """A row counts as much as its responsibilities add up to, which allows for its weight and for noise."""
        expected = prior.clone()
        for part, own in zip(_by_k(layout, expected), _by_k(layout, responsibilities), strict=True):
            part.mul_(own.sum(-2, keepdim=True))
        variance = prior.neg_().add_(1 + 4 * torch.finfo(z.dtype).eps).mul_(expected)  # not to be understated near 1
        size, sums = len(self.z), self.sums[self.places]
        sums[:, :size] -= over_slabs(product(expected.sub_(responsibilities), z.mT))
        step = max(8 * tile_cells(z.device) // (z[..., 0].numel() * size), 64)
        for own, some in zip(variance.split(step, -1), z.split(step, -1), strict=True):
            sums[:, size:] += over_slabs(product(own, (some.unsqueeze(-2) * some.unsqueeze(-3)).flatten(-3, -2).mT))
        self.sums[self.places] = sums

    def kept(self, fits: FitBatch, accepted: np.ndarray) -> Slopes:
        if self.of.held:
            return self.slopes
        layout, n_k, weight, size = fits.layout, fits.statistics.n_k, fits.parameters.weight, len(self.z)
        curvature = self.sums[:, size:].view(-1, size, size)
        ridge = 1e-12 * (n_k + 1)[:, None, None] * identity(curvature)  # a sample may lack some level altogether
        step = torch.linalg.solve_ex(curvature + ridge, self.gradient)[0]
        # A step that moves no row's log odds by more than t changes the curvature by at most exp(t).
        reach = torch.linalg.vector_norm(step, dim=1, keepdim=True).mul_(self.of.radius).clamp_min_(1e-100)
        proposed = self.slopes.current + step * (reach.log1p() / reach / 2)
        # The weights are about to take a step of their own, which the intercepts must not repeat.
        proposed = _with_intercepts(proposed, (weight / n_k * layout.pool(n_k) / layout.pool(weight)).log())
        new = self.slopes._replace(proposed=proposed.where(n_k[:, None] > EMPTY, 0.0))
        if fits.mixing is None or accepted.all():
            return new
        flags = layout.tensor(accepted[layout.owner, None])
        return each(lambda now, before: now.where(flags, before), new, fits.mixing)
