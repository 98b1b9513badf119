"""A batch of fits: the state that the E-step and the EM loop act on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout, Segments
from torchgmm.core.models import ModelSpec
from torchgmm.core.tensors import each, join, take


class Status(IntEnum):
    OK = 0
    MAX_ITER = 1
    SINGULAR = 2
    EMPTY = 3

    @property
    def text(self) -> str:
        return ("ok", "max_iter", "singular covariance", "empty component")[self]


_RECORD = np.dtype(
    [
        ("log_likelihood", float),  # in working coordinates; under CEM, the classification likelihood
        ("entropy", float),  # what ICL takes off the log-likelihood
        ("handicap", float),  # nats that its degenerate components cost it beside other fits
        ("remaining", float),  # estimated gain in nats from running on
        ("n_iter", int),
        ("status", int),
        ("history", object),  # the log-likelihood after each iteration
        ("float32", bool),  # whether the last run was in that precision
        ("shortcut", bool),  # whether the statistics come from a shortcut, and so serve only this model
        ("noise_odds", float),  # the rows in no component, over those in the statistics; NaN if that is not known
        ("n_best_starts", int),  # that have come to this same fit, itself included
        ("n_starts", int),  # that it has been compared with, itself included
    ]
)


@dataclass
class FitBatch:
    """F fits with C components in all. Their statistics, parameters and floors are their family's named tuples."""

    layout: Layout
    statistics: Any  # from an E-step with `parameters`
    parameters: Any  # None for starts, which have statistics alone
    records: np.ndarray  # (F,) on the host
    labels: Tensor | None = None  # (F, rows), to hold the memberships fixed
    weights: Tensor | None = None  # (F, rows), to give each fit its own row weights
    floors: Any = None  # all zeros for a component without one, and None if none has any
    mixing: Any = None  # likewise, what a `Mixing` keeps besides the weights

    @classmethod
    def start(cls, layout: Layout, statistics: Any, parameters: Any = None) -> "FitBatch":
        record = np.array([(-np.inf, 0.0, 0.0, np.inf, 0, Status.OK, (), False, False, np.nan, 1, 1)], _RECORD)
        return cls(layout, statistics, parameters, record.repeat(len(layout)))

    def __len__(self) -> int:
        return len(self.layout)

    @property
    def usable(self) -> np.ndarray:
        return self.records["status"] <= int(Status.MAX_ITER)  # NumPy is slow to compare with an enum

    @property
    def merit(self) -> np.ndarray:
        """The log-likelihood less the handicap, or -inf for a failure."""
        return np.where(self.usable, self.records["log_likelihood"] - self.records["handicap"], -np.inf)

    @property
    def floored(self) -> np.ndarray:
        """Which fits have a floor under some component."""
        if self.floors is None:
            return np.zeros(len(self), bool)
        fields = torch.cat([field.reshape(len(field), -1) for field in self.floors], 1)
        return self.layout.any(fields.any(1).cpu().numpy())

    @property
    def component_size(self) -> int:
        """The numbers in the largest of one component's statistics, as a measure of its cost."""
        return max(field[0].numel() for field in self.statistics if field is not None)

    def select(self, fits: np.ndarray) -> "FitBatch":
        if len(fits) == len(self) and (fits == np.arange(len(self))).all():
            return replace(self, records=self.records.copy())
        layout, components = self.layout.select(fits)
        statistics, parameters, floors, mixing = (own and take(own, components) for own in self._by_component)
        labels, weights = (None if part is None else part[fits] for part in (self.labels, self.weights))
        return FitBatch(layout, statistics, parameters, self.records[fits], labels, weights, floors, mixing)

    def to(self, device: torch.device) -> "FitBatch":
        statistics, p, floors, mixing = (own and each(lambda f: f.to(device), own) for own in self._by_component)
        layout = Layout(self.layout.specs, device)
        return replace(self, layout=layout, statistics=statistics, parameters=p, floors=floors, mixing=mixing)

    def restarted(self) -> "FitBatch":
        """The same parameters with a clean record, as for other rows. Failures stand."""
        fresh = replace(self, records=FitBatch.start(self.layout, self.statistics).records)
        fresh.records[~self.usable] = self.records[~self.usable]
        for kept in "shortcut", "noise_odds", "n_best_starts", "n_starts":
            fresh.records[kept] = self.records[kept]
        return fresh

    @property
    def _by_component(self) -> tuple[Any, Any, Any, Any]:
        return self.statistics, self.parameters, self.floors, self.mixing


def _joined_or_zeros(parts: Sequence[FitBatch], bundles: Sequence[Any]) -> Any:
    if (like := next(filter(None, bundles), None)) is None:
        return None

    def zeros(part: FitBatch) -> Any:
        return each(lambda field: field.new_zeros(len(part.layout.owner), *field.shape[1:]), like)

    return join([own or zeros(part) for part, own in zip(parts, bundles, strict=True)])


def concatenate(parts: Sequence[FitBatch]) -> FitBatch:
    if len(parts) == 1:
        return parts[0]
    parameters = [part.parameters for part in parts if part.parameters is not None]
    labels = [part.labels for part in parts if part.labels is not None]
    weights = [part.weights for part in parts if part.weights is not None]
    return FitBatch(
        Layout.joined([part.layout for part in parts]),
        join([part.statistics for part in parts]),
        join(parameters) if parameters else None,
        np.concatenate([part.records for part in parts]),
        torch.cat(labels) if labels else None,
        torch.cat(weights) if weights else None,
        _joined_or_zeros(parts, [part.floors for part in parts]),
        _joined_or_zeros(parts, [part.mixing for part in parts]),
    )


def shared_starts(specs: Sequence[ModelSpec], statistics: Any, ks: list[int]) -> FitBatch:
    """Every spec from every start with its K. `statistics` has the starts end to end, with `ks` components each."""
    device = statistics.n_k.device
    starts = Segments(np.array(ks), device)
    pairs = [(spec, start) for start, k in enumerate(ks) for spec in specs if spec.k == k]
    components = starts.members(np.array([start for _, start in pairs], dtype=int))
    return FitBatch.start(Layout([spec for spec, _ in pairs], device), take(statistics, starts.tensor(components)))
