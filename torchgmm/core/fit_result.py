"""The outcome of fitting one model with one number of components."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.criteria import penalty
from torchgmm.core.logit import Regression
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters

REGULARIZED = "regularized"  # the status that a table shows for a fit with a floor under its variances
PASSED_OVER = "The choice passed over"  # begins any note on fits with a better criterion than the winner


@dataclass
class FitResult:
    """Likelihoods are in the input's units. A fit that failed has no parameters, and `status` says why."""

    spec: ModelSpec
    status: str
    parameters: Parameters | None = None  # in working coordinates
    log_likelihood: float = math.nan
    entropy: float = math.nan  # -Σ log of each row's largest posterior probability
    n_iter: int = 0
    history: np.ndarray = field(default_factory=lambda: np.empty(0))
    trusted: bool = True  # False where too few rows let the likelihood reward noise: such a fit cannot be chosen
    handicap: float = 0.0  # nats of log-likelihood put down to overfitting, and so left out of `score`; not saved
    floor: str = ""  # why the fit is regularised, if it is
    elbo: float = math.nan
    elbo_se: float = math.nan
    guide: dict[str, Tensor] = field(default_factory=dict)  # after VI, what a Posterior is made of
    n_starts: int = 0  # that were run for this cell; 0 if they were not counted
    n_best_starts: int = 0  # those that reached this likelihood
    background: Background | None = None  # of a +noise model
    transform: Transform | None = None  # of a +log model, whose working coordinates are not those of its result
    classes: np.ndarray | None = None  # (K,) the class of each component, whose order then stands
    log_probability: Tensor | None = None  # (K, L) of the levels of discrete columns; for a trait (1, nodes, L)
    regression: Regression | None = None  # of the weights on covariates

    def n_parameters(self, d: int, equal_weights: bool) -> int:
        return self.spec.n_parameters(d, equal_weights) + (self.regression.n_slopes if self.regression else 0)

    def order(self) -> Tensor:
        """(K,) the components as users see them: those of classes as they stand, and others by falling weight."""
        p = self.parameters
        assert p is not None
        return p.order() if self.classes is None else torch.arange(self.spec.k, device=p.weight.device)

    def score(self, criterion: str, n: float, d: int, equal_weights: bool) -> float:
        """The criterion in nats; higher is better. `handicap` is taken off the log-likelihood, or off the ELBO."""
        if criterion == "elbo":
            return self.elbo - self.handicap
        fit = self.log_likelihood - self.handicap - (self.entropy if criterion == "icl" else 0.0)
        return fit - penalty(criterion, self.n_parameters(d, equal_weights), n)

    def to(self, device: torch.device) -> "FitResult":
        p = self.parameters and each(lambda field: field.to(device), self.parameters)
        background = self.background and each(lambda field: field.to(device), self.background)
        guide = {name: values.to(device) for name, values in self.guide.items()}
        transform = self.transform and self.transform.to(device)
        levels = None if self.log_probability is None else self.log_probability.to(device)
        moved = replace(self, log_probability=levels, parameters=p, guide=guide, background=background)
        return replace(moved, transform=transform, regression=self.regression and self.regression.to(device))
