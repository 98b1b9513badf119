"""Tensors that refuse to be written to, since the write would not reach the module that they were derived from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
_IN_PLACE |= {"__setitem__"}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}
_AS_PLAIN = {"__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}


class ReadOnly(Tensor):
    """So are its views. Whatever else is computed from one is an ordinary tensor, as is its `clone()`."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        is_data = getattr(func, "__self__", None) is Tensor.data
        with torch._C.DisableTorchFunctionSubclass():  # as torch's guide to subclasses does
            writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__") and name not in _HARMLESS)
            if _is_guarded(first if writes or (is_data and name == "__set__") else kwargs.get("out")):
                raise RuntimeError(
                    "This tensor is derived from the mixture's parameters, so writing to it would change nothing. "
                    "Assign gmm.means = values, or use GaussianMixture.from_parameters; for a copy, call .clone()."
                )
            if name in _AS_PLAIN:
                return func(first.as_subclass(Tensor), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            return read_only(result) if _is_guarded(first) and _is_view(result, first) else result


def read_only(values: Tensor) -> Tensor:
    return values.as_subclass(ReadOnly) if type(values) is Tensor else values


def _is_guarded(value: Any) -> bool:
    """One that has been made a parameter in its own right is its owner's to change."""
    return isinstance(value, ReadOnly) and not (value.is_leaf and value.requires_grad)


def _is_view(result: Any, source: Tensor) -> bool:
    # `torch.compile` follows `_base` until it ends, so that is not wrapped again.
    if type(result) is not Tensor or result is source._base:
        return False
    return torch._C._is_alias_of(result, source)  # type: ignore[attr-defined]
