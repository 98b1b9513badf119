"""A Transform as a module, so that its tensors follow the mixture to a device and into `state_dict`."""

from dataclasses import fields

from torchgmm.data.transform import Transform
from torchgmm.nn.parts import ExactBuffers

_TENSORS = ("columns", "centre", "scale", "projection", "log_floor")


class Preprocessing(ExactBuffers):
    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.settings = {field.name: getattr(transform, field.name) for field in fields(transform)}
        for name in _TENSORS:
            self.keep(name, self.settings.pop(name))

    def forward(self) -> Transform:
        return Transform(**self._buffers, **self.settings)  # type: ignore[arg-type]
