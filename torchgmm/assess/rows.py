"""The user's rows, as a fitted mixture sees them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.tensors import Parameters, each
from torchgmm.data.arrays import column_label
from torchgmm.data.reader import Table, open_reader
from torchgmm.data.survey import check_weights
from torchgmm.nn import GaussianMixture
from torchgmm.nn.units import coordinate_keys

_TILE = 2**17  # numbers that stay in a CPU's cache
_NO_ROWS = "x has no row with values and a positive weight. Pass the rows that were fitted, or others like them."


def as_mixture(gmm: Any) -> GaussianMixture:
    """A mixture itself, or the winner of a result."""
    mixture = getattr(gmm, "best", gmm)
    if not isinstance(mixture, GaussianMixture):
        raise ValueError(
            f"The first argument is a {type(gmm).__name__}. Pass a GaussianMixture or a result of fit_select, "
            "and then the rows."
        )
    return mixture


def parameters_of(gmm: GaussianMixture) -> Parameters:
    """The working parameters, without a graph."""
    return each(Tensor.detach, gmm.working_parameters())


def logits(gmm: GaussianMixture, x: Any, sample_weight: Any = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of logits (K, m) and row weights (m,), in float64. A row with nothing observed weighs 0."""
    transform = gmm.transform
    reader, device = open_reader(x, sample_weight, transform.names, transform.width), transform.centre.device
    size = max(_TILE // max(gmm.n_components, transform.width), 1024) * (1 if device.type == "cpu" else 64)
    total, start = 0.0, 0
    for rows, weight in reader.blocks(device, size):
        observed = transform.select(rows).isnan().all(1).logical_not_().double()
        if weight is not None:
            check_weights(weight, start)
        weight = observed if weight is None else weight * observed
        total, start = total + float(weight.sum()), start + len(rows)
        yield gmm(rows.double()).T, weight
    if not total:
        raise ValueError(_NO_ROWS)


def generator(seed: int) -> np.random.Generator:
    """A stream of its own: with the plain seed, draws would follow any data that was simulated from that seed."""
    return np.random.default_rng([seed, int.from_bytes(b"torchgmm")])


class Sample(NamedTuple):
    """Some of the user's rows, in their order and on the mixture's device."""

    rows: Tensor  # (m, width) float64, as they came
    positions: np.ndarray
    n_rows: int  # of the whole


def thinned(gmm: GaussianMixture, x: Any, most: int, seed: int = 0) -> Sample:
    """A uniform sample of at most `most` rows."""
    reader, device = open_reader(x, None, gmm.transform.names, gmm.n_features), gmm.transform.centre.device
    n = reader.length if isinstance(reader, Table) else sum(len(rows) for rows, _ in reader.blocks(device))
    if not n:
        raise ValueError(_NO_ROWS)
    positions = np.sort(generator(seed).choice(n, min(n, most), replace=False))
    if isinstance(reader, Table):
        return Sample(reader.take(positions)[0].to(device, torch.float64), positions, n)
    parts, start = [], 0
    for rows, _ in reader.blocks(device):
        parts.append(rows[positions[(positions >= start) & (positions < start + len(rows))] - start].double())
        start += len(rows)
    return Sample(torch.cat(parts), positions, n)


def completed(gmm: GaussianMixture, rows: Tensor) -> Tensor:
    """Working rows (m, d), with missing cells at their conditional means."""
    transform = gmm.transform
    return transform.apply(gmm.impute(rows) if transform.select(rows).isnan().any() else rows, torch.float64)


def coordinate_names(gmm: GaussianMixture) -> list[str]:
    """What each of the mixture's d coordinates is called."""
    return [key if isinstance(key, str) else column_label(None, key) for key in coordinate_keys(gmm.transform)]
