"""The keys of one mixture, in a file or in a saved `state_dict`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.models import Model, ModelSpec, get_model
from torchgmm.data.devices import workable
from torchgmm.data.transform import Transform
from torchgmm.io.archive import Header, Tensors, check_values, from_bytes
from torchgmm.io.format_1.preprocessing import check_transform, read_transform, transform_header, transform_tensors
from torchgmm.io.format_1.values import Values, read_values, value_tensors

# Saved key: its name in `FitResult.guide` and among the buffers of a `Posterior`.
POSTERIOR_NAMES = {
    "weight": "weight",
    "mean": "mean",
    "variance": "variance",
    "axes": "axes",
    "dof": "dof",
    "loc": "loc",
    "log_scale": "log_scale",
    "whitener": "whitener",
    "n": "n",
    "spread": "spread",
    "prior": "prior",
    "scale": "scale",
    "correlated": "correlated",
    "importance_gap": "importance_gap",
    "order": "order",
    "log_probability": "log_probability",
    "level_concentration": "level_concentration",
}
_POSTERIOR_KEYS = {f"posterior.{name}": f"posterior.{key}" for key, name in POSTERIOR_NAMES.items()}


class Structure(NamedTuple):
    """Everything about a mixture but the values of its parameters."""

    spec: ModelSpec
    transform: Transform
    equal_weights: bool
    classes: np.ndarray | None


def spec_header(spec: ModelSpec) -> Header:
    return {"model": spec.model.name, "n_components": int(spec.k), "dims": [int(size) for size in spec.dims]}


def read_spec(header: Header) -> ModelSpec:
    return ModelSpec(get_model(header["model"]), header["n_components"], tuple(header["dims"]))


def mixture_header(structure: Structure) -> Header:
    return spec_header(structure.spec) | {
        "equal_weights": structure.equal_weights,
        "classes": None if structure.classes is None else classes_header(structure.classes),
        "preprocessing": transform_header(structure.transform),
    }


def read_classes(header: Header | None) -> np.ndarray | None:
    return None if header is None else np.array(header["values"], header["dtype"])


def classes_header(classes: np.ndarray) -> Header:
    values = classes.astype(str) if classes.dtype.kind == "S" else classes
    values = classes.astype(np.int64) if classes.dtype.kind in "mM" else values
    plain = [value.item() if isinstance(value, np.generic) else value for value in values.tolist()]
    return {"dtype": classes.dtype.str, "values": [v if isinstance(v, int | float) else str(v) for v in plain]}


def _read_structure(tensors: Mapping[str, Tensor], header: Header) -> Structure:
    return Structure(
        spec=read_spec(header),
        transform=read_transform(tensors, header["preprocessing"]),
        equal_weights=header["equal_weights"],
        classes=read_classes(header["classes"]),
    )


def structure_of(state: Mapping[str, Tensor]) -> Structure:
    """The structure that a `state_dict` describes."""
    return _read_structure(state, from_bytes(state["description"]))


def check_suffixes(model: Model, transform: Transform, dof: Tensor | None, background: Background | None) -> None:
    """Refuse a loaded model that lacks what its suffixes stand for, or has impossible values there."""
    held = transform.log_floor is not None, dof is not None, background is not None
    if held != (model.log, model.student, model.noise):
        raise ValueError(f"{model.name} has the tensors of a model with other suffixes")
    if dof is not None and not (dof > 2).all():
        raise ValueError(f"{model.name} has {float(dof.min())} degrees of freedom")
    if background is not None:
        share, low, high = background
        check_values({"the noise's box": high - low}, positive=["the noise's box"])
        if not 0 < share < 1 or low.shape != (transform.d,):
            raise ValueError(f"{model.name} has a noise share of {float(share)} on {len(low)} columns")


def pack_mixture(structure: Structure, values: Values, dtype: torch.dtype, others: Tensors) -> tuple[Tensors, Header]:
    """A file's tensors and header. `others` is what a module's `state_dict` holds besides its parts."""
    if unknown := [name for name in others if name not in _POSTERIOR_KEYS]:
        raise ValueError(f"A torchgmm file has no place for {', '.join(unknown)}. Save state_dict() with torch.save.")
    tensors = transform_tensors(structure.transform) | value_tensors(structure.spec, values, dtype)
    return tensors | {_POSTERIOR_KEYS[name]: tensor for name, tensor in others.items()}, mixture_header(structure)


class SavedMixture(NamedTuple):
    structure: Structure
    values: Values
    dtype: torch.dtype  # of the module
    others: Tensors  # the posterior's, under their names in a `state_dict`, and any that are unknown here


def read_mixture(tensors: Mapping[str, Tensor], header: Header) -> SavedMixture:
    structure = spec, transform, equal_weights, _ = _read_structure(tensors, header)
    check_transform(transform)
    parts = {key: tensor for key, tensor in tensors.items() if key.split(".")[0].endswith("_part")}
    values = read_values(parts, spec, transform.d, equal_weights)
    check_suffixes(spec.model, transform, values.dof, values.background)
    known, names = {*parts, *transform_tensors(transform)}, {key: name for name, key in _POSTERIOR_KEYS.items()}
    others = {names.get(key, key): tensor for key, tensor in tensors.items() if key not in known}
    return SavedMixture(structure, values, parts["mean_part.step"].dtype, others)


def has_file_keys(state: Mapping[str, Tensor]) -> bool:
    """Whether a `state_dict` has the keys of a file, as those of torchgmm 0.2 do."""
    return "description" in state and "mean_part.step" in state


def read_earlier_state(state: Mapping[str, Tensor]) -> SavedMixture:
    tensors = {key: workable(tensor.detach()) for key, tensor in state.items() if key != "description"}
    return read_mixture(tensors, from_bytes(state["description"]))
