"""What a mixture module holds, and how that travels through `state_dict` and files."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchgmm.core.background import Background
from torchgmm.core.linalg import identity
from torchgmm.core.models import FactorModel, ModelSpec, SubspaceModel, for_width
from torchgmm.core.tensors import each
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io import archive
from torchgmm.io.archive import Header, Tensors
from torchgmm.io.format_1 import mixture as format_1
from torchgmm.io.format_1.covariates import read_regression, with_regression
from torchgmm.io.format_1.values import Values
from torchgmm.nn import parts, units
from torchgmm.nn.covariates import Logit, RegressionState
from torchgmm.nn.preprocessing import Preprocessing
from torchgmm.nn.starting import untrained, untrained_background


class MixtureState(RegressionState):
    """The parts of one mixture, in working coordinates."""

    description: Tensor  # JSON as bytes, so that `state_dict` is complete and holds nothing but tensors
    shape_part: parts.Part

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
        structure = format_1.Structure(fit, transform, bool(equal_weights), classes)
        return cls._of(structure, part_values(fit, parameters, background))

    @classmethod
    def _of(cls, structure: format_1.Structure, values: Values) -> Self:
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        module._build(structure, values)
        return module.eval()

    @torch.inference_mode(False)  # a module made under inference mode could never be trained
    def _build(self, structure: format_1.Structure, values: Values) -> None:
        self.fit_spec, transform, self.equal_weights, self.classes = structure
        model, device = self.fit_spec.model, values.mean.device
        self.preprocessing = Preprocessing(transform.to(device))
        centre, unit = units.of_coordinates(self.transform)
        self.weight_part = parts.Weights("I" if self.equal_weights else "V", values.weight)
        self.mean_part = parts.Means(values.mean, centre, unit)
        self.volume_part = parts.Volume(model.volume, values.volume, unit)
        if self._triangular:
            self.shape_part = parts.ShapeAndOrientation(model.shape, _shape_over_axes(values))
            self.shape_part.requires_grad_(not isinstance(model, FactorModel))  # a step would undo the factors
        else:
            if model.kind == "subspace":
                assert values.shape is not None
                self.shape_part = parts.SubspaceShape(model.shape, values.shape, unit, self.fit_spec.dims)
            else:
                self.shape_part = parts.Shape(model.shape, values.shape)
            self.orientation_part = parts.Orientation(model.orientation, values.axes)
        if model.student:
            self.dof_part = parts.DegreesOfFreedom("E", values.dof)
        if model.noise:
            assert values.background is not None
            self.noise_part = parts.Noise(values.background)
        self.keep("description", archive.as_bytes(format_1.mixture_header(structure)).to(device))

    @torch.inference_mode(False)
    def _assign(self, values: Values) -> None:
        """Take on other values in place, so that an optimiser keeps its parameters."""
        own = {"weight_part": values.weight, "mean_part": values.mean, "volume_part": values.volume}
        if self._triangular:
            found = own | {"shape_part": _shape_over_axes(values)}
        else:
            found = own | {"shape_part": values.shape, "orientation_part": values.axes}
        found = found | {"dof_part": values.dof}
        if (noise := values.background) is not None:
            found = found | {"noise_part": noise.share[None]}
            self.noise_part.keep("low", noise.low)
            self.noise_part.keep("high", noise.high)
        for name, value in found.items():
            if value is not None and (part := getattr(self, name)).rule != "I":
                part.assign(value)

    @property
    def _triangular(self) -> bool:
        """Whether shape and orientation are one part."""
        model = self.fit_spec.model
        return model.kind == "full" and model.shape == model.orientation

    @property
    def _structure(self) -> format_1.Structure:
        return format_1.Structure(self.fit_spec, self.transform, self.equal_weights, self.classes)

    @property
    def transform(self) -> Transform:
        """The map from input rows to the working coordinates, in which the parts are held."""
        return self.preprocessing.forward()

    def _values(self, principal: bool = True) -> Values:
        """What the parts give. Unless `principal`, the axes may be triangular."""
        model, background = self.fit_spec.model, self.working_background()
        if self._triangular:
            assert isinstance(self.shape_part, parts.ShapeAndOrientation)
            shape, axes = self.shape_part.principal(*self.shape_part()) if principal else self.shape_part()
        else:
            shape = None if model.shape == "I" else self.shape_part()
            axes = None if model.orientation == "I" else self.orientation_part()
        weight, dof = None if self.equal_weights else self.weight_part(), self.dof_part() if model.student else None
        return Values(weight, self.mean_part(), self.volume_part(), shape, axes, dof, background)

    def _parameters_of(self, values: Values) -> Parameters:
        k, mean = self.fit_spec.k, values.mean
        weight = mean.new_full((k,), 1 / k) if values.weight is None else values.weight
        volume, axes = values.volume.expand(k), None if values.axes is None else values.axes.expand(k, -1, -1)
        if isinstance(self.shape_part, parts.SubspaceShape):
            assert values.shape is not None
            variance = torch.where(self.shape_part.inside, values.shape, volume[:, None])
            return Parameters(weight, mean, variance, axes, noise=volume)
        variance = volume[:, None].expand_as(mean) if values.shape is None else volume[:, None] * values.shape
        return Parameters(weight, mean, variance, axes, dof=None if values.dof is None else values.dof.expand(k))

    def working_parameters(self) -> Parameters:
        """The components in working coordinates, which `transform` maps the input rows to.

        Returns:
            The K weights, means, variances and orthonormal axes, and `dof` under +t: float64, and differentiable.
        """
        return self._parameters_of(self._values())

    def working_background(self) -> Background | None:
        """The noise of a +noise model, in working coordinates.

        Returns:
            Its share, which is differentiable, and its box; or None for other models.
        """
        return self.noise_part() if self.fit_spec.model.noise else None

    def _scoring_parameters(self) -> Parameters:
        """The same components with no decomposition. Their axes and variances multiply out to the precision only."""
        return self._parameters_of(self._values(principal=False))

    def _covariance_parameters(self) -> Parameters:
        """And with axes and variances that multiply out to the covariance only."""
        values = self._values(principal=False)
        if self._triangular and (upper := values.axes) is not None:
            root = torch.linalg.solve_triangular(upper, identity(upper), upper=True, unitriangular=True)
            values = values._replace(axes=root.mT)
        return self._parameters_of(values)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mixture as it now is to one safetensors file, which `torchgmm.load` opens.

        Args:
            path: The file to write. One that exists is replaced.
        """
        archive.write(path, "mixture", *self.pack())

    @torch.no_grad()
    def pack(self) -> tuple[Tensors, Header]:
        """The mixture as the contents of a file, for `save`.

        Returns:
            The tensors and the header that docs/format.md describes.
        """
        own = {name for name, module in self.named_children() if isinstance(module, parts.Part | Preprocessing | Logit)}
        state = self.state_dict()
        others = {name: tensor for name, tensor in state.items() if name.split(".")[0] not in (*own, "description")}
        packed = format_1.pack_mixture(self._structure, self._values(), self.mean_part.coordinates.dtype, others)
        return with_regression(*packed, self._regression)

    @classmethod
    def unpack(cls, tensors: Mapping[str, Tensor], header: Header) -> Self:
        """The inverse of `pack`, for `torchgmm.load`.

        Args:
            tensors: A file's tensors.
            header: Its header.

        Returns:
            A module in eval mode, with the precision that it was saved in.
        """
        structure, values, dtype, others = format_1.read_mixture(tensors, header)
        module = cls._of(structure, values).to(dtype)
        module._regress(read_regression(tensors, header, structure.spec.k))
        if others := {name: tensor for name, tensor in others.items() if not name.startswith("covariates.")}:
            module.load_state_dict(module.state_dict() | others)
        return module

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take on the saved structure before torch copies the tensors in, which it does for the parts after this."""

        def own() -> Tensors:
            return {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}

        if format_1.has_file_keys(own()):
            structure, values, dtype, others = format_1.read_earlier_state(own())
            current = MixtureState._of(structure, values).to(dtype).state_dict() | others
            for name in own():
                del state_dict[prefix + name]
            state_dict.update({prefix + name: tensor for name, tensor in current.items()})
        if "description" in own():
            self._make_room(own())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _make_room(self, tensors: Mapping[str, Tensor]) -> None:
        """Rebuild the parts if the state has other preprocessing, subspace sizes or classes than this module."""
        same_description = torch.equal(tensors["description"].cpu(), self.description.cpu())
        if not same_description or _sizes(tensors) != _sizes(self.state_dict()):
            self._restructure(format_1.structure_of(tensors))

    def _restructure(self, structure: format_1.Structure) -> None:
        fit, transform = structure.spec, structure.transform
        model, k, _ = self.fit_spec
        same_model = fit.model is (for_width(model, 1) if transform.d == 1 and model.kind != "subspace" else model)
        if not (same_model and fit.k == k and _widths(transform) & _widths(self.transform)):
            raise RuntimeError(
                f"The state is of a {fit.model.name} mixture of {fit.k} components on {transform.d} columns, and this "
                f"is a {model.name} mixture of {k} on {self.transform.d}. "
                f"Load it into GaussianMixture({fit.k}, {transform.d}, {fit.model.name!r})."
            )
        self._rebuild(structure, untrained_values(fit, transform.d))

    def _rebuild(self, structure: format_1.Structure, values: Values) -> None:
        earlier, like = dict(self.named_parameters()), self.mean_part.coordinates
        self._build(structure, values)
        self.to(like.device, like.dtype).train(self.training)
        for name, parameter in list(self.named_parameters()):
            if earlier.get(name, parameter) is not parameter:  # an optimiser may hold it already
                earlier[name].data, earlier[name].grad = parameter.data, None
                self.get_submodule(name.removesuffix(".coordinates")).coordinates = earlier[name]


def part_values(fit: ModelSpec, p: Parameters, background: Background | None) -> Values:
    """One fit's parameters, which have orthonormal axes, as its parts hold them."""
    model, p, background = fit.model, each(Tensor.double, p), background and each(Tensor.double, background)
    if isinstance(model, SubspaceModel):
        assert p.axes is not None and p.noise is not None
        q = max(fit.dims)
        return Values(p.weight, p.mean, p.noise, p.variance[:, : q if model.per_axis else 1], p.axes[..., :q])
    volume = p.variance.log().mean(1).exp()
    return Values(p.weight, p.mean, volume, p.variance / volume[:, None], p.axes, p.dof, background)


def untrained_values(fit: ModelSpec, d: int, seed: int = 0) -> Values:
    return part_values(fit, untrained(fit, d, seed), untrained_background(fit.model, d))


def _shape_over_axes(values: Values) -> Tensor:
    assert values.shape is not None and values.axes is not None
    return torch.cat([values.shape[:, None], values.axes], 1)


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _widths(transform: Transform) -> set[int]:
    """What a user may have given as `n_features`."""
    return {transform.width, len(transform.columns), transform.d}
