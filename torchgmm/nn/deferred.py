"""Results a chunk of rows at a time, and backward passes that build their graph only when they run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def replayed(function: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], upstream: Tensor) -> Any:
    """In a backward pass: autograd's gradients of `function(*inputs)`, with None for those that are not needed."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, so that hooks on the inputs fire once, in the outer backward pass.
        views: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = function(*views)
    wanted = [view for view, need in zip(views, needed, strict=False) if need]
    found = iter(torch.autograd.grad(result, wanted, upstream, create_graph=higher_order, allow_unused=True))
    return tuple(next(found) if need else None for need in needed)


def is_ordinary(upstream: Tensor) -> bool:
    """Whether a backward pass may use a written-out gradient: it is neither recorded nor batched."""
    batched = torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(upstream)
    return not (batched or torch.is_grad_enabled())


class Deferred(torch.autograd.Function):
    """`apply(value, differentiable, size, x, *shared)` is `value()`, with the gradient of `differentiable(x, *shared)`.

    `differentiable` must treat each row of x by itself: it gets `size` rows at a time, or all of them for None.
    """

    @staticmethod
    def forward(
        ctx: Any, value: Callable[[], Tensor], differentiable: Callable[..., Tensor], size: int | None, *inputs: Tensor
    ) -> Tensor:
        ctx.differentiable, ctx.size = differentiable, size or max(len(inputs[0]), 1)
        ctx.save_for_backward(*inputs)
        return value().detach()  # not a view, which could not be written to in place

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, *shared), needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        of_x = upstream[0].new_empty(x.shape, dtype=x.dtype) if needed[0] else None
        totals: list[Any] = [None] * len(shared)
        for start in range(0, max(len(x), 1), ctx.size):
            part = slice(start, start + ctx.size)
            with torch.enable_grad():
                rows = x[part]
            of_rows, *found = replayed(ctx.differentiable, [rows, *shared], needed, upstream[0][part])
            if of_x is not None:
                of_x[part] = of_rows
            totals = [new if total is None else total + new for total, new in zip(totals, found, strict=True)]
        return None, None, None, of_x, *totals


def in_chunks(measured: Callable[[Any], Tensor], table: Any, size: int) -> Tensor:
    """The results for `size` rows at a time, joined without holding them twice."""
    n = table.shape[0]
    if n <= size:
        return measured(table).contiguous()
    first = measured(table[:size])
    joined = first.new_empty(n, *first.shape[1:], device=table.device if isinstance(table, Tensor) else "cpu")
    joined[:size] = first
    for start in range(size, n, size):
        joined[start : start + size] = measured(table[start : start + size])
    return joined


def recomputed(differentiable: Callable[..., Tensor], size: int, rows: Tensor, *shared: Any) -> Tensor:
    """`differentiable(rows, *shared)`, whose graph never holds more than `size` rows."""
    if len(rows) <= size:
        return differentiable(rows, *shared)
    rows = rows.clone() if rows.is_inference() else rows  # which autograd could not keep
    value = partial(in_chunks, lambda part: differentiable(part, *shared), rows, size)
    return Deferred.apply(value, differentiable, size, rows, *shared)
