"""What a mixture module holds, and how that travels through `state_dict` and files."""

import json
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchgmm.core.models import ModelSpec, SubspaceModel, for_width, get_model
from torchgmm.core.tensors import each
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io import archive
from torchgmm.io.archive import Header, Tensors
from torchgmm.nn import parts
from torchgmm.nn.preprocessing import Preprocessing, check_transform, unpack_transform
from torchgmm.nn.starting import untrained


class MixtureState(parts.ExactBuffers):
    """The parts of one mixture, in working coordinates."""

    description: Tensor  # JSON as bytes, so that `state_dict` is complete and holds nothing but tensors
    shape_part: parts.Part
    orientation_part: parts.Part

    @classmethod
    def from_fit(
        cls,
        fit: ModelSpec,
        parameters: Parameters,
        transform: Transform,
        equal_weights: bool = False,
        classes: np.ndarray | None = None,
    ) -> Self:
        """A float64 module in eval mode, from one fit's components with orthonormal axes."""
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        module._build(fit, parameters, transform, equal_weights, classes)
        return module.eval()

    def _build(
        self, fit: ModelSpec, p: Parameters, transform: Transform, equal_weights: bool, classes: np.ndarray | None
    ) -> None:
        self.fit_spec, self.equal_weights, self.classes = fit, bool(equal_weights), classes
        model, p = fit.model, each(Tensor.double, p)
        with torch.inference_mode(False):  # a module made under inference mode could never be trained
            self.preprocessing = Preprocessing(transform.to(p.mean.device))
            self.weight_part = parts.Weights("I" if equal_weights else "V", p.weight)
            self.mean_part = parts.Means("V", p.mean)
            if isinstance(model, SubspaceModel):
                assert p.axes is not None
                self.volume_part = parts.Volume(model.volume, p.noise)
                self.shape_part = parts.SubspaceShape(model.shape, p.variance, fit.dims, model.per_axis)
                self.orientation_part = parts.SubspaceOrientation(model.orientation, p.axes[..., : max(fit.dims)])
            else:
                volume = p.variance.log().mean(1).exp()
                self.volume_part = parts.Volume(model.volume, volume)
                self.shape_part = parts.Shape(model.shape, p.variance / volume[:, None])
                self.orientation_part = parts.Orientation(model.orientation, p.axes)
            self.keep("description", _as_bytes(self._header()).to(p.mean.device))

    @property
    def transform(self) -> Transform:
        """The map from input rows to the working coordinates, in which the parts are held."""
        return self.preprocessing.forward()

    def working_parameters(self) -> Parameters:
        """The K components in working coordinates: float64, and differentiable."""
        model, mean = self.fit_spec.model, self.mean_part()
        k, d = mean.shape
        weight = mean.new_full((k,), 1 / k) if self.equal_weights else self.weight_part()
        volume = self.volume_part().expand(k)
        axes = None if model.orientation == "I" else self.orientation_part().expand(k, -1, -1)
        if model.kind == "subspace":
            return Parameters(weight, mean, self.shape_part(volume), axes, noise=volume)
        variance = volume[:, None].expand(k, d) if model.shape == "I" else volume[:, None] * self.shape_part()
        return Parameters(weight, mean, variance, axes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mixture as it now is to one safetensors file, which `torchgmm.load` opens.

        Args:
            path: The file to write. One that exists is replaced.
        """
        archive.write(path, "mixture", *self.pack())

    def pack(self) -> tuple[Tensors, Header]:
        tensors = dict(self.state_dict())
        del tensors["description"]
        return tensors, self._header()

    @classmethod
    def unpack(cls, tensors: Mapping[str, Tensor], header: Header) -> Self:
        module = cls.from_fit(*_blank(tensors, header))
        if (dtype := tensors["mean_part.step"].dtype) != torch.float64:
            module.to(dtype)
        module.load_state_dict({**tensors, "description": module.description})
        _check_values(tensors, module.transform)
        return module

    def _header(self) -> Header:
        return {
            "model": self.fit_spec.model.name,
            "n_components": int(self.fit_spec.k),
            "dims": [int(size) for size in self.fit_spec.dims],
            "equal_weights": self.equal_weights,
            "classes": None if self.classes is None else _pack_classes(self.classes),
            "preprocessing": self.preprocessing.settings,
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take on the saved structure before torch copies the tensors in, which it does for the parts after this."""
        own = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        if "description" in own:
            self._make_room(own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _make_room(self, tensors: Mapping[str, Tensor]) -> None:
        header = json.loads(tensors["description"].cpu().numpy().tobytes())
        if header != json.loads(json.dumps(self._header())) or _sizes(tensors) != _sizes(self.state_dict()):
            self._restructure(tensors, header)

    def _restructure(self, tensors: Mapping[str, Tensor], header: Header) -> None:
        fit, p, transform, equal_weights, classes = _blank(tensors, header)
        model, k, _ = self.fit_spec
        same_model = fit.model is (for_width(model, 1) if transform.d == 1 and model.kind != "subspace" else model)
        if not (same_model and fit.k == k and _widths(transform) & _widths(self.transform)):
            raise RuntimeError(
                f"The state is of a {fit.model.name} mixture of {fit.k} components on {transform.d} columns, and this "
                f"is a {model.name} mixture of {k} on {self.transform.d}. "
                f"Load it into GaussianMixture({fit.k}, {transform.d}, {fit.model.name!r})."
            )
        earlier, like = dict(self.named_parameters()), self.mean_part.step
        self._build(fit, p, transform, equal_weights, classes)
        self.to(like.device, like.dtype).train(self.training)
        for name, parameter in list(self.named_parameters()):
            if name in earlier:  # an optimiser may hold it already
                earlier[name].data, earlier[name].grad = parameter.data, None
                self.get_submodule(name.removesuffix(".step")).step = earlier[name]


def _blank(
    tensors: Mapping[str, Tensor], header: Header
) -> tuple[ModelSpec, Parameters, Transform, bool, np.ndarray | None]:
    """The arguments of `from_fit` for a module that has room for `tensors`."""
    fit = ModelSpec(get_model(header["model"]), header["n_components"], tuple(header["dims"]))
    transform = unpack_transform(archive.unnest("preprocessing", tensors), header["preprocessing"])
    classes = None if header["classes"] is None else np.array(header["classes"]["values"], header["classes"]["dtype"])
    return fit, untrained(fit, transform.d), transform, header["equal_weights"], classes


def _check_values(tensors: Mapping[str, Tensor], transform: Transform) -> None:
    """Such a mixture would put every row in the first cluster without a word."""
    parameters = {name: tensor for name, tensor in tensors.items() if "_part." in name}
    archive.check_values(parameters, ("weight_part.base", "volume_part.base", "shape_part.base"))
    check_transform(transform)


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _widths(transform: Transform) -> set[int]:
    """What a user may have given as `n_features`."""
    return {transform.width, len(transform.columns), transform.d}


def _pack_classes(classes: np.ndarray) -> Header:
    values = classes.astype(str) if classes.dtype.kind == "S" else classes
    values = classes.astype(np.int64) if classes.dtype.kind in "mM" else values
    plain = [value.item() if isinstance(value, np.generic) else value for value in values.tolist()]
    return {"dtype": classes.dtype.str, "values": [v if isinstance(v, int | float) else str(v) for v in plain]}


def _as_bytes(header: Header) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)
