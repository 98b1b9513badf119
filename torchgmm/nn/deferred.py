"""Scores whose autograd graph is built only if a backward pass asks for it.

A fitted mixture is often called outside `torch.no_grad()` and seldom differentiated. Its scores then come from the
cached parameters and the fast routes, and a backward pass repeats the work with the plain formula.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchgmm.nn.parts import ExactBuffers
from torchgmm.nn.state import MixtureState


def can_defer(mixture: MixtureState, x: Tensor) -> bool:
    """Whether its parts' own tensors are all that the gradient depends on, and no forward-mode derivative is wanted."""
    tensors = [x]
    for part in filter(None, mixture._modules.values()):
        if not isinstance(part, ExactBuffers) or part._modules or part._forward_hooks or part._forward_pre_hooks:
            return False
        tensors += [step for step in part._parameters.values() if step is not None]
    return not mixture._parameters and all(unpack_dual(tensor).tangent is None for tensor in tensors)


def with_gradient(values: Tensor, mixture: MixtureState, formula: Callable[[MixtureState], Tensor]) -> Tensor:
    """`values`, with the gradient that `formula(mixture)` has now."""
    parts = {name: part for name, part in mixture._modules.items() if part is not None}
    # The parameters are copied, so that an optimiser may step before the backward pass.
    tensors = {
        (owner, name): tensor.clone() if tensor.requires_grad else tensor
        for owner, part in parts.items()
        for name, tensor in (part._buffers | part._parameters).items()
        if tensor is not None
    }

    def recompute(*saved: Tensor) -> Tensor:
        twin, copies = copy.copy(mixture), {name: copy.copy(part) for name, part in parts.items()}
        vars(twin).update(copies)  # plain attributes hide the registered ones, and leave the mixture itself alone
        for (owner, name), tensor in zip(tensors, saved, strict=True):
            vars(copies[owner])[name] = tensor
        return formula(twin)

    return _Deferred.apply(lambda: values.detach(), recompute, *tensors.values())


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Callable[[], Tensor], recompute: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.recompute = recompute
        ctx.save_for_backward(*inputs)
        return values()  # from a function, since an input that is returned could not be written to in place

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, higher_order = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            values = ctx.recompute(*inputs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = iter(torch.autograd.grad(values, wanted, upstream, create_graph=higher_order, allow_unused=True))
        return tuple(next(gradients) if needed else None for needed in ctx.needs_input_grad)
