"""Log joint densities of one mixture by the fast routes, without autograd."""

import math

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, Fit
from torchgmm.core.tensors import Parameters, each
from torchgmm.passes import routes
from torchgmm.passes.densities import FeatureDensity
from torchgmm.passes.missing import marginals
from torchgmm.passes.products import product
from torchgmm.passes.routes import Route
from torchgmm.passes.tiles import WIDE, Tile, tile_cells


class _WideDiagonal(FeatureDensity):
    """Two products with the rows where they lie: with no moments to share φ(x), copying them into it does not pay."""

    def __call__(self, tile: Tile, out: Tensor) -> None:
        x, d = tile.x, tile.x.shape[1]
        constant, linear, square = self.coefficients.split([1, d, d], 1)
        product(linear, x.T, out).add_(product(square, (x * x).T)).add_(constant)


class Scorer:
    """Set up once for about `rows` rows in all, then call on chunks of `self.rows`."""

    def __init__(self, p: Parameters, dtype: torch.dtype, rows: int) -> None:
        self.p = p = each(lambda field: field.detach().double(), p)
        self.k, d = p.mean.shape
        shared = p.axes is not None and p.noise is None and self.k > 2 and bool((p.axes == p.axes[0]).all())
        layout = Layout([Fit(MODELS["VVE" if shared else "VVV"], self.k)], p.mean.device)
        spread = p.weight @ (p.mean.square() + (p.variance if p.axes is None else p.variance.mean(1, keepdim=True)))
        [(route, self.dtype, _)] = routes.choose(
            layout, p, dtype, routes.cancellation(layout, p, spread), 1e4, statistics=False
        )
        wide = route == Route.FEATURES and p.axes is None and d >= WIDE and self.k < d
        self.density = _WideDiagonal(p, self.dtype) if wide else routes.density(route, layout, p, self.dtype, rows)
        width = d * d // 2 if route == Route.FEATURES and p.axes is not None else d
        self.rows = max(2 * tile_cells(p.mean.device) // max(self.k, width), 256)

    def __call__(self, x: Tensor) -> Tensor:
        """(m, K) for rows x (m, d) in working coordinates. NaN is a missing cell."""
        return marginals.log_joint(self.p, x.detach(), self.complete) if x.sum().isnan() else self.complete(x)

    def complete(self, x: Tensor) -> Tensor:
        """The same for rows that are known to be complete."""
        joint = torch.empty(self.k, len(x), dtype=self.dtype, device=x.device)
        if len(x):
            self.density(Tile(x.detach().to(self.dtype)), joint)
        return joint.mul_(math.log(2)).T.to(x.dtype)


def log_joint(p: Parameters, x: Tensor) -> Tensor:
    scorer = Scorer(p, x.dtype, len(x))
    return torch.cat([scorer(part) for part in x.split(scorer.rows)])
