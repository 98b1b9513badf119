"""The keys of a table's discrete columns, and of a mixture that has some."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchgmm.core.models import ModelSpec, get_model
from torchgmm.data.items import NOMINAL, ORDINAL, PILE, Item, Items
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform
from torchgmm.families.discrete.models import LCA, TRAIT, ItemModel
from torchgmm.families.discrete.trait import NODES
from torchgmm.io.archive import Header, check_values


def items_header(transform: Transform) -> Header:
    """The key that `preprocessing` has if there are items."""
    if not isinstance(transform, TypedTransform):
        return {}
    return {
        "items": [
            {"column": i.column, "type": i.type, "levels": list(i.levels), "side": i.side}
            for i in transform.items.listed
        ]
    }


def _read_item(header: Mapping[str, Any], transform: Transform) -> Item:
    item = Item(header["column"], header["type"], tuple(header["levels"]), header["side"])
    known = item.type in (NOMINAL, ORDINAL, PILE) and item.column in range(transform.width)
    known &= item.side in ((-1, 0, 1) if item.type == PILE and len(transform.columns) == 1 else (0,))
    sized = len(item.levels) == 1 if item.type == PILE else len(item.levels) > 1
    if not (known and sized and len(set(item.values)) == len(item.levels)):
        raise ValueError(f"preprocessing.items has {item}")
    return item


def with_read_items(transform: Transform, header: Header) -> Transform:
    if "items" not in header:
        return transform
    return TypedTransform.of(
        transform, Items([_read_item(own, transform) for own in header["items"]], torch.device("cpu"))
    )


def read_item_spec(header: Header, transform: TypedTransform) -> ModelSpec:
    name = header["model"]
    if (name in (LCA, TRAIT)) == bool(len(transform.columns)):
        raise ValueError(f"{name} does not suit {len(transform.columns)} continuous columns")
    model = ItemModel.of(transform, name if name in (LCA, TRAIT) else get_model(name))
    return ModelSpec(model, header["n_components"], tuple(header["dims"]))


def check_log_probability(log_probability: Tensor | None, spec: ModelSpec) -> None:
    if not isinstance(spec.model, ItemModel):
        return
    items = spec.model.table.items
    shape = (spec.k, *[len(NODES)] * (spec.model.name == TRAIT), len(items.owner))
    if log_probability is None or log_probability.shape != shape:
        raise ValueError(f"log_probability is not of shape {shape}")
    check_values({"log_probability": log_probability})
    if ((items.probabilities(log_probability) @ items.membership - 1).abs() > 1e-6).any():
        raise ValueError("log_probability has items whose probabilities do not sum to 1")
