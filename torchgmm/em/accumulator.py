"""What an E-step is asked for, and the object that adds it up over the rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import take
from torchgmm.data.source import Source
from torchgmm.em.softmax import Softmax, Workspace
from torchgmm.em.tiles import Tile
from torchgmm.mixing.base import Mixing, Rows


class EStepInput(NamedTuple):
    """A batch of fits, and what to find for it."""

    layout: Layout
    parameters: Any  # the family's own
    dtype: torch.dtype = torch.float64  # float32 is a permission: a family may keep a fit in float64
    statistics: bool = True  # if not, only the likelihoods are wanted
    hard: bool = False  # give each row wholly to its likeliest component
    labels: Tensor | None = None  # (F, rows): or to this one
    weights: Tensor | None = None  # (F, rows): each fit's own row weights, on top of the source's
    shortcut: Any = None  # from the family's `SubBatch`
    mixing: Mixing = Mixing()

    def select(self, fits: np.ndarray) -> "EStepInput":
        layout, components = self.layout.select(fits)
        return self._replace(
            layout=layout,
            parameters=take(self.parameters, components),
            labels=None if self.labels is None else self.labels[fits],
            weights=None if self.weights is None else self.weights[fits],
            mixing=self.mixing.select(components),
        )


class Factor(ABC):
    """Further columns, which within a component are independent of those that an accumulator reads."""

    @abstractmethod
    def add_densities(self, tile: Tile, joint: Tensor) -> None:
        """Add their base-2 log densities at the tile's rows to `joint` (C, m)."""

    @abstractmethod
    def add(self, responsibilities: Tensor) -> None:
        """Take in those same rows."""


class Accumulator(ABC):
    """Adds up the likelihoods and statistics of some fits, a chunk of rows at a time."""

    factor: Factor | None = None

    def __init__(self, source: Source, request: EStepInput, softmax: type[Softmax] = Softmax) -> None:
        self.request = request
        self.logs = source.variance.new_zeros(2, len(request.layout))  # as in `Softmax`, summed over rows
        # (F,) the weight of rows that go to no component
        self.unassigned = torch.zeros_like(self.logs[0]) if request.mixing.leaves_rows else None
        key = softmax, torch.is_inference_mode_enabled()  # memory from inference mode cannot be written outside it
        if key not in source.cache:
            source.cache[key] = Workspace(source.device, softmax)
        self.workspace: Workspace = source.cache[key]

    @abstractmethod
    def add(self, chunk: Any) -> None:
        """Take in one of the family's `chunks`."""

    @abstractmethod
    def finish(self, source: Source) -> tuple[Tensor, Any]:
        """`logs` and the statistics, both summed over all ranks."""

    def _assign(
        self, softmax: Softmax, tile: Tile, columns: Callable[[Tensor], Tensor], missing: Tensor | None = None
    ) -> None:
        """Turn the tile's log densities into responsibilities. `columns` and `missing` are as in `Rows`."""
        request = self.request
        weight = None if tile.weight is None else tile.weight.unsqueeze(-2)
        if request.weights is not None:
            weight = columns(request.weights).to(tile.x) * (1 if weight is None else weight)
        labels = None if request.labels is None else columns(request.labels).to(tile.x.device)
        if self.factor is not None:
            self.factor.add_densities(tile, softmax.joint)
        rows = Rows(weight, labels, missing, columns)
        logs, unassigned = request.mixing.assign(
            softmax, request.layout, request.parameters.weight, rows, request.hard, request.statistics
        )
        self.logs += logs
        if self.factor is not None and request.statistics:
            self.factor.add(softmax.joint)
        if self.unassigned is not None and unassigned is not None:
            self.unassigned += unassigned
