"""A batch of fits as a Pyro model and guide, with a plate over the fits, and SVI on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor

from torchgmm.bayes.parameterisation import Parameterisation
from torchgmm.bayes.preconditioner import Preconditioner, paired_noise
from torchgmm.bayes.target import Target

# Pyro has one stack of handlers and one parameter store for the whole process, so threads must take turns.
_PYRO_LOCK = RLock()


def anywhere(like: Tensor) -> dist.TorchDistribution:
    """An improper flat distribution over vectors. The model's factors hold all of the density."""
    return dist.Normal(like.new_zeros(like.shape[-1]), 1.0, validate_args=False).mask(False).to_event(1)


@dataclass
class Program:
    """Without a `preconditioner` it is for finding each fit's mode, and with one its posterior."""

    target: Target
    parameterisation: Parameterisation
    preconditioner: Preconditioner | None = None
    draws: int = 1
    dtype: torch.dtype = torch.float64  # of the E-step
    terms: dict[str, Tensor] = field(default_factory=dict)  # (F, draws) each, from the latest run

    def __post_init__(self) -> None:
        self.repeated = self.parameterisation.repeat(self.draws)

    @contextmanager
    def _plates(self) -> Iterator[None]:
        with pyro.plate("fits", len(self.parameterisation.layout), dim=-2), pyro.plate("draws", self.draws, dim=-1):
            yield

    def model(self, *_: Any) -> None:
        with self._plates():
            u = pyro.sample("u", anywhere(self.parameterisation.unit))
            z = u if self.preconditioner is None else self.preconditioner(u)
            terms = self.target.terms(self.repeated, z.flatten(0, 1), self.preconditioner is not None, self.dtype)
            for name, term in terms.items():
                self.terms[name] = term.detach().view(-1, self.draws)
                # A fit that has failed must not spoil the loss of the others.
                pyro.factor(name, term.where(term.isfinite(), 0.0).view(-1, self.draws))

    def point_guide(self) -> None:
        loc = pyro.param("loc", lambda: torch.zeros_like(self.parameterisation.unit))
        with self._plates():
            pyro.sample("u", dist.Delta(loc[:, None], event_dim=1, validate_args=False))

    def normal_guide(self, start: Tensor, seed: list[int]) -> None:
        """`start` is `loc` and `log_scale`, stacked: (2, F, width)."""
        loc, log_scale = pyro.param("normal", start.clone)[:, :, None]
        noise = paired_noise(seed, self.draws, self.parameterisation.width, loc.device)
        u = loc + log_scale.exp() * noise
        # The density holds its parameters fixed, which leaves the path derivative: no noise where the guide is exact.
        normal = dist.Normal(loc.detach(), log_scale.detach().exp(), validate_args=False)
        log_density = normal.mask(self.parameterisation.free[:, None]).to_event(1).log_prob(u)
        self.terms["entropy"] = -log_density.detach()
        with self._plates():
            pyro.sample("u", dist.Delta(u, log_density, event_dim=1, validate_args=False))

    def total(self) -> Tensor:
        """(F, draws) log p - log q in the latest run, less the constant log determinant of the preconditioner."""
        return torch.stack(list(self.terms.values())).sum(0)

    @contextmanager
    def svi(self, guide: Callable[..., None], optimiser: PyroOptim) -> Iterator[SVI]:
        with _isolated(self.parameterisation.layout.device):
            yield SVI(self.model, guide, optimiser, Trace_ELBO(max_plate_nesting=2))

    @torch.no_grad()
    def log_weights(self, state: Tensor, seed: list[int]) -> Tensor:
        """(F, draws) the log importance weights of fresh draws from the guide with parameters `state`."""
        with _isolated(self.parameterisation.layout.device):
            Trace_ELBO(max_plate_nesting=2).loss(self.model, self.normal_guide, state, seed)
        return self.total()


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Pyro's parameters and settings are left as they were, and an enclosing Pyro program sees nothing."""
    quiet = {"validate_infer": False, "validate_poutine": False, "module_local_params": False}
    # Pyro makes its own tensors on the default device. Setting that slows every operation, so only where needed.
    default = nullcontext() if torch.get_default_device() == device else device
    with _PYRO_LOCK, default, pyro.get_param_store().scope(), pyro.settings.context(**quiet), pyro.poutine.block():
        yield
