"""The mixture that a measure or a plot is given, by itself or as the best of a result."""

from typing import Any, cast

from torch import Tensor

from torchgmm.core.tensors import each
from torchgmm.data.arrays import column_label
from torchgmm.data.weights import check_weight_type
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.nn.units import coordinate_keys
from torchgmm.result import Result

Fitted = GaussianMixture | Result


def as_mixture(gmm: Fitted) -> GaussianMixture:
    """A mixture itself, or the best one of a result."""
    mixture = getattr(gmm, "best", gmm)
    if isinstance(mixture, MixedTypeMixture):
        raise ValueError(
            "This needs every column to be continuous, and the mixture has discrete ones. For those there are "
            "plot.item_profiles and metrics.bivariate_residuals; its other columns are in its .continuous."
        )
    if not isinstance(mixture, GaussianMixture):
        raise ValueError(
            f"The first argument is a {type(gmm).__name__}. Pass a GaussianMixture or a result of fit_select, "
            "and then the rows."
        )
    return mixture


def any_mixture(gmm: Fitted) -> GaussianMixture:
    """As `as_mixture`, but it may have discrete columns: for callers that need only densities and posteriors."""
    mixture: Any = getattr(gmm, "best", gmm)
    return cast(GaussianMixture, mixture) if isinstance(mixture, MixedTypeMixture) else as_mixture(gmm)


def parameters_of(gmm: GaussianMixture) -> Parameters:
    """The parameters in working coordinates (the centred and scaled columns of the fit), without gradients."""
    return each(Tensor.detach, gmm.working_parameters())


def weight_type_of(gmm: Fitted, weight_type: str | None) -> str:
    """Whether row weights are frequencies or sampling weights: as the caller says, or else as the fit was told."""
    weight_type = getattr(gmm, "weight_type", "auto") if weight_type is None else weight_type
    check_weight_type(weight_type)
    return weight_type


def coordinate_names(gmm: GaussianMixture) -> list[str]:
    """The names of the d columns that the mixture describes, or "PC1", "PC2", ... under `reduce`."""
    return [key if isinstance(key, str) else column_label(None, key) for key in coordinate_keys(gmm.transform)]
