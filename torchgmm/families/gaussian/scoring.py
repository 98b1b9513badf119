"""Log joint densities of one mixture by the fast routes, without autograd."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.models import MODELS, ModelSpec
from torchgmm.core.tensors import all_alike, each
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.families.gaussian.missing import marginals
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes import choice
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.routes.densities import Density, SquaresDensity

FLOAT64_UP_TO = 1e4  # cancellation that a score in float64 may bear


class Scorer:
    """Set up once for about `rows` rows in all, then call on chunks of `self.rows`."""

    def __init__(self, p: Parameters, dtype: torch.dtype, rows: int) -> None:
        self.p = p = each(lambda field: field.detach().double(), p)
        self.k, d = p.mean.shape
        self.dtype, self.n_rows = dtype, rows
        self.shares_axes = p.noise is None and all_alike(p.axes)
        self.layout = Layout(
            [ModelSpec(MODELS["VVE" if self.shares_axes and self.k > 2 else "VVV"], self.k)], p.mean.device
        )
        spread = p.weight @ (p.mean.square() + (p.variance if p.axes is None else p.variance.mean(1, keepdim=True)))
        self.cancellation = choice.cancellation(self.layout, p, spread)
        self.route = self._route(Route.SPHERICAL if p.axes is None and d > 3 and all_alike(p.variance.T) else None)
        width = d * d // 2 if self.route[0] == Route.FEATURES and p.axes is not None else d
        self.rows = max(2 * tile_cells(p.mean.device) // max(self.k, width), 256)

    def _route(self, shortcut: Route | None) -> tuple[Route, torch.dtype]:
        return choice.choose(self.layout, self.p, self.dtype, self.cancellation, FLOAT64_UP_TO, False, shortcut)[0][:2]

    def _density(self, route: Route, dtype: torch.dtype) -> tuple[Density, torch.dtype]:
        if route == Route.FEATURES and self.p.axes is None and max(self.k, 4) <= self.p.mean.shape[1]:
            return SquaresDensity(self.p, dtype), dtype
        return choice.density(route, self.layout, self.p, dtype, self.n_rows), dtype

    @cached_property
    def _whole(self) -> tuple[Density, torch.dtype]:
        return self._density(*self.route)

    @cached_property
    def _relative(self) -> tuple[Density, torch.dtype]:
        shared = self.shares_axes and all_alike(self.p.variance)
        return self._density(*self._route(Route.LINEAR)) if shared else self._whole

    def __call__(self, x: Tensor) -> Tensor:
        """(m, K) for rows x (m, d) in working coordinates. NaN is a missing cell."""
        return marginals.log_joint(self.p, x.detach(), self.complete) if x.sum().isnan() else self.complete(x)

    def complete(self, x: Tensor, normalised: bool = True) -> Tensor:
        """The same for rows that are known to be complete; up to a constant per row unless `normalised`."""
        density, dtype = self._whole if normalised else self._relative
        joint = torch.empty(self.k, len(x), dtype=dtype, device=x.device)
        if len(x):
            density(Tile(x.detach().to(dtype)), joint)
        return joint.mul_(math.log(2)).T.to(x.dtype)


def log_joint(p: Parameters, x: Tensor) -> Tensor:
    scorer = Scorer(p, x.dtype, len(x))
    return torch.cat([scorer(part) for part in x.split(scorer.rows)])
