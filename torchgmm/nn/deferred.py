"""A result whose graph is built only if someone asks for its gradient, and then a chunk of rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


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
        (x, *shared), needed, higher_order = ctx.saved_tensors, ctx.needs_input_grad[3:], torch.is_grad_enabled()
        totals: list[Any] = [upstream[0].new_empty(x.shape, dtype=x.dtype) if needed[0] else None] + [None] * len(
            shared
        )
        for start in range(0, max(len(x), 1), ctx.size):
            part = slice(start, start + ctx.size)
            with torch.enable_grad():
                # Through views, so that hooks on the inputs fire once, in the outer backward pass.
                inputs: list[Any] = [
                    x[part],
                    *(None if tensor is None else tensor.view_as(tensor) for tensor in shared),
                ]
                result = ctx.differentiable(*inputs)
            places = [place for place, need in enumerate(needed) if need]
            wanted, options = [inputs[place] for place in places], {"create_graph": higher_order, "allow_unused": True}
            found = torch.autograd.grad(result, wanted, upstream[0][part], **options)
            for place, gradient in zip(places, found, strict=True):
                if place == 0:
                    totals[0][part] = gradient
                elif gradient is not None:
                    totals[place] = gradient if totals[place] is None else totals[place] + gradient
        return None, None, None, *totals
