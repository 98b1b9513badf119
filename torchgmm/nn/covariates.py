"""What a module has after `fit_select(covariates=)`: coefficients, and scores under each row's own weights."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchgmm.core.logit import Regression
from torchgmm.data.arrays import as_tensor, like_input
from torchgmm.data.devices import workable
from torchgmm.data.variables import check_same_order
from torchgmm.io.archive import as_bytes, from_bytes
from torchgmm.io.format_1.covariates import read_regression, regression_header
from torchgmm.nn.parts import ExactBuffers

if TYPE_CHECKING:
    import pandas as pd


class Logit(ExactBuffers):
    coefficients: Tensor
    errors: Tensor | None

    def __init__(self, regression: Regression) -> None:
        super().__init__()
        self.design = regression.design
        self.keep("coefficients", regression.coefficients)
        self.keep("errors", regression.errors)
        self.keep("description", as_bytes(regression_header(regression)).to(self.coefficients.device))


class RegressionState(ExactBuffers):
    """For a mixture with `transform`, `fit_spec`, `forward` and `log_prob`."""

    @property
    def coefficients(self) -> "pd.DataFrame | None":
        """After a fit with `covariates=`, each other cluster's log odds against cluster 0; otherwise None.

        It has a row for each `cluster` and `covariate`, after "intercept", with the `coefficient`, its `se` and
        `p_value`, and the `odds_ratio` with its 95% limits, `lower` and `upper`. Standard errors come from the
        information of the whole model, and so allow for the clusters being uncertain. They are inf where the data set
        no limit, as when a level never occurs in some cluster. Only a result's `best` has them: its other cells
        have NaN, so fit such a cell alone.
        """
        return self._regression and self._regression.table()

    @property
    def covariates(self) -> list[str]:
        """The names of the covariates that the weights depend on; empty after a fit without any."""
        return self._regression.design.names if self._regression else []

    @property
    def _regression(self) -> Regression | None:
        own: Any = self._modules.get("logit")
        return own and Regression(own.design, own.coefficients, own.errors)

    @torch.inference_mode(False)
    def _regress(self, regression: Regression | None) -> None:
        self._modules.pop("logit", None)
        if regression is not None:
            self.logit = Logit(regression.to(self.get_buffer("description").device))

    @property
    def _n_slopes(self) -> int:
        return self._regression.n_slopes if self._regression else 0

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}description" in state_dict:
            own = {f"covariates.{key}": state_dict.get(f"{prefix}logit.{key}") for key in ("coefficients", "errors")}
            text = state_dict.get(f"{prefix}logit.description")
            header = {} if text is None else from_bytes(text)
            self._regress(read_regression(own, header, self.fit_spec.k))  # type: ignore[arg-type,union-attr]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def regression_of(mixture: RegressionState) -> Regression:
    """For a call that was given covariates."""
    if mixture._regression is None:
        raise ValueError("The mixture was fitted without covariates. Leave covariates= out, or fit again with them.")
    return mixture._regression


class Given:
    """A mixture's scores of the rows x given their covariates, from its scores under its overall weights.

    Unless they are to `train` it, they carry gradients only if x does.
    """

    def __init__(self, mixture: Any, x: Any, covariates: Any, train: bool = False) -> None:
        self.mixture, self.x, regression = mixture, x, regression_of(mixture)
        check_same_order(x, covariates, "covariates")
        self.graph = isinstance(x, Tensor) and torch.is_grad_enabled() and (train or x.requires_grad)
        self.overall = self._score(mixture.forward)
        if self.overall.ndim > 2 and tuple(getattr(covariates, "shape", ()))[:2] == self.overall.shape[:2]:
            covariates = covariates.reshape(self.overall[..., 0].numel(), -1)
        prior = regression.log_weights(covariates, self.overall[..., 0].numel(), mixture.transform.missing)
        weight = mixture.weight_part() if hasattr(mixture, "weight_part") else mixture.weight
        change = prior - (weight if self.graph else weight.detach()).log()
        change = change.nan_to_num(0.0)  # a row that lacks a covariate keeps the overall weights
        self.change = change.view(self.overall.shape).to(self.overall)

    def _score(self, method: Any) -> Tensor:
        with torch.set_grad_enabled(self.graph):
            return workable(as_tensor(method(self.x)))

    def logits(self) -> Any:
        return like_input(self.overall + self.change, self.x)

    def posterior(self) -> Any:
        return like_input((self.overall + self.change).softmax(-1), self.x)

    def labels(self) -> Any:
        return like_input((self.overall + self.change).argmax(-1), self.x)

    def uncertainty(self) -> Any:
        return like_input(1 - (self.overall + self.change).softmax(-1).amax(-1), self.x)

    def log_prob(self) -> Any:
        return like_input(self._score(self.mixture.log_prob) + self._shares().logsumexp(0), self.x)

    def noise_probability(self) -> Any:
        return like_input(self._shares().softmax(0)[0], self.x)

    def _shares(self) -> Tensor:
        """(2, n) the logs of the noise's density and of the clusters', over the density under the overall weights."""
        clusters = (self.overall.log_softmax(-1) + self.change).logsumexp(-1)
        if not self.mixture.fit_spec.model.noise:
            return torch.stack([torch.full_like(clusters, -torch.inf), clusters])
        noise, least = self._score(self.mixture.noise_probability), torch.finfo(clusters.dtype).tiny
        return torch.stack([noise.clamp_min(least).log(), (1 - noise).clamp_min(least).log() + clusters])
