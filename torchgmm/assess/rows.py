"""The user's rows as a fitted mixture sees them: all of them in blocks, or a sample."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.fitted import Fitted, any_mixture, weight_type_of
from torchgmm.data.devices import CPU
from torchgmm.data.reader import Reader, TableReader, joined, open_reader
from torchgmm.data.streams import is_stream
from torchgmm.data.variables import check_same_order, complete_weights, named_columns
from torchgmm.data.weights import WeightSums, check_weights
from torchgmm.nn import GaussianMixture
from torchgmm.nn.covariates import regression_of

_BLOCK_CELLS = 2**17  # rows × columns that are scored at once, so that they stay in a CPU's cache
_LEAST_LOG_POSTERIOR = -230.0  # keeps logs finite, and products clear of denormal numbers, which are very slow
_NO_ROWS = "x has no row with values and a positive weight. Pass the rows that were fitted, or others like them."


def with_covariates(gmm: Any, x: Any, covariates: Any, sample_weight: Any) -> tuple[np.ndarray, Any]:
    """The design matrix of the table x, and its row weights with 0 for the rows that lack a covariate."""
    if is_stream(x):
        raise ValueError("covariates= is matched to the rows by position, and x is a stream. Pass a table or a memmap.")
    check_same_order(x, covariates, "covariates")
    matrix = regression_of(gmm).design.matrix(covariates, len(x), gmm.transform.missing)
    return matrix, complete_weights(matrix, sample_weight)


def refuse_without_covariates(gmm: Any, why: str) -> None:
    """For a call that was given none."""
    if gmm.covariates:
        raise ValueError(f"The mixture was fitted with covariates, and {why}. Pass them as covariates=.")


def covariates_at(columns: dict[Any, Any], places: np.ndarray) -> dict[Any, Any] | None:
    """Those rows of the covariates' `named_columns`, as a mixture's scores take them; None if there are no columns."""
    return {name: own.array[places] for name, own in columns.items()} or None


class Block(NamedTuple):
    """What a mixture makes of m rows, in float64."""

    log_density: Tensor  # (m,)
    log_posterior: Tensor  # (K, m) given that the row is not from the uniform noise component
    noise: Tensor  # (m,) the probability that it is from there; 0 unless the model has +noise
    weight: Tensor  # (m,)
    height: Tensor  # (m,) `log_density` without the Jacobian of a +log model; NaN for a row with a missing cell

    @property
    def clustered(self) -> Tensor:
        """(m,) the part of each row's weight that belongs to the clusters."""
        return self.weight * (1 - self.noise)

    @property
    def entropy(self) -> Tensor:
        """(m,) that of each row's posterior, as a share of the most that it can be."""
        k = len(self.log_posterior)
        return -(self.log_posterior.exp() * self.log_posterior).sum(0) / (math.log(k) or 1.0)


