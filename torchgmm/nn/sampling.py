"""Drawing rows from a mixture."""

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.sampling import draw_rows, normal, uniform_source
from torchgmm.nn import units

NOISE = -1  # the component of a row that is drawn from the background


def draw(
    p: Parameters, background: Background | None, transform: Transform, n: int, seed: int | None
) -> tuple[Tensor, Tensor]:
    """n rows over the kept input columns, and the component of each."""
    uniform = uniform_source(p.mean.device, seed)
    components = torch.searchsorted(p.weight.cumsum(0)[:-1], uniform(n), right=True)
    rows = draw_rows(p, components, uniform)
    if background is not None:
        noise = (uniform(n) < background.share).nonzero()[:, 0]
        rows[noise] = background.low.lerp(background.high, uniform(len(noise), transform.d))
        components[noise] = NOISE
    if (axes := transform.projection) is not None:
        if transform.residual_variance is None:
            rows = rows @ axes.T
        else:
            residual = normal(uniform, n, len(axes)).mul_(transform.residual_variance**0.5)
            rows = residual.addmm_(rows - residual @ axes, axes.T)
    return units.unlogged(rows.mul_(transform.scale).add_(transform.centre), transform), components
