"""What a mixture module holds, and how that travels through `state_dict` and files."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchgmm.core.background import Background
from torchgmm.core.models import ModelSpec, SubspaceModel, for_width
from torchgmm.core.tensors import each
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io import archive
from torchgmm.io.archive import Header, Tensors
from torchgmm.io.format_1 import mixture as format_1
from torchgmm.nn import parts
from torchgmm.nn.preprocessing import Preprocessing
from torchgmm.nn.starting import untrained, untrained_background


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
        background: Background | None = None,
    ) -> Self:
        """The module for one fit, as `fit_select` and `from_labels` build it.

        Args:
            fit: The model, K and any subspace sizes.
            parameters: The K components in working coordinates, with orthonormal axes.
            transform: The map from input rows to those coordinates.
            equal_weights: Whether every mixing proportion is held at 1/K.
            classes: (K,) the label of each component, if the fit had labels.
            background: The noise of a +noise model, in working coordinates.

        Returns:
            A float64 module in eval mode.
        """
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        module._build(fit, parameters, transform, equal_weights, classes, background)
        return module.eval()

    def _build(
        self,
        fit: ModelSpec,
        p: Parameters,
        transform: Transform,
        equal_weights: bool,
        classes: np.ndarray | None,
        background: Background | None,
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
            if model.student:
                self.dof_part = parts.DegreesOfFreedom("E", p.dof)
            if model.noise:
                assert background is not None
                self.noise_part = parts.Noise(each(Tensor.double, background))
            structure = format_1.Structure(fit, transform, self.equal_weights, classes)
            self.keep("description", format_1.description(structure).to(p.mean.device))

    @property
    def transform(self) -> Transform:
        """The map from input rows to the working coordinates, in which the parts are held."""
        return self.preprocessing.forward()

    def working_parameters(self) -> Parameters:
        """The components in working coordinates, which `transform` maps the input rows to.

        Returns:
            The K weights, means, variances and axes, and `dof` under +t: float64, and differentiable.
        """
        model, mean = self.fit_spec.model, self.mean_part()
        k, d = mean.shape
        weight = mean.new_full((k,), 1 / k) if self.equal_weights else self.weight_part()
        volume = self.volume_part().expand(k)
        axes = None if model.orientation == "I" else self.orientation_part().expand(k, -1, -1)
        if model.kind == "subspace":
            return Parameters(weight, mean, self.shape_part(volume), axes, noise=volume)
        variance = volume[:, None].expand(k, d) if model.shape == "I" else volume[:, None] * self.shape_part()
        return Parameters(weight, mean, variance, axes, dof=self.dof_part().expand(k) if model.student else None)

    def working_background(self) -> Background | None:
        """The noise of a +noise model, in working coordinates.

        Returns:
            Its share, which is differentiable, and its box; or None for other models.
        """
        return self.noise_part() if self.fit_spec.model.noise else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mixture as it now is to one safetensors file, which `torchgmm.load` opens.

        Args:
            path: The file to write. One that exists is replaced.
        """
        archive.write(path, "mixture", *self.pack())

    def pack(self) -> tuple[Tensors, Header]:
        """The mixture as the contents of a file, for `save`.

        Returns:
            The tensors and the header that docs/format.md describes.
        """
        return format_1.pack_state(self.state_dict())

    @classmethod
    def unpack(cls, tensors: Mapping[str, Tensor], header: Header) -> Self:
        """The inverse of `pack`, for `torchgmm.load`.

        Args:
            tensors: A file's tensors.
            header: Its header.

        Returns:
            A module in eval mode, with the precision that it was saved in.
        """
        (spec, transform, equal_weights, classes), state = format_1.read_state(tensors, header)
        background = untrained_background(spec.model, transform.d)
        module = cls.from_fit(spec, untrained(spec, transform.d), transform, equal_weights, classes, background)
        module.to(state["mean_part.step"].dtype).load_state_dict(state)
        return module

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take on the saved structure before torch copies the tensors in, which it does for the parts after this."""
        for key, name in format_1.STATE_NAMES.items():
            if prefix + key in state_dict:
                state_dict[prefix + name] = state_dict.pop(prefix + key)
        own = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        if "description" in own:
            self._make_room(own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _make_room(self, tensors: Mapping[str, Tensor]) -> None:
        """Rebuild the parts if the state has other preprocessing, subspace sizes or classes than this module."""
        same_description = torch.equal(tensors["description"].cpu(), self.description.cpu())
        if not same_description or _sizes(tensors) != _sizes(self.state_dict()):
            self._restructure(format_1.structure_of(tensors))

    def _restructure(self, structure: format_1.Structure) -> None:
        fit, transform, equal_weights, classes = structure
        model, k, _ = self.fit_spec
        same_model = fit.model is (for_width(model, 1) if transform.d == 1 and model.kind != "subspace" else model)
        if not (same_model and fit.k == k and _widths(transform) & _widths(self.transform)):
            raise RuntimeError(
                f"The state is of a {fit.model.name} mixture of {fit.k} components on {transform.d} columns, and this "
                f"is a {model.name} mixture of {k} on {self.transform.d}. "
                f"Load it into GaussianMixture({fit.k}, {transform.d}, {fit.model.name!r})."
            )
        earlier, like = dict(self.named_parameters()), self.mean_part.step
        background = untrained_background(fit.model, transform.d)
        self._build(fit, untrained(fit, transform.d), transform, equal_weights, classes, background)
        self.to(like.device, like.dtype).train(self.training)
        for name, parameter in list(self.named_parameters()):
            if name in earlier:  # an optimiser may hold it already
                earlier[name].data, earlier[name].grad = parameter.data, None
                self.get_submodule(name.removesuffix(".step")).step = earlier[name]


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _widths(transform: Transform) -> set[int]:
    """What a user may have given as `n_features`."""
    return {transform.width, len(transform.columns), transform.d}
