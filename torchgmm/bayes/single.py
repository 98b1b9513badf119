"""One cell as a plain Pyro model and guide, for users' own inference."""

from collections.abc import Callable
from functools import partial
from uuid import uuid4

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from torchgmm.bayes.chart import Chart
from torchgmm.bayes.program import anywhere
from torchgmm.bayes.target import Target
from torchgmm.bayes.whitening import Colouring
from torchgmm.families.gaussian.parameters import Parameters

Report = Callable[[Parameters], dict[str, Tensor]]


def new_model(target: Target, chart: Chart, colouring: Colouring, report: Report) -> Callable[[], None]:
    return partial(_model, target, chart, colouring, colouring.log_determinant(), report)


def _model(target: Target, chart: Chart, colouring: Colouring, stretch: float, report: Report) -> None:
    """The log joint density in the input's units. Plates around it, as for vectorised particles, are more draws."""
    u = pyro.sample("u", anywhere(chart.unit))
    batch, z = u.shape[:-1], colouring(u.reshape(1, -1, chart.width))[0]
    chart = chart if len(z) == 1 else chart.repeat(len(z))
    terms = target.terms(chart, z, integrate=True)
    terms["likelihood"] = terms["likelihood"] + target.source.log_offset
    terms["jacobian"] = terms["jacobian"] + stretch
    for name, term in terms.items():
        pyro.factor(name, term.where(term.isfinite(), -torch.inf).reshape(batch))
    with torch.no_grad():
        for name, value in report(chart(z).parameters()).items():
            pyro.deterministic(name, value.reshape(batch + value.shape[1:]), event_dim=value.ndim - 1)


def new_guide(loc: Tensor, scale: Tensor) -> Callable[[], None]:
    """Pyro's parameter store is global, so each guide has names of its own."""
    return partial(_guide, f"torchgmm_{uuid4().hex[:8]}", loc, scale)


def _guide(name: str, loc: Tensor, scale: Tensor) -> None:
    loc = pyro.param(f"{name}.loc", loc.clone)
    scale = pyro.param(f"{name}.scale", scale.clone, dist.constraints.positive)
    pyro.sample("u", dist.Normal(loc, scale).to_event(1))
