"""The keys of a mixture's parameters. Each part has a `base` and a `step` away from it, which is written as zero."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgmm.core import rotations
from torchgmm.core.background import Background
from torchgmm.core.models import ModelSpec, SubspaceModel
from torchgmm.io.archive import Tensors, check_values


class Values(NamedTuple):
    """A mixture's parts in float64 and working coordinates. G is K, or 1 for a shared part; the identity is None."""

    weight: Tensor | None  # (K,)
    mean: Tensor  # (K, d)
    volume: Tensor  # (G,)
    shape: Tensor | None  # (G, d); for a subspace model, the variances inside it
    axes: Tensor | None  # (G, d, d) or (G, d, q)
    dof: Tensor | None = None  # (1,)
    background: Background | None = None

    def reordered(self, order: Tensor) -> "Values":
        """With the components in that order."""
        fields: list[Any] = [field[order] if isinstance(field, Tensor) and len(field) > 1 else field for field in self]
        return Values(*fields)


def _shapes(spec: ModelSpec, d: int, equal_weights: bool) -> dict[str, tuple[int, ...]]:
    """Of every tensor that such a mixture has."""
    model, k, q = spec.model, spec.k, max(spec.dims, default=d)
    copies, subspace = {"I": 0, "E": 1, "V": k}, isinstance(model, SubspaceModel)
    bases = {
        "weight_part": (0 if equal_weights else k,),
        "mean_part": (k, d),
        "volume_part": (copies[model.volume],),
        "shape_part": (copies[model.shape], 1 if isinstance(model, SubspaceModel) and not model.per_axis else q),
        "orientation_part": (copies[model.orientation], d, q),
        "dof_part": (int(model.student),),
        "noise_part": (int(model.noise),),
    }
    shapes = {f"{part}.{key}": shape for part, shape in bases.items() if shape[0] for key in ("base", "step")}
    if subspace:
        shapes["shape_part.inside"] = k, q
    elif model.orientation != "I":
        shapes["orientation_part.step"] = copies[model.orientation], rotations.n_angles(d)
    return shapes | ({"noise_part.low": (d,), "noise_part.high": (d,)} if model.noise else {})


def value_tensors(spec: ModelSpec, values: Values, dtype: torch.dtype) -> Tensors:
    """The steps have the module's precision, `dtype`."""
    noise, mean = values.background, values.mean
    tensors = {
        "weight_part.base": values.weight,
        "mean_part.base": mean,
        "volume_part.base": values.volume,
        "shape_part.base": values.shape,
        "orientation_part.base": values.axes,
        "dof_part.base": values.dof,
    }
    if noise is not None:
        tensors |= {"noise_part.base": noise.share[None], "noise_part.low": noise.low, "noise_part.high": noise.high}
    if spec.dims:
        sizes = torch.tensor(spec.dims, device=mean.device)
        tensors["shape_part.inside"] = torch.arange(max(spec.dims), device=mean.device) < sizes[:, None]
    shapes = _shapes(spec, mean.shape[1], values.weight is None)
    steps = {key: mean.new_zeros(shape, dtype=dtype) for key, shape in shapes.items() if key.endswith(".step")}
    return {key: tensor for key, tensor in tensors.items() if tensor is not None} | steps


def read_values(tensors: Mapping[str, Tensor], spec: ModelSpec, d: int, equal_weights: bool) -> Values:
    """From the tensors whose keys have `_part.` in them."""
    if {key: tensor.shape for key, tensor in tensors.items()} != _shapes(spec, d, equal_weights):
        raise ValueError(f"its parameters are not those of {spec.model.name} with K = {spec.k} on {d} columns")
    # With an impossible value, a mixture would put every row in the first cluster without a word.
    check_values(tensors, positive=("weight_part.base", "volume_part.base", "shape_part.base"))
    moves = {
        "weight_part": lambda base, step: (base.log() + step).softmax(0),
        "mean_part": torch.add,
        "volume_part": lambda base, step: base * step.exp(),
        "shape_part": lambda base, step: base * (step if spec.dims else step - step.mean(1, keepdim=True)).exp(),
        "orientation_part": rotations.tilt if spec.dims else rotations.rotate,
        "dof_part": lambda base, step: 2 + (base - 2) * step.exp(),
        "noise_part": lambda base, step: (base.logit() + step).sigmoid(),
    }
    found = {}
    for part, move in moves.items():
        if (base := tensors.get(f"{part}.base")) is not None:
            step = tensors[f"{part}.step"].to(base.device).double()
            found[part] = move(base.double(), step) if step.any() else base.double()  # type: ignore[operator]
    background = None
    if spec.model.noise:
        background = Background(found["noise_part"][0], tensors["noise_part.low"], tensors["noise_part.high"])
    return Values(
        weight=found.get("weight_part"),
        mean=found["mean_part"],
        volume=found["volume_part"],
        shape=found.get("shape_part"),
        axes=found.get("orientation_part"),
        dof=found.get("dof_part"),
        background=background,
    )
