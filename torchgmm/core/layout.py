"""Where the components of a batch of fits lie on the flat axis."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.models import Model, ModelSpec

T = TypeVar("T")


class Segments:
    """Consecutive runs of components. Bookkeeping is NumPy on the host; index tensors are made on demand."""

    def __init__(self, sizes: np.ndarray, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.bounds = np.concatenate([[0], sizes.cumsum()])
        self.owner = np.arange(len(sizes)).repeat(sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    @cached_property
    def offsets(self) -> Tensor:
        return self.tensor(self.bounds)

    @cached_property
    def index(self) -> Tensor:
        return self.tensor(self.owner)

    def total(self, values: Tensor) -> Tensor:
        """Sum each run. Unlike index_add_, this is deterministic on CUDA, and a NaN stays in its own run."""
        return torch.segment_reduce(values, "sum", offsets=self.offsets, unsafe=True)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat each run's value for its components."""
        return values.index_select(0, self.index)

    def pool(self, values: Tensor) -> Tensor:
        return self.spread(self.total(values))

    def any(self, flags: np.ndarray) -> np.ndarray:
        return np.logical_or.reduceat(flags, self.bounds[:-1])

    def members(self, runs: np.ndarray) -> np.ndarray:
        """The components of the listed runs, in that order."""
        sizes = self.sizes[runs]
        shifts = (self.bounds[runs + 1] - sizes.cumsum()).repeat(sizes)
        return shifts + np.arange(len(shifts))


class Layout(Segments):
    """A batch of fits. Any order works; sorted by K, the E-step needs the fewest operations.

    `data_sets` (F,) says which of several data sets each fit is of. It is None where all fits share their rows.
    """

    def __init__(self, specs: Sequence[ModelSpec], device: torch.device, data_sets: np.ndarray | None = None) -> None:
        super().__init__(np.array([spec.k for spec in specs], dtype=np.int64), device)
        self._specs, self.data_sets = np.fromiter(specs, object, len(specs)), data_sets
        rows: dict[Model, int] = {}
        self.model_index = np.array([rows.setdefault(spec.model, len(rows)) for spec in specs], dtype=np.int64)
        self.models = list(rows)  # the distinct ones, which `model_index` points into
        self._derived: dict[Any, Any] = {}

    @cached_property
    def specs(self) -> list[ModelSpec]:
        return self._specs.tolist()

    @cached_property
    def groups(self) -> list[tuple[int, int]]:
        """(K, number of fits) for each stretch of fits with the same K."""
        edges = [0, *((self.sizes[1:] != self.sizes[:-1]).nonzero()[0] + 1).tolist(), len(self)]
        return [(int(self.sizes[first]), last - first) for first, last in pairwise(edges)]

    def where(self, test: Callable[[Model], object]) -> np.ndarray:
        """Whether each fit's model passes `test`."""
        return np.array([bool(test(model)) for model in self.models], bool)[self.model_index]

    def mask(self, test: Callable[[Model], object]) -> Tensor:
        """(C, 1) whether each component's model passes `test`."""
        return self.tensor(self.where(test)[self.owner, None])

    def select(self, fits: np.ndarray) -> tuple["Layout", Tensor]:
        """The layout of the listed fits, and where their components lie in this one."""
        part = Layout.__new__(Layout)  # without a loop over the fits, of which there can be 100,000
        Segments.__init__(part, self.sizes[fits], self.device)
        part._specs, part._derived = self._specs[fits], {}
        part.data_sets = None if self.data_sets is None else self.data_sets[fits]
        present = np.bincount(index := self.model_index[fits], minlength=len(self.models)) > 0
        part.models, part.model_index = list(compress(self.models, present)), (present.cumsum() - 1)[index]
        return part, self.tensor(self.members(fits))

    @staticmethod
    def joined(parts: Sequence["Layout"]) -> "Layout":
        data_sets = [part.data_sets for part in parts if part.data_sets is not None]
        specs = [spec for part in parts for spec in part.specs]
        return Layout(specs, parts[0].device, np.concatenate(data_sets) if data_sets else None)

    def derived(self, build: Callable[..., T], *arguments: Any) -> T:
        """`build(self, *arguments)`, made once per layout."""
        key = (build, *arguments)
        if key not in self._derived:
            self._derived[key] = build(self, *arguments)
        return self._derived[key]
