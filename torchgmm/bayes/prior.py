"""The prior's settings. See docs/priors.md for the formulas."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

SAVED_SETTINGS = ("concentration", "mean_sd", "rate", "shape_dof")  # their order in files, which must never change


@dataclass(frozen=True, kw_only=True)
class Prior:
    """A weak prior for `method="map"` or `"vi"`, scaled to the data.

    S below is diagonal, with the columns' variances, reduced where a distant cluster or outlier has inflated them.

    Args:
        concentration: The weights are Dirichlet with this concentration. More makes them more nearly equal.
        mean_sd: Each mean is Normal about the data's centre, with this many column standard deviations.
        rate: tr(S Σ⁻¹) / d is exponential with this rate, which keeps every covariance positive. Lower it for
            clusters that are far narrower than the data as a whole.
        shape_dof: The degrees of freedom of a covariance's shape. More makes shapes more like that of S.
        level_concentration: Each cluster's probabilities of a discrete column's levels are Dirichlet with this
            concentration, which acts as so many rows at each level. The default is Jeffreys'. More also makes ordinal
            slopes more alike.

    Raises:
        ValueError: If a setting is not a positive, finite number.

    Example:
        >>> import torchgmm
        >>> x, labels = [0.0, 0.1, 0.3, 0.4, 5.0], [0, 0, 0, 0, 1]
        >>> prior = torchgmm.Prior(concentration=10)  # ten pseudo-rows for each weight
        >>> gmm = torchgmm.GaussianMixture.from_labels(x, labels, "V", prior=prior)
        >>> [round(weight, 2) for weight in gmm.weights.tolist()]
        [0.56, 0.44]
    """

    concentration: float = 1.0
    mean_sd: float = 2.0
    rate: float = 0.05
    shape_dof: float = 2.0
    level_concentration: float = 0.5

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise ValueError(
                    f"Prior({field.name}={value!r}) is not a distribution. "
                    "Give a positive, finite number; for no prior at all, use Prior.flat()."
                )
            object.__setattr__(self, field.name, float(value))

    @staticmethod
    def flat() -> "Prior":
        """No prior at all.

        Returns:
            The improper flat prior, under which MAP gives the MLE. It has no evidence, so VI refuses it.
        """
        return _Flat()

    @property
    def is_flat(self) -> bool:
        """Whether this is `Prior.flat()`."""
        return isinstance(self, _Flat)


class _Flat(Prior):
    def __repr__(self) -> str:
        return "Prior.flat()"


def checked_prior(prior: Any) -> Prior:
    if prior is not None and not isinstance(prior, Prior):
        raise ValueError(f"prior={prior!r} is not a prior. Give torchgmm.Prior(...) or torchgmm.Prior.flat().")
    return prior or Prior()
