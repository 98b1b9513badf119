"""A Transform as a module's buffers, and as the tensors and header of a file."""

from collections.abc import Mapping

from torch import Tensor

from torchgmm.core.archive import Header, Tensors
from torchgmm.data.transform import Transform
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


class Preprocessing(ExactBuffers):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.settings = pack_transform(transform)[1]
        for name in _TENSORS:
            self.keep(name, getattr(transform, name))

    def forward(self) -> Transform:
        return Transform(**self._buffers, **self.settings)  # type: ignore[arg-type]
