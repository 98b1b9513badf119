"""The variational posterior of a mixture's parameters."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.bayes.checks import require_pyro
from torchgmm.bayes.parameterisation import Parameterisation
from torchgmm.bayes.preconditioner import Preconditioner, paired_noise
from torchgmm.bayes.prior import SAVED_SETTINGS, Prior
from torchgmm.bayes.target import Target
from torchgmm.core.counts import whole_number
from torchgmm.core.layout import Layout
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.core.tensors import each
from torchgmm.data.devices import returned
from torchgmm.data.prepare import source_for
from torchgmm.data.transform import Transform
from torchgmm.families.discrete.family import Profiles
from torchgmm.families.discrete.product import AnyParameters, MixedParameters, parts_of, table_family
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.m_step import orthonormalise
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io.format_1.values import Values
from torchgmm.mixing.base import Mixing
from torchgmm.mixing.noise import WithNoise
from torchgmm.nn import moments, units
from torchgmm.nn.evaluation import ScoringState
from torchgmm.nn.measures import Measures
from torchgmm.nn.parts import ExactBuffers

if TYPE_CHECKING:
    import pandas as pd


def checked_level(level: float) -> float:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level={level!r} is not a probability. Give a number between 0 and 1, such as 0.95.")
    return level


def central_interval(draws: np.ndarray, level: float) -> np.ndarray:
    """The lower and upper ends, along a new first axis."""
    level = checked_level(level)
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)


@np.errstate(invalid="ignore", over="ignore")
def _figures(draws: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """For each column of `draws`. A moment that does not exist is inf in every draw, and so are its bounds."""
    lower, upper = np.where(np.isposinf(draws).all(0), np.inf, central_interval(draws, level))
    return {"mean": draws.mean(0), "sd": draws.std(0, ddof=1), "lower": lower, "upper": upper}


class _Pooled(ScoringState):
    """The components of many draws as one mixture, which unlike a fitted one has a ν for each."""

    dof: Tensor | None = None

    def _parameters_of(self, values: Values) -> Parameters:
        return super()._parameters_of(values)._replace(dof=self.dof)


class Posterior(ExactBuffers):
    """A Normal distribution over a mixture's free coordinates, as `method="vi"` left it. Only `to_pyro` needs Pyro.

    Draws keep the model's constraints, and come in the units and the component order of the mixture's own `weights`,
    `means` and `covariances`. Training the mixture further does not change its posterior.
    """

    def __init__(self, mixture: Any, guide: Mapping[str, Tensor]) -> None:
        """docs/format.md lists the tensors of `guide`."""
        super().__init__()
        self.spec = table_family(Gaussian(), mixture.transform).canonical(mixture.fit_spec)
        self._mixture = (mixture,)  # in a tuple, since this is its submodule
        with torch.inference_mode(False):
            for name, tensor in guide.items():
                self.keep(name, tensor.to(mixture.description.device))

    @property
    def shortfall(self) -> float:
        """Nats by which importance sampling lifts the ELBO. Above 1, intervals may be too narrow."""
        return float(self._guide["importance_gap"])

    def sample(self, m: int, seed: int | None = None) -> dict[str, Tensor]:
        """Draw parameters from the posterior.

        Args:
            m: The number of draws.
            seed: The same seed gives the same draws. Without one, each call differs.

        Returns:
            The tensors "weights" (m, K), "means" (m, K, d) and "covariances" (m, K, d, d). A +log model also has
            "locations" (m, K, d), a +t model "dof" (m,), and a +noise model "noise_weight" (m,). Discrete columns
            have "probabilities" (m, K, L), of their levels in turn.
        """
        rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))
        loc = self._guide["loc"]
        noise = torch.as_tensor(rng.standard_normal((whole_number("m", m, 1), len(loc))), device=loc.device)
        draws, device = self._reported(self._draws(noise)[1]), self._mixture[0].weights.device
        return {name: returned(values, device) for name, values in draws.items()}

    def summary(self, level: float = 0.9, draws: int = 4000, seed: int = 0) -> "pd.DataFrame":
        """The posterior mean, standard deviation and central credible interval of each parameter.

        Args:
            level: The probability inside each interval.
            draws: The number of draws from the posterior to average over.
            seed: The same seed gives the same draws.

        Returns:
            A row for each weight, mean and covariance entry, with the columns parameter, component, column,
            other_column, mean, sd, lower and upper. Each pair of columns stands once, and entries that the model holds
            at zero are left out. A +log model also has a "location" for each mean. The rows "dof" of a +t model and
            "noise_weight" of a +noise model belong to no component. Each level of a discrete column has a
            "probability".
        """
        import pandas as pd

        p, transform, k = self._paired_draws(draws, seed)[1], self._transform, self.spec.k
        names = np.array(units.coordinate_keys(transform), object)
        dense, levels = self.spec.model.kind == "full", self._level_names()
        drawn, unnamed = self._reported(p, dense), [None] * len(names)
        if not dense:
            rows = columns = np.arange(transform.d)
        else:
            rows, columns = np.triu_indices(transform.d)
            drawn["covariances"] = drawn["covariances"][..., rows, columns]
        entries: dict[str, tuple[Any, Any]] = {"covariances": (names[rows], names[columns])}
        entries["means"] = entries["locations"] = names, unnamed
        entries["probabilities"] = levels, [None] * len(levels)
        tables = []
        for name, values in drawn.items():
            column, other = entries.get(name, ([None], [None]))
            components = np.arange(k) if values.ndim > 1 else np.array([None])
            place = {
                "parameter": name.replace("ities", "ity").removesuffix("s"),
                "component": components.repeat(len(column)),
                "column": pd.Series(list(column) * len(components), dtype=object),
                "other_column": pd.Series(list(other) * len(components), dtype=object),
            }
            tables.append(pd.DataFrame(place | _figures(values.reshape(len(values), -1).cpu().numpy(), level)))
        return pd.concat(tables, ignore_index=True)

    def log_predictive(self, x: Any, draws: int = 256, seed: int = 0) -> Any:
        """The log of the density of new rows, averaged over the posterior.

        Args:
            x: Rows (n, n_features), in any form that the mixture scores.
            draws: The number of draws from the posterior to average over.
            seed: The same seed gives the same draws.

        Returns:
            (n,) a tensor for a tensor, and otherwise an array.
        """
        return self._pooled(*self._paired_draws(draws, seed))._evaluate(Measures.log_prob, x, trains=False)

    def predict_proba(self, x: Any, draws: int = 256, seed: int = 0) -> Any:
        """Membership probabilities averaged over the posterior, which are less sure than the mixture's own.

        Args:
            x: Rows (n, n_features), in any form that the mixture scores.
            draws: The number of draws from the posterior to average over.
            seed: The same seed gives the same draws.

        Returns:
            (n, K) a tensor for a tensor, and otherwise an array.
        """

        def memberships(measures: Measures, rows: Tensor) -> Tensor:
            return measures.log_odds(rows, self.spec.k).T.unflatten(0, (-1, self.spec.k)).softmax(1).mean(0).T

        return self._pooled(*self._paired_draws(draws, seed))._evaluate(memberships, x, trains=False)

    @torch.inference_mode(False)
    def to_pyro(
        self, x: Any, sample_weight: Any = None, weight_type: str = "auto"
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """The mixture as a Pyro program, under the prior that it was fitted with, for inference of your own.

        Args:
            x: The rows (n, n_features) to condition on.
            sample_weight: (n,) row weights.
            weight_type: "frequency", "sampling" or "auto", as in `fit_select`.

        Returns:
            The `model` and its fitted `guide`, neither of which takes arguments. The one latent site, "u", is whitened,
            so NUTS needs little warm-up; all that `sample` gives are deterministic sites. The guide's two
            parameters have names of their own, which end in ".loc" and ".scale", so several guides can share Pyro's
            store.
        """
        require_pyro("to_pyro")
        from torchgmm.bayes.single import new_guide, new_model

        tensors = self._guide
        source = source_for(x, self._table, sample_weight, tensors["loc"].device, weight_type)
        settings = dict(zip(SAVED_SETTINGS, tensors["prior"].tolist(), strict=True))
        prior = Prior(
            **settings, level_concentration=float(tensors.get("level_concentration", Prior.level_concentration))
        )
        target = Target(source, prior, tensors["spread"], tensors["scale"], tensors.get("correlated"), self._mixing)
        return (
            new_model(target, *self._maps(), lambda p: self._reported(self._ordered(p))),
            new_guide(tensors["loc"], tensors["log_scale"].exp()),
        )

    @property
    def _guide(self) -> dict[str, Tensor]:
        return dict(self.named_buffers())

    @property
    def _transform(self) -> Transform:
        """That of the continuous columns."""
        return self._table

    @property
    def _table(self) -> Transform:
        return self._mixture[0].transform

    @property
    def _mixing(self) -> Mixing:
        mixture = self._mixture[0]
        if not self.spec.model.noise:
            return Mixing(mixture.equal_weights)
        return WithNoise(mixture.equal_weights, low=mixture.noise_part.low, high=mixture.noise_part.high)

    def _level_names(self) -> list[str]:
        return []

    def _maps(self) -> tuple[Parameterisation, Preconditioner]:
        """From free coordinates to a mixture, and from the guide's coordinates to those."""
        guide = self._guide
        kind = Profiles if "mean" not in guide else MixedParameters if "log_probability" in guide else Parameters
        mode, layout = kind._make(map(guide.get, kind._fields)), Layout([self.spec], guide["loc"].device)
        parameterisation = Parameterisation(layout, mode, float(guide["n"]), guide["spread"], self._mixing.equal)
        return parameterisation, Preconditioner([guide.get("whitener")], parameterisation.sizes, layout.device)

    def _ordered(self, p: AnyParameters) -> AnyParameters:
        """Draws with their components in the mixture's order, not the mode's."""
        return each(lambda field: field.unflatten(0, (-1, self.spec.k))[:, self._guide["order"]].flatten(0, 1), p)

    def _draws(self, noise: Tensor) -> tuple[Layout, AnyParameters]:
        """The parameters for standard Normal `noise` (m, p), as m fits whose weights leave out any noise's share."""
        guide, (parameterisation, preconditioner) = self._guide, self._maps()
        z = preconditioner((guide["loc"] + guide["log_scale"].exp() * noise)[None])[0]
        parameterisation = parameterisation.repeat(len(z))
        return parameterisation.layout, self._ordered(parameterisation(z).parameters())

    def _paired_draws(self, draws: int, seed: int) -> tuple[Layout, AnyParameters]:
        loc = self._guide["loc"]
        draws, seed = whole_number("draws", draws, 2), whole_number("seed", seed, 0)
        return self._draws(paired_noise([seed], draws, len(loc), loc.device))

    def _quantities(self, whole: AnyParameters, dense: bool) -> dict[str, Tensor]:
        """Those that each component has of its own."""
        p, transform = parts_of(whole)[0], self._transform
        # These axes need not be orthonormal, so the covariance has their inverse.
        p = p if p.axes is None else p._replace(axes=torch.linalg.inv_ex(p.axes)[0].mT)
        values = {
            "weights": p.weight,
            "means": moments.means(p, transform),
            "covariances": (moments.covariances if dense else moments.variances)(p, transform),
        }
        return values | ({"locations": units.means(p, transform)} if self.spec.model.log else {})

    def _reported(self, p: AnyParameters, dense: bool = True) -> dict[str, Tensor]:
        """Draws in the input's units, along a leading axis. Unless `dense`, covariances are only their diagonals."""
        model, k = self.spec.model, self.spec.k
        values = {name: value.unflatten(0, (-1, k)) for name, value in self._quantities(p, dense).items()}
        if (dof := parts_of(p)[0].dof) is not None:
            values["dof"] = dof[::k]
        if model.noise:
            kept = values["weights"].sum(1)
            values |= {"weights": values["weights"] / kept[:, None], "noise_weight": 1 - kept}
        return values

    def _pooled(self, layout: Layout, draws: AnyParameters) -> ScoringState:
        """The predictive density is one large mixture, of the components of all draws."""
        p = parts_of(draws)[0]
        p, background = self._mixing.separated(orthonormalise(layout, p)._replace(weight=p.weight / len(layout)))
        model = get_model(("VVI" if p.axes is None else "VVV") + self.spec.model.suffix)
        pooled = _Pooled.from_fit(ModelSpec(model, len(p.weight)), p, self._transform, background=background)
        with torch.inference_mode(False):
            pooled.dof = None if p.dof is None else p.dof.clone()
        return pooled.requires_grad_(False)
