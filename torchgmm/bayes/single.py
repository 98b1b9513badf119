"""One fit as a plain Pyro model and guide, for users' own inference."""

from collections.abc import Callable
from functools import partial
from uuid import uuid4

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from torchgmm.bayes.parameterisation import Parameterisation
from torchgmm.bayes.preconditioner import Preconditioner
from torchgmm.bayes.program import anywhere
from torchgmm.bayes.target import Target
from torchgmm.families.discrete.product import AnyParameters

Report = Callable[[AnyParameters], dict[str, Tensor]]


def _model(
    target: Target, parameterisation: Parameterisation, to_z: Preconditioner, log_det: float, report: Report
) -> None:
    """The log joint density in the input's units. Plates around it, as for vectorised particles, are more draws."""
    u = pyro.sample("u", anywhere(parameterisation.unit))
    batch, z = u.shape[:-1], to_z(u.reshape(1, -1, parameterisation.width))[0]
    parameterisation = parameterisation.repeat(len(z))
    terms = target.terms(parameterisation, z, integrate=True)
    terms["likelihood"] = terms["likelihood"] + target.source.log_offset
    terms["jacobian"] = terms["jacobian"] + log_det
    for name, term in terms.items():
        pyro.factor(name, term.where(term.isfinite(), -torch.inf).reshape(batch))
    with torch.no_grad():
        for name, value in report(parameterisation(z).parameters()).items():
            pyro.deterministic(name, value.reshape(batch + value.shape[1:]), event_dim=value.ndim - 1)


def new_model(
    target: Target, parameterisation: Parameterisation, preconditioner: Preconditioner, report: Report
) -> Callable[[], None]:
    """`report` gives the model's deterministic sites."""
    return partial(_model, target, parameterisation, preconditioner, preconditioner.log_determinant(), report)


def new_guide(loc: Tensor, scale: Tensor) -> Callable[[], None]:
    """Pyro's parameter store is global, so each guide has names of its own."""
    return partial(_guide, f"torchgmm_{uuid4().hex[:8]}", loc, scale)


def _guide(name: str, loc: Tensor, scale: Tensor) -> None:
    loc = pyro.param(f"{name}.loc", loc.clone)
    scale = pyro.param(f"{name}.scale", scale.clone, dist.constraints.positive)
    pyro.sample("u", dist.Normal(loc, scale).to_event(1))
