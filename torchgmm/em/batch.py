"""A batch of fits, and where each one stands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import identity
from torchgmm.core.tensors import each, join, take
from torchgmm.families.gaussian.floors import Floors
from torchgmm.families.gaussian.parameters import Parameters, Statistics


class Status(IntEnum):
    OK = 0
    MAX_ITER = 1
    SINGULAR = 2
    EMPTY = 3

    @property
    def text(self) -> str:
        return _TEXTS[self]


_TEXTS = {
    Status.OK: "ok",
    Status.MAX_ITER: "max_iter",
    Status.SINGULAR: "singular covariance",
    Status.EMPTY: "empty component",
}

_RECORD = np.dtype(
    [
        ("log_likelihood", float),  # in working coordinates; under CEM, the classification likelihood
        ("entropy", float),  # what ICL takes off the log-likelihood
        ("handicap", float),  # nats that its degenerate components cost it beside other fits
        ("remaining", float),  # estimated gain in nats from running on
        ("n_iter", int),
        ("status", int),
        ("history", object),
        ("rounded", bool),  # whether the last run was in float32
        ("pooled", bool),  # whether the scatters come from a shortcut, and so serve only this model
    ]
)


@dataclass
class FitBatch:
    """`statistics` come from a pass with `parameters`; a start has statistics alone."""

    layout: Layout
    statistics: Statistics
    parameters: Parameters | None
    records: np.ndarray
    labels: Tensor | None = None  # (F, rows), to hold the memberships fixed
    weights: Tensor | None = None  # (F, rows), to give each fit its own row weights
    floors: Floors | None = None

    @classmethod
    def start(cls, layout: Layout, statistics: Statistics, parameters: Parameters | None = None) -> "FitBatch":
        records = np.array([(-np.inf, 0.0, 0.0, np.inf, 0, Status.OK, (), False, False)], _RECORD).repeat(len(layout))
        return cls(layout, statistics, parameters, records)

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def usable(self) -> np.ndarray:
        return self.records["status"] <= int(Status.MAX_ITER)  # NumPy is slow to take in an enum

    @property
    def standing(self) -> np.ndarray:
        """The log-likelihood less the handicap, or -inf for a failure."""
        return np.where(self.usable, self.records["log_likelihood"] - self.records["handicap"], -np.inf)

    @property
    def floored(self) -> np.ndarray:
        """Which fits have a floor under some component."""
        return np.zeros(len(self), bool) if self.floors is None else self.layout.any(self.floors.in_use().cpu().numpy())

    def select(self, fits: np.ndarray) -> "FitBatch":
        if len(fits) == len(self) and (fits == np.arange(len(self))).all():
            return replace(self, records=self.records.copy())
        layout, components = self.layout.select(fits)
        parameters = None if self.parameters is None else take(self.parameters, components)
        labels, weights = (None if part is None else part[fits] for part in (self.labels, self.weights))
        floors = None if self.floors is None else take(self.floors, components)
        return FitBatch(
            layout, take(self.statistics, components), parameters, self.records[fits], labels, weights, floors
        )

    def to(self, device: torch.device) -> "FitBatch":
        def move(field: Tensor) -> Tensor:
            return field.to(device)

        parameters = None if self.parameters is None else each(move, self.parameters)
        layout, statistics = Layout(self.layout.specs, device), each(move, self.statistics)
        floors = None if self.floors is None else each(move, self.floors)
        return replace(self, layout=layout, statistics=statistics, parameters=parameters, floors=floors)

    def restarted(self) -> "FitBatch":
        """The same parameters with a clean record, as for other rows. Failures stand."""
        fresh = replace(self, records=FitBatch.start(self.layout, self.statistics).records)
        fresh.records[~self.usable] = self.records[~self.usable]
        return fresh

    def diagonal(self) -> "FitBatch":
        """Diagonal models without their d × d matrices."""
        s, p = self.statistics, self.parameters
        statistics = s._replace(scatter=s.scatter.diagonal(dim1=1, dim2=2).contiguous())
        return replace(self, statistics=statistics, parameters=None if p is None else p._replace(axes=None))

    def dense(self) -> "FitBatch":
        """The inverse of `diagonal`."""
        s, p = self.statistics, self.parameters
        if s.scatter.ndim == 3:
            return self
        scatter = torch.diag_embed(s.scatter)
        parameters = None if p is None else p._replace(axes=identity(scatter).expand_as(scatter))
        return replace(self, statistics=s._replace(scatter=scatter), parameters=parameters)


def concatenate(parts: Sequence[FitBatch]) -> FitBatch:
    if len(parts) == 1:
        return parts[0]
    if any(part.statistics.scatter.ndim == 3 for part in parts):
        parts = [part.dense() for part in parts]
    parameters = [part.parameters for part in parts if part.parameters is not None]
    labels = [part.labels for part in parts if part.labels is not None]
    weights = [part.weights for part in parts if part.weights is not None]
    floored = any(part.floors is not None for part in parts)
    return FitBatch(
        Layout([fit for part in parts for fit in part.layout.specs], parts[0].layout.device),
        join([part.statistics for part in parts]),
        join(parameters) if parameters else None,
        np.concatenate([part.records for part in parts]),
        torch.cat(labels) if labels else None,
        torch.cat(weights) if weights else None,
        join([part.floors or Floors.none(part.statistics) for part in parts]) if floored else None,
    )
