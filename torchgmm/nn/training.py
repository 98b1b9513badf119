"""The logits or log densities of a training step as one node of the graph, from the rows and the parts' steps.

Autograd would spend longer on the many small operations between them than on the densities.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchgmm.data.transform import Transform
from torchgmm.nn import parts, rotation
from torchgmm.nn.deferred import is_ordinary, replayed
from torchgmm.nn.gradients import Expanded, Whitened
from torchgmm.nn.measures import constant_offset
from torchgmm.nn.state import MixtureState
from torchgmm.passes import reference
from torchgmm.passes.products import full_precision, product

_STOCK = (parts.Weights, parts.Means, parts.Volume, parts.Shape, parts.Orientation)


class Plan(NamedTuple):
    """All that does not depend on the rows."""

    form: Expanded | Whitened
    weight: Tensor
    factors: list[Tensor]  # of the orientation
    transform: Transform
    dtype: torch.dtype  # in which the form takes its rows


def _is_stock(part: Any) -> bool:
    """Whether it is still the formula whose gradient is written out here."""
    hooked = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
    return type(part) in _STOCK and not hooked and (part.rule == "I" or "step" in part._parameters)


def is_covered(state: MixtureState) -> bool:
    """Whether the derivatives to come are reverse ones, of the rows and the parts' own steps alone."""
    if forward_ad._current_level >= 0 or torch.is_inference_mode_enabled():
        return False
    for name, module in state._modules.items():
        if name.endswith("_part") and not _is_stock(module):
            return False
        if module and any(buffer is not None and buffer.requires_grad for buffer in module._buffers.values()):
            return False
    return True


def make_plan(state: MixtureState, transform: Transform, dtype: torch.dtype) -> Plan | None:
    """For densities that are to be reported in `dtype`. None where only the plain formula will do."""
    model, orientation = state.fit_spec.model, state.orientation_part
    if (offset := constant_offset(transform)) is None:
        return None
    kind, working = (Whitened, dtype) if model.orientation == "V" else (Expanded, torch.float64)
    with torch.set_grad_enabled(False), full_precision(offset.device):
        factors = [] if model.kind == "diagonal" else rotation.factors(orientation.step, transform.d, working)
        if factors is None:
            return None
        axes: Any = product(factors[0], orientation.base.to(working).mT).mT if factors else None
        p = state._assemble(lambda part: axes if part is orientation else part.forward())
        form = kind.of(p, reference.log_peak(p).add_(offset), dtype)
    return None if form is None else Plan(form, p.weight, factors, transform, working)


class TrainingStep(torch.autograd.Function):
    """`apply(plan, plain, names, summed, x, *steps)` is `plain(x, *steps)`: the logits, or if `summed` the log density.

    `names` are those of the steps' parts. `plain` itself runs only for a backward pass that is not ordinary.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, plain: Callable[..., Tensor], names: list[str], summed: bool, x: Tensor, *steps: Tensor
    ) -> Tensor:
        prepared = plan.form.prepare(plan.transform.apply(x, plan.dtype))
        logits = plan.form.joint(prepared)
        value, posterior = _summed(logits) if summed else (logits.detach(), None)  # a view could not be written to
        ctx.save_for_backward(x, prepared, posterior, plan.weight, *plan.form, *plan.factors)
        # Only `plain` needs the steps, so an optimiser may move them before an ordinary backward pass.
        ctx.held = type(plan.form), plan.transform, plain, names, steps, [step._version for step in steps]
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        kind, transform, plain, names, steps, versions = ctx.held
        g, needed = upstream[0], ctx.needs_input_grad[4:]
        if torch.is_autocast_enabled(g.device.type):
            with torch.autocast(g.device.type, enabled=False):
                return TrainingStep.backward(ctx, g)
        x, prepared, posterior, weight, *saved = ctx.saved_tensors
        if not is_ordinary(g):
            if versions != [step._version for step in steps]:
                raise RuntimeError("The mixture has changed since this result. Compute it again.")
            return None, None, None, None, *replayed(plain, (x, *steps), needed, g)
        size, g = len(kind._fields), g if posterior is None else posterior * g.unsqueeze(1)
        with full_precision(g.device):
            of_rows, sums = kind(*saved[:size]).gradients(prepared, g, needed[0])
        of_log_variance = (sums.squares - sums.mass).mul_(0.5)
        total, mass = of_log_variance.sum(1, keepdim=True), sums.mass.squeeze(1)
        gradients = {
            "weight_part": lambda: torch.addcmul(mass, weight, mass.sum(), value=-1),
            "mean_part": lambda: sums.of_mean,
            "volume_part": lambda: total.squeeze(1),
            "shape_part": lambda: of_log_variance.sub(total, alpha=1 / transform.d),
            "orientation_part": lambda: rotation.step_gradient(saved[size:], sums.torque),
        }
        # Autograd sums a shared part's gradient over the components, and casts each to its input's dtype.
        of_steps = [gradients[name]() if need else None for name, need in zip(names, needed[1:], strict=True)]
        return None, None, None, None, _of_input(transform, of_rows) if needed[0] else None, *of_steps


def _summed(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The log density and the posterior."""
    logits = logits.T.contiguous()  # reductions over a short last axis are slow
    posterior = logits.softmax(0)
    return logits.amax(0).sub_(posterior.amax(0).log_()), posterior.T


def _of_input(transform: Transform, of_rows: Tensor) -> Tensor:
    """The gradient of the input rows, from that of the working rows."""
    if transform.projection is not None:
        of_rows = of_rows.double() @ transform.projection.T
    kept = of_rows.div_(transform.scale.to(of_rows.dtype))
    if kept.shape[1] == transform.width:
        return kept
    return kept.new_zeros(len(kept), transform.width).index_copy_(1, transform.columns, kept)
