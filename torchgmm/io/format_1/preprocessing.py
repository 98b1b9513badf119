"""The `preprocessing` keys, which mixtures and results share."""

import math
from collections.abc import Mapping

from torch import Tensor

from torchgmm.data.transform import Transform
from torchgmm.io.archive import Header, Tensors, check_values, nest
from torchgmm.io.format_1.items import items_header, with_read_items


def transform_tensors(transform: Transform) -> Tensors:
    tensors = {
        "columns": transform.columns,
        "centre": transform.centre,
        "scale": transform.scale,
        "projection": transform.projection,
        "log_floor": transform.log_floor,
    }
    return nest("preprocessing", tensors)


def transform_header(transform: Transform) -> Header:
    header = {
        "width": transform.width,
        "names": transform.names,
        "standardized": transform.standardized,
        "residual_variance": transform.residual_variance,
    }
    # This key makes the file version 2, so it is written only where there are no-data codes.
    return header | items_header(transform) | ({"missing": transform.missing} if transform.missing else {})


def read_transform(tensors: Mapping[str, Tensor], header: Header) -> Transform:
    transform = Transform(
        width=header["width"],
        names=None if header["names"] is None else tuple(header["names"]),
        columns=tensors["preprocessing.columns"],
        centre=tensors["preprocessing.centre"],
        scale=tensors["preprocessing.scale"],
        standardized=header["standardized"],
        projection=tensors.get("preprocessing.projection"),
        residual_variance=header["residual_variance"],
        missing=tuple(map(float, header.get("missing", ()))),
        log_floor=tensors.get("preprocessing.log_floor"),
    )
    return with_read_items(transform, header)


def check_transform(transform: Transform) -> None:
    """Refuse a loaded transform that no fit could have made."""
    check_values(transform_tensors(transform), positive=["preprocessing.scale"])
    columns, projection, residual = transform.columns.tolist(), transform.projection, transform.residual_variance
    if columns != sorted(set(columns) & set(range(transform.width))):
        raise ValueError(f"preprocessing.columns are not rising positions below {transform.width}")
    per_column = (transform.centre, transform.scale, projection, transform.log_floor)
    if any(len(tensor) != len(columns) for tensor in per_column if tensor is not None):
        raise ValueError(f"the preprocessing is not of {len(columns)} columns throughout")
    if transform.log_floor is not None and not transform.log_floor.min() >= 0 < transform.log_floor.max():
        raise ValueError("preprocessing.log_floor is negative, or is 0 throughout")
    if residual is not None and not 0 < residual < math.inf:
        raise ValueError(f"preprocessing.residual_variance is {residual}")
