"""The keys of one mixture, in a file or in a saved `state_dict`."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.models import Model, ModelSpec, get_model
from torchgmm.data.transform import Transform
from torchgmm.io.archive import Header, Tensors, check_values
from torchgmm.io.format_1.preprocessing import check_transform, read_transform, transform_header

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
}
# Saved key: its name in the module's `state_dict()`.
STATE_NAMES = {
    "description": "description",
    "preprocessing.columns": "preprocessing.columns",
    "preprocessing.centre": "preprocessing.centre",
    "preprocessing.scale": "preprocessing.scale",
    "preprocessing.projection": "preprocessing.projection",
    "preprocessing.log_floor": "preprocessing.log_floor",
    "weight_part.base": "weight_part.base",
    "weight_part.step": "weight_part.step",
    "mean_part.base": "mean_part.base",
    "mean_part.step": "mean_part.step",
    "volume_part.base": "volume_part.base",
    "volume_part.step": "volume_part.step",
    "shape_part.base": "shape_part.base",
    "shape_part.step": "shape_part.step",
    "shape_part.inside": "shape_part.inside",
    "orientation_part.base": "orientation_part.base",
    "orientation_part.step": "orientation_part.step",
    "dof_part.base": "dof_part.base",
    "dof_part.step": "dof_part.step",
    "noise_part.base": "noise_part.base",
    "noise_part.step": "noise_part.step",
    "noise_part.low": "noise_part.low",
    "noise_part.high": "noise_part.high",
    **{f"posterior.{key}": f"posterior.{name}" for key, name in POSTERIOR_NAMES.items()},
}
_STATE_KEYS = {name: key for key, name in STATE_NAMES.items()}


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


def description(structure: Structure) -> Tensor:
    """The header as bytes of JSON, which is how a `state_dict` holds it."""
    header = spec_header(structure.spec) | {
        "equal_weights": structure.equal_weights,
        "classes": None if structure.classes is None else classes_header(structure.classes),
        "preprocessing": transform_header(structure.transform),
    }
    return torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)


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


def pack_state(state: Mapping[str, Tensor]) -> tuple[Tensors, Header]:
    """A module's `state_dict()` as a file's tensors and header."""
    if unknown := [name for name in state if name not in _STATE_KEYS]:
        raise ValueError(f"A torchgmm file has no place for {', '.join(unknown)}. Save state_dict() with torch.save.")
    tensors = {_STATE_KEYS[name]: tensor for name, tensor in state.items()}
    header = json.loads(tensors.pop("description").cpu().numpy().tobytes())
    return tensors, header


def structure_of(state: Mapping[str, Tensor]) -> Structure:
    """The structure that a `state_dict` describes. It may hold other tensors too, as that of a subclass does."""
    return _read_structure(*pack_state({name: tensor for name, tensor in state.items() if name in _STATE_KEYS}))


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


def read_state(tensors: Mapping[str, Tensor], header: Header) -> tuple[Structure, Tensors]:
    """A file's mixture: its structure, and the `state_dict` for a module built to that structure."""
    structure = _read_structure(tensors, header)
    # With an impossible value, a mixture would put every row in the first cluster without a word.
    parameters = {key: tensor for key, tensor in tensors.items() if "_part." in key}
    check_values(parameters, positive=("weight_part.base", "volume_part.base", "shape_part.base"))
    check_transform(structure.transform)
    noise = [tensors[f"noise_part.{key}"] for key in ("base", "low", "high")] if "noise_part.base" in tensors else None
    background = None if noise is None else Background(*noise)
    check_suffixes(structure.spec.model, structure.transform, tensors.get("dof_part.base"), background)
    saved = {**tensors, "description": description(structure)}
    return structure, {STATE_NAMES[key]: tensor for key, tensor in saved.items()}
