"""The user's rows, as a fitted mixture sees them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchgmm.data.reader import open_reader
from torchgmm.nn import GaussianMixture

_TILE = 2**17  # posterior probabilities that stay in a CPU's cache


def as_mixture(gmm: Any) -> GaussianMixture:
    """A mixture itself, or the winner of a result."""
    mixture = getattr(gmm, "best", gmm)
    if not isinstance(mixture, GaussianMixture):
        raise ValueError(
            f"The first argument is a {type(gmm).__name__}. Pass a GaussianMixture or a result of fit_select, "
            "and then the rows."
        )
    return mixture


def checked_weights(weight: Tensor) -> Tensor:
    if not bool((weight.isfinite() & (weight >= 0)).all()):
        raise ValueError("sample_weight has negative, infinite or missing values. Give frequencies from 0.")
    return weight


def posteriors(gmm: GaussianMixture, x: Any, sample_weight: Any = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of posterior probabilities (K, m) and row weights (m,), in float64 on the mixture's device."""
    reader = open_reader(x, sample_weight, gmm.transform.names, gmm.n_features)
    device = gmm.transform.centre.device
    size = max(_TILE // gmm.n_components, 1024) * (1 if device.type == "cpu" else 64)
    for rows, weight in reader.blocks(device, size):
        posterior = gmm.predict_proba(rows.double()).T
        yield posterior, posterior.new_ones(len(rows)) if weight is None else checked_weights(weight)
    if not reader.length:
        raise ValueError("x has no rows. Pass the rows that the mixture was fitted to, or others like them.")
