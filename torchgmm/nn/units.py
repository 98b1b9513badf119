"""A mixture's parameters in the units of the data, from the centred and scaled "working" coordinates of its fit.

Under +t and +log these are the locations and scale matrices, on the log scale where that is used. See `moments`.
"""

import torch
from torch import Tensor

from torchgmm.core.linalg import spectrum, variances_along
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters


def column_units(transform: Transform) -> Tensor:
    """(d,) the length of one working unit along each reported column."""
    if transform.projection is None:
        return transform.scale
    unit = torch.ones_like(transform.scale) if transform.standardized else transform.scale
    return unit[:1].expand(transform.d)


def of_coordinates(transform: Transform) -> tuple[Tensor, Tensor]:
    """The centre (d,) and the unit by which a module's parameters differ from working coordinates.

    They are in the reported units, which are the same for all fits, except that z-scores stay z-scores.
    """
    reported = of_reported_rows(transform)
    if transform.standardized:
        return torch.zeros_like(reported.centre), torch.ones_like(reported.scale[0])
    return reported.centre, reported.scale[0]


def column_keys(transform: Transform) -> list[str] | list[int]:
    """The name of each column that is used, or its index where the input had no names."""
    kept, names = transform.columns.tolist(), transform.names
    return kept if names is None else [names[column] for column in kept]


def coordinate_keys(transform: Transform) -> list[str] | list[int]:
    """The same for each reported coordinate."""
    return column_keys(transform) if transform.projection is None else [f"PC{axis + 1}" for axis in range(transform.d)]


def unlogged(values: Tensor, transform: Transform) -> Tensor:
    """Values (..., kept) of the used columns, with any logs undone."""
    if transform.log_floor is None:
        return values
    logged = transform.log_columns
    return torch.where(logged, values.where(logged, 0.0).exp(), values)


def of_reported_rows(transform: Transform) -> Transform:
    """The map to working coordinates from rows in the space of `means`."""
    unit = column_units(transform)
    centre = transform.centre if transform.projection is None else torch.zeros_like(unit)
    columns = torch.arange(transform.d, device=unit.device)
    return Transform(transform.d, None, columns, centre, unit, transform.standardized, log_floor=transform.log_floor)


def means(p: Parameters, transform: Transform) -> Tensor:
    scaled = p.mean * column_units(transform)
    return scaled + transform.centre if transform.projection is None else scaled


def covariances(p: Parameters, transform: Transform) -> Tensor:
    units, dense = column_units(transform), p.covariance()
    return (dense + dense.mT) * (units[:, None] * units / 2)


def volume(p: Parameters, transform: Transform) -> Tensor:
    return (p.log_determinant() / transform.d + 2 * column_units(transform).log().mean()).exp()


def shape(p: Parameters, transform: Transform) -> Tensor:
    if _axes_change(p, transform):
        variance = variances_along(orientation(p, transform), covariances(p, transform))
    elif p.noise is None:
        variance = p.variance * column_units(transform).square()
    else:
        outside = p.noise[:, None].expand(-1, transform.d - p.variance.shape[1])
        variance = torch.cat([p.variance, outside], 1) * column_units(transform).square()
    return variance / volume(p, transform)[:, None]


def orientation(p: Parameters, transform: Transform) -> Tensor:
    if p.axes is None:
        return torch.diag_embed(torch.ones_like(p.mean))
    if _axes_change(p, transform):
        return spectrum(covariances(p, transform).detach())[1]
    if p.noise is None:
        return p.axes
    complement = torch.linalg.qr(p.axes.detach(), mode="complete")[0][..., p.axes.shape[2] :]
    return torch.cat([p.axes, complement], 2)


def _axes_change(p: Parameters, transform: Transform) -> bool:
    """Undoing z-scores stretches each column by its own factor, so principal axes must be found again."""
    return p.axes is not None and transform.standardized and transform.projection is None
