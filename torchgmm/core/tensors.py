"""Named tuples of tensors that share their first axis, which runs over components."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Bundle = TypeVar("Bundle", bound=tuple)  # a named tuple of tensors along C


def each(function: Callable[..., Tensor], first: Bundle, *others: Bundle) -> Bundle:
    """Apply `function` field by field."""
    fields = zip(first, *others, strict=True)
    values: list[Any] = [None if field[0] is None else function(*field) for field in fields]
    return type(first)(*values)


def all_alike(field: Tensor | None) -> bool:
    """Whether it is the same all along its first axis."""
    return field is None or torch.equal(field, field[:1].expand_as(field))


def take(bundle: Bundle, components: Tensor) -> Bundle:
    return each(lambda field: field.index_select(0, components), bundle)


def join(bundles: Sequence[Bundle]) -> Bundle:
    return bundles[0] if len(bundles) == 1 else each(lambda *fields: torch.cat(fields), *bundles)


def along_components(values: Tensor, field: Tensor) -> Tensor:
    """`values` (C,), shaped to broadcast over a field (C, ...)."""
    return values if field.ndim == 1 else values.view(-1, *[1] * (field.ndim - 1))
