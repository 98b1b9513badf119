"""The means of missing cells given the rest of their rows, in the data's units."""

import math

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.data.transform import Transform
from torchgmm.em.tiles import tile_cells
from torchgmm.families.gaussian.missing import marginals
from torchgmm.families.gaussian.missing.conditional import cells_per_row, complete
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import units


def cluster_means(p: Parameters, transform: Transform, rows: Tensor, posterior: Tensor) -> Tensor:
    """(m, d) for working rows. Under +log+t a logged cell has no mean, and gets its geometric mean."""
    means = marginals.conditional_means(p, rows, posterior) * transform.scale + transform.centre
    means = units.unlogged(means, transform)
    if transform.log_floor is None or p.dof is not None:
        return means
    missing = rows.isnan()
    size = max(2 * tile_cells(rows.device) // cells_per_row(p, int(missing.sum(1).max())), 16)
    for column in (transform.log_columns & missing.any(0)).nonzero()[:, 0].tolist():
        for part in missing[:, column].nonzero()[:, 0].split(size):
            found = _log_normal_means(p, transform, rows[part].double(), column)
            means[part, column] = (found.T * posterior[part]).sum(1)
    return means


def _log_normal_means(p: Parameters, transform: Transform, rows: Tensor, column: int) -> Tensor:
    """(K, m) each component's mean for one logged column, which all these rows miss."""
    missing = rows.isnan()
    others = missing & (torch.arange(rows.shape[1], device=rows.device) != column)
    completion = complete(p, rows, missing)
    # Knowing one more cell divides the volume of what is unknown by that cell's own spread.
    variance = (2 * (completion.log_volume - complete(p, rows.nan_to_num(), others).log_volume)).exp() / (2 * math.pi)
    mean, scale = completion.offset[..., column] + p.mean[:, column, None], transform.scale[column]
    return (transform.centre[column] + scale * mean + scale**2 * variance / 2).exp()


def noise_means(background: Background, transform: Transform) -> Tensor:
    """(d,) the same for every row, since the columns of uniform noise are independent."""
    low, high = (end * transform.scale + transform.centre for end in (background.low, background.high))
    of_exponential = (units.unlogged(high, transform) - units.unlogged(low, transform)) / (high - low)
    return torch.where(transform.log_columns, of_exponential, (low + high) / 2)
