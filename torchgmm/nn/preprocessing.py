"""A Transform as a module's buffers, and as the tensors and header of a file."""

import math
from collections.abc import Mapping

from torch import Tensor

from torchgmm.data.transform import Transform
from torchgmm.io.archive import Header, Tensors, check_values, nest
from torchgmm.nn.parts import ExactBuffers

_TENSORS = ("columns", "centre", "scale", "projection")
_SETTINGS = ("width", "names", "standardized", "residual_variance")


def pack_transform(transform: Transform) -> tuple[Tensors, Header]:
    tensors = {name: tensor for name in _TENSORS if (tensor := getattr(transform, name)) is not None}
    settings = {name: getattr(transform, name) for name in _SETTINGS}
    # Format 1 has no place for codes, so a transform without any does not mention them.
    return tensors, settings | ({"missing": transform.missing} if transform.missing else {})


def unpack_transform(tensors: Mapping[str, Tensor], header: Header) -> Transform:
    fields: Header = {**tensors, **header, "names": None if header["names"] is None else tuple(header["names"])}
    fields["missing"] = tuple(map(float, header.get("missing", ())))
    return Transform(**fields)


def check_transform(transform: Transform) -> None:
    """Refuse a loaded transform that no fit could have made."""
    check_values(nest("preprocessing", pack_transform(transform)[0]), ["preprocessing.scale"])
    columns, projection, residual = transform.columns.tolist(), transform.projection, transform.residual_variance
    if columns != sorted(set(columns) & set(range(transform.width))):
        raise ValueError(f"preprocessing.columns are not rising positions below {transform.width}")
    if {len(transform.centre), len(transform.scale), len(columns if projection is None else projection)} != {
        len(columns)
    }:
        raise ValueError(f"the preprocessing is not of {len(columns)} columns throughout")
    if residual is not None and not 0 < residual < math.inf:
        raise ValueError(f"preprocessing.residual_variance is {residual}")


class Preprocessing(ExactBuffers):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.settings = pack_transform(transform)[1]
        for name in _TENSORS:
            self.keep(name, getattr(transform, name))

    def forward(self) -> Transform:
        return Transform(**self._buffers, **self.settings)  # type: ignore[arg-type]
