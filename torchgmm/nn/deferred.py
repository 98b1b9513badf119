"""A result whose graph is built only if someone asks for its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Deferred(torch.autograd.Function):
    """`apply(fast, differentiable, *inputs)` is `fast()`, with the gradient of `differentiable(*inputs)`."""

    @staticmethod
    def forward(ctx: Any, fast: Callable[[], Tensor], differentiable: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.differentiable = differentiable
        ctx.save_for_backward(*inputs)
        return fast().detach()  # not a view, which could not be written to in place

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed, higher_order = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Through views, so that hooks on the inputs fire once, in the outer backward pass.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
            result = ctx.differentiable(*inputs)
            found = iter(torch.autograd.grad(result, wanted, upstream, create_graph=higher_order, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needed)