class Scores:
    """Iterates over x in blocks of rows, skipping the rows that have nothing observed or no weight.

    The weights are as given: after the last block, `scale` is the factor that makes them sum to the sample size n.
    """

    def __init__(
        self, gmm: Fitted, x: Any, sample_weight: Any, weight_type: str | None, covariates: Any = None
    ) -> None:
        self.gmm, self.weight_type, self.scale = any_mixture(gmm), weight_type_of(gmm, weight_type), 1.0
        self.covariates = {}
        if covariates is not None:
            sample_weight = with_covariates(self.gmm, x, covariates, sample_weight)[1]
            self.covariates = named_columns(covariates, len(x), "covariates")
        self.reader = reader_for(self.gmm, x, sample_weight)

    def __iter__(self) -> Iterator[Block]:
        return (self._block(*part) for part in self.rows())

    def rows(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each block's rows in float64, their weights, which are complete, and their places in x."""
        transform, sums, start = self.gmm.transform, WeightSums(), 0
        device = transform.centre.device
        size = max(_BLOCK_CELLS // max(self.gmm.n_components, transform.width), 1024)
        for rows, given in self.reader.blocks(device, size if device.type == "cpu" else 64 * size):
            weight = rows.new_ones(len(rows), dtype=torch.float64) if given is None else given
            check_weights(weight, start)
            places = torch.arange(start, start := start + len(rows), device=device)
            missing = transform.select(rows).isnan()
            if (empty := missing.all(1) | (weight == 0)).any():
                rows, weight, missing, places = rows[~empty], weight[~empty], missing[~empty], places[~empty]
            if len(rows):
                sums += WeightSums.of(weight, given is not None)
                yield rows.double(), weight, ~missing.any(1), places
        if not sums.total:
            raise ValueError(_NO_ROWS)
        self.scale = sums.scale(self.weight_type)

    def _block(self, rows: Tensor, weight: Tensor, complete: Tensor, places: Tensor) -> Block:
        given = covariates_at(self.covariates, places.cpu().numpy())
        gmm, model, joint = self.gmm, self.gmm.fit_spec.model, self.gmm(rows, given).T
        log_density = gmm.log_prob(rows, given) if model.log or model.noise else joint.logsumexp(0)
        noise = gmm.noise_probability(rows, given) if model.noise else torch.zeros_like(weight)
        height = log_density - gmm.transform.log_offset(rows) if model.log else log_density
        log_posterior = joint.log_softmax(0).clamp_(min=_LEAST_LOG_POSTERIOR)
        return Block(log_density, log_posterior, noise, weight, height.where(complete, torch.nan))


def reader_for(gmm: GaussianMixture, x: Any, sample_weight: Any) -> Reader:
    transform = gmm.transform
    return open_reader(x, sample_weight, transform.names, transform.width, transform.missing, transform.encoded)


def _weights(reader: Reader) -> Tensor | None:
    """All rows' weights, if there are any. A stream is read to its end, so that its length is known too."""
    blocks = [(None, reader.weights)] if isinstance(reader, TableReader) else reader.blocks(CPU)
    if not (parts := [weight for _, weight in blocks if weight is not None]):
        return None
    check_weights(weight := torch.cat(parts))
    return weight


def row_weights(gmm: GaussianMixture, x: Any, sample_weight: Any) -> Tensor | None:
    """Each row's weight in float64, as it was given beside a table or within a stream."""
    return None if sample_weight is None else _weights(reader_for(gmm, x, sample_weight))


def generator(seed: int) -> np.random.Generator:
    """Random numbers that are independent of any data that the user simulated from the same seed."""
    return np.random.default_rng([seed, int.from_bytes(b"torchgmm")])


class Sample(NamedTuple):
    """Some of the user's rows, in their order and on the mixture's device."""

    rows: Tensor  # (m, width) float64, as they came
    positions: np.ndarray
    n_rows: int  # of the whole, less the rows of weight 0
    weight: np.ndarray | None

    def only(self, kept: np.ndarray) -> "Sample":
        rows = self.rows[torch.as_tensor(kept, device=self.rows.device)]
        return Sample(rows, self.positions[kept], self.n_rows, None if self.weight is None else self.weight[kept])


def sample_rows(gmm: GaussianMixture, x: Any, most: int, seed: int = 0, sample_weight: Any = None) -> Sample:
    """A uniform sample of at most `most` of the rows that have a positive weight."""
    reader, device = reader_for(gmm, x, sample_weight), gmm.transform.centre.device
    weight, n = _weights(reader), reader.length or 0
    if weight is not None:
        counted = weight.nonzero()[:, 0].cpu().numpy()
        n = len(counted)
    if not n:
        raise ValueError(_NO_ROWS)
    positions = np.sort(generator(seed).choice(n, min(n, most), replace=False))
    positions = positions if weight is None else counted[positions]
    if reader.indexed is not None:
        rows, weight = reader.indexed.take(positions)
    else:
        parts, start = [], 0
        for block in reader.blocks(device):
            end = start + len(block[0])
            parts.append(TableReader(*block).take(positions[(positions >= start) & (positions < end)] - start))
            start = end
        rows, weight = joined(parts)
    return Sample(rows.to(device, torch.float64), positions, n, None if weight is None else weight.cpu().numpy())


def imputed_rows(gmm: GaussianMixture, rows: Tensor) -> Tensor:
    """The rows (m, d) in working coordinates, with missing cells at their conditional means."""
    transform = gmm.transform
    return transform.apply(gmm.impute(rows) if transform.select(rows).isnan().any() else rows, torch.float64)


def is_noise(gmm: GaussianMixture, rows: Tensor, covariates: Any = None) -> np.ndarray:
    """(m,) which rows are more likely noise than not."""
    return gmm.noise_probability(rows, covariates).numpy(force=True) > 0.5
