"""How much the clusters and the parameters owe to the particular rows that were drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.bootstrap import bootstrap
from torchgmm.assess.marginals import column_variances
from torchgmm.assess.rows import Fitted, as_mixture, coordinate_names, parameters_of, weight_type_of
from torchgmm.core.counts import whole_number
from torchgmm.core.models import WIDE
from torchgmm.core.tensors import join
from torchgmm.data.prepare import source_for
from torchgmm.data.streams import is_stream
from torchgmm.data.transform import Transform
from torchgmm.em.loop import Settings
from torchgmm.em.stopping import HARD_TOLERANCE
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.mixing.base import Mixing
from torchgmm.nn import GaussianMixture, units
from torchgmm.nn.posterior import central_interval
from torchgmm.request import one_of

if TYPE_CHECKING:
    import pandas as pd

_TOLERANCE = 1e-3  # nats of log-likelihood, which is small beside the half nat that a refit gains for each parameter
_RESTARTS = 4

_QUANTITIES: dict[str, Callable[[Parameters, Transform], Tensor]] = {
    "weights": lambda p, _: p.weight,
    "means": units.means,
    "variances": lambda p, transform: column_variances(p) * units.column_units(transform).square(),
    "covariances": units.covariances,
}


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """A mixture's bootstrap refits, with their components matched to its own.

    Attributes:
        mixture: The mixture that was refitted.
        jaccard: (K,) each cluster's mean Jaccard index with its closest match in a refit; 0 if it has no rows.
        n_refits: The number of refits that all figures rest on.
        n_failed: The number of further refits, which collapsed and are left out.
    """

    mixture: GaussianMixture
    jaccard: np.ndarray
    n_refits: int
    n_failed: int
    _parameters: Parameters

    def _values(self, name: str, p: Parameters) -> np.ndarray:
        return _QUANTITIES[one_of("name", name, list(_QUANTITIES))](p, self.mixture.transform).numpy(force=True)

    def draws(self, name: str) -> np.ndarray:
        """A parameter's value in each refit.

        Args:
            name: "weights", "means", "variances" or "covariances".

        Returns:
            (n_refits, K, ...) in the mixture's units.
        """
        values = self._values(name, self._parameters)
        return values.reshape(self.n_refits, -1, *values.shape[1:]).copy()

    def standard_error(self, name: str) -> np.ndarray:
        """A parameter's standard deviation over the refits.

        Args:
            name: "weights", "means", "variances" or "covariances".

        Returns:
            (K, ...) in the mixture's units.
        """
        return self.draws(name).std(0, ddof=1)

    def interval(self, name: str, level: float = 0.95) -> np.ndarray:
        """A parameter's percentile intervals.

        Args:
            name: "weights", "means", "variances" or "covariances".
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
            A DataFrame with the columns parameter, component, column, estimate, se, lower and upper.
        """
        import pandas as pd

        parts, fitted = [], parameters_of(self.mixture)
        for name in ("weights", "means", "variances"):
            columns = [""] if name == "weights" else coordinate_names(self.mixture)
            lower, upper = self.interval(name, level)
            figures = {"estimate": self._values(name, fitted), "se": self.standard_error(name)}
            figures |= {"lower": lower, "upper": upper}
            keys = pd.MultiIndex.from_product(
                [[name[:-1]], range(len(self.jaccard)), columns], names=["parameter", "component", "column"]
            )
            parts.append(pd.DataFrame({key: values.ravel() for key, values in figures.items()}, keys))
        return pd.concat(parts).reset_index()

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
    seed: int = 0,
) -> Stability:
    """Bootstrap a mixture, for the stability of its clusters and the standard errors of its parameters.

    Each refit starts from the mixture, and keeps its model, `equal_weights` and preprocessing.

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
    weight_type = weight_type_of(gmm, weight_type)
    hard = one_of("method", method, ("em", "cem")) == "cem" if method else getattr(gmm, "method", None) == "cem"
    gmm, n_refits, seed = as_mixture(gmm), whole_number("n_refits", n_refits, 2), whole_number("seed", seed, 0)
    if restarts is None:
        # Under CEM and on wide data the posteriors are 0 or 1, so a refit stays near its start and looks stable.
        restarts = _RESTARTS if hard or gmm.transform.d > WIDE else 0
    restarts = whole_number("restarts", restarts, 0)
    if is_stream(x):
        raise ValueError("Resampling needs rows that keep their places, and x is a stream. Pass a table or a memmap.")
    source = source_for(x, gmm.transform, sample_weight, gmm.transform.centre.device, weight_type)
    if source.n < 2:
        raise ValueError(f"x has {source.n:g} rows by weight, too few to resample. Pass the rows that were fitted.")
    labels = torch.as_tensor(gmm.predict(x), device=source.device)
    tolerance, dtype = (HARD_TOLERANCE, torch.float64) if hard else (_TOLERANCE, source.dtype)
    # A rare collapse is left out and counted. If most refits collapse, the mixture itself needs floors, and so do they.
    for family, floor_share in (Gaussian(reg_covar=0.0), 0.0), (Gaussian(), 1.0):
        settings = Settings(
            family, tolerance, Mixing(gmm.equal_weights), dtype=dtype, hard=hard, floor_share=floor_share
        )
        parts = list(bootstrap(source, gmm.fit_spec, parameters_of(gmm), labels, n_refits, restarts, settings, seed))
        if 2 * (done := sum(len(part.jaccard) for part in parts)) > n_refits:
            break
    if done < 2:
        raise ValueError(
            f"{n_refits - done} of {n_refits} refits collapsed, because a resample leaves some component too few "
            f"distinct rows for model {gmm.model}. Use fewer components, or a model with fewer parameters."
        )
    jaccard = np.ma.masked_invalid(np.concatenate([part.jaccard for part in parts])).mean(0).filled(0.0)
    return Stability(gmm, jaccard, done, n_refits - done, join([part.parameters for part in parts]))
