"""How much the clusters and the parameters owe to the particular rows that were drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.bootstrap import Bootstrap
from torchgmm.assess.fitted import Fitted, coordinate_names
from torchgmm.assess.trainable import AnyParameters, Mixture, continuous_of, joint_parameters
from torchgmm.core.counts import whole_number
from torchgmm.core.models import WIDE
from torchgmm.core.tensors import join
from torchgmm.data.transform import Transform
from torchgmm.families.discrete.product import parts_of
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import moments, units
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.nn.posterior import central_interval
from torchgmm.request import one_of

if TYPE_CHECKING:
    import pandas as pd

_RESTARTS = 4


# From the parameters of C components: (C, d) or (C, d, d).
_OF_COLUMNS: dict[str, Callable[[Parameters, Transform], Tensor]] = {
    "means": moments.means,
    "locations": units.means,
    "variances": moments.variances,
    "covariances": moments.covariances,
}
_SHARED = ("dof", "noise_weight")  # by all components
_SHARES = ("weights", "noise_weight", "probabilities")


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """A mixture's bootstrap refits, with their components matched to its own.

    Attributes:
        mixture: The mixture that was refitted.
        jaccard: (K,) each cluster's mean Jaccard index with its closest match in a refit; 0 if it has no rows.
        n_refits: The number of refits that all figures rest on.
        n_failed: The number of further refits, which collapsed and are left out.
    """

    mixture: Mixture
    jaccard: np.ndarray
    n_refits: int
    n_failed: int
    _parameters: AnyParameters
    _sampled: bool = False  # whether the refits saw only a sample of the rows

    @property
    def _shared(self) -> list[str]:
        model = self.mixture.fit_spec.model
        return list(compress(_SHARED, (model.student, model.noise)))

    @property
    def _columns(self) -> dict[str, list[str]]:
        """For each quantity that a component has one of for each column or level, their names."""
        gmm, measured = self.mixture, continuous_of(self.mixture)
        found = {} if measured is None else dict.fromkeys(_OF_COLUMNS, coordinate_names(measured))
        if isinstance(gmm, MixedTypeMixture):
            found["probabilities"] = [
                f"{key} = {level}" for key, levels in gmm.probabilities.items() for level in levels
            ]
        return found

    def _values(self, name: str, p: Any) -> np.ndarray:
        """Along a first axis, for each of the fits in `p`."""
        k, name = len(self.jaccard), one_of("name", name, ["weights", *self._columns, *self._shared])
        if name == "probabilities" and isinstance(self.mixture, MixedTypeMixture):
            shown = self.mixture.transform.items.free
            return p.log_probability.exp().unflatten(0, (-1, k)).numpy(force=True)[..., shown]
        if name in _OF_COLUMNS:
            measured, own = continuous_of(self.mixture), parts_of(p)[0]
            assert measured is not None
            return _OF_COLUMNS[name](own, measured.transform).unflatten(0, (-1, k)).numpy(force=True)
        if name == "dof":
            return p.dof[::k].numpy(force=True)
        weights = p.weight.reshape(-1, k).numpy(force=True)
        return weights / weights.sum(1, keepdims=True) if name == "weights" else 1 - weights.sum(1)

    def draws(self, name: str) -> np.ndarray:
        """A parameter's value in each refit.

        Args:
            name: "weights", "means", "locations", "variances" or "covariances"; or "dof" under +t, and
                "noise_weight" under +noise, which have no axis of K; or "probabilities", of the levels of all discrete
                columns in turn.

        Returns:
            (n_refits, K, ...) in the mixture's units.
        """
        draws = self._values(name, self._parameters).copy()
        if not self._sampled:
            return draws
        # They have the right spread, but about the sample's estimates.
        with np.errstate(invalid="ignore"):
            shift = self._values(name, joint_parameters(self.mixture)) - draws.mean(0)
        draws += np.where(np.isfinite(shift), shift, 0.0)
        return draws.clip(0, 1) if name in _SHARES else draws

    @np.errstate(invalid="ignore")  # a mean that does not exist is inf
    def standard_error(self, name: str) -> np.ndarray:
        """A parameter's standard deviation over the refits.

        Args:
            name: "weights", "means", "locations", "variances" or "covariances"; or "dof" under +t, and
                "noise_weight" under +noise, which have no axis of K; or "probabilities", of the levels of all discrete
                columns in turn.

        Returns:
            (K, ...) in the mixture's units.
        """
        return self.draws(name).std(0, ddof=1)

    @np.errstate(invalid="ignore")
    def interval(self, name: str, level: float = 0.95) -> np.ndarray:
        """A parameter's percentile intervals.

        Args:
            name: "weights", "means", "locations", "variances" or "covariances"; or "dof" under +t, and
                "noise_weight" under +noise, which have no axis of K; or "probabilities", of the levels of all discrete
                columns in turn.
            level: The share of refits inside each interval.

        Returns:
            (2, K, ...) the lower ends and the upper ends.
        """
        return central_interval(self.draws(name), level)

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """The estimate, standard error and percentile interval of each weight, mean and variance.

        Args:
            level: The share of refits inside each interval.

        Returns:
            A DataFrame with the columns parameter, component, column, estimate, se, lower and upper. A +log model also
            has a "location" for each mean. The rows "dof" and "noise_weight" belong to no component. Each level of a
            discrete column has a "probability".
        """
        import pandas as pd

        parts, fitted, model = [], joint_parameters(self.mixture), self.mixture.fit_spec.model
        named = self._columns
        listed = [name for name in named if name != "covariances" and (name != "locations" or model.log)]
        for name in ("weights", *listed, *self._shared):
            columns, singular = named.get(name, [""]), name.replace("ities", "ity").removesuffix("s")
            components = [None] if name in _SHARED else range(len(self.jaccard))
            lower, upper = self.interval(name, level)
            figures = {"estimate": self._values(name, fitted), "se": self.standard_error(name)}
            figures |= {"lower": lower, "upper": upper}
            keys = pd.DataFrame(product([singular], components, columns), columns=["parameter", "component", "column"])
            parts.append(keys.assign(**{key: values.ravel() for key, values in figures.items()}))
        return pd.concat(parts, ignore_index=True)

    def __repr__(self) -> str:
        failed = f" ({self.n_failed} more collapsed, and are left out)" if self.n_failed else ""
        values = ", ".join(f"{value:.2f}" for value in self.jaccard)
        return f"Jaccard index by cluster over {self.n_refits} bootstrap refits{failed}: {values}"


@torch.inference_mode()
def stability(
    gmm: Fitted,
    x: Any,
    n_refits: int = 200,
    *,
    method: str | None = None,
    restarts: int | None = None,
    sample_weight: Any = None,
    weight_type: str | None = None,
    covariates: Any = None,
    rows_per_cluster: int | None = None,
    seed: int = 0,
) -> Stability:
    """Bootstrap a mixture, for the stability of its clusters and the standard errors of its parameters.

    Each refit starts from the mixture, and keeps its model, `equal_weights`, preprocessing, `log_columns` and
    `noise_box`.

    Args:
        gmm: A mixture, or a result of `fit_select` for its best one.
        x: The rows (n, n_features) that it was fitted to, as a table or a memmap.
        n_refits: The number of resamples.
        method: "em" or "cem". By default it is "cem" for a result of that method, and otherwise "em".
        restarts: The number of fresh k-means++ starts that each refit also tries; it keeps the likeliest fit. The
            default is 4 under CEM and for more than 50 columns, and otherwise 0.
        sample_weight: (n,) row weights. Under frequencies a resample draws n observations. Under sampling weights it
            draws rows, which keep their weights.
        weight_type: As in `fit_select`. By default it is the one that a result was fitted with, or "auto".
        covariates: Those that the mixture was fitted with, if any, for the refits.
        rows_per_cluster: For speed on a large table: about so many of each cluster's rows stand in for all of them.
            Standard errors are still those of the whole table. Rows that repeat are counted instead, if few differ.
        seed: The same seed gives the same resamples.

    Returns:
        A `Stability`, with each cluster's `jaccard` index, and the parameters' `standard_error` and `interval`.

    Example:
        >>> import torchgmm
        >>> from sklearn.datasets import load_iris
        >>> x, species = load_iris(return_X_y=True)
        >>> result = torchgmm.fit_select(x, 3, "VEV")
        >>> refits = torchgmm.metrics.stability(result, x, n_refits=20)
        >>> bool(refits.jaccard.min() > 0.9), refits.standard_error("means").shape
        (True, (3, 4))
    """
    n_refits, seed = whole_number("n_refits", n_refits, 2), whole_number("seed", seed, 0)
    if rows_per_cluster is not None:
        rows_per_cluster = whole_number("rows_per_cluster", rows_per_cluster, 100)
    bootstrap = Bootstrap(gmm, x, sample_weight, weight_type, method, covariates, rows_per_cluster, seed)
    if restarts is None:
        # Under CEM and on wide data the posteriors are 0 or 1, so a refit stays near its start and looks stable.
        restarts = _RESTARTS if bootstrap.hard or bootstrap.gmm.transform.continuous.d > WIDE else 0
    restarts = whole_number("restarts", restarts, 0)
    parts, done = bootstrap.run(n_refits, restarts, seed, lambda refits: (refits.parameters, refits.jaccard))
    parameters, jaccards = zip(*parts, strict=True)
    jaccard = np.ma.masked_invalid(np.concatenate(jaccards)).mean(0).filled(0.0)
    return Stability(bootstrap.gmm, jaccard, done, n_refits - done, join(parameters), bootstrap.sampled)
