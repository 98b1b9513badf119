"""Reading each data set as `fit_select` would, and sorting those that read alike into batches."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgmm import request
from torchgmm.core.linalg import finite, identity
from torchgmm.core.memory import working_budget
from torchgmm.core.models import WIDE, FactorModel, ModelSpec
from torchgmm.data.codes import looks_like_code
from torchgmm.data.devices import best_device, checked_device
from torchgmm.data.levels import FEW_VALUES
from torchgmm.data.prepare import make_source
from torchgmm.data.rounding import resolution
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform
from torchgmm.fitting import first_grid
from torchgmm.given import GivenStart
from torchgmm.many.bins import LEAST_ROWS, Binned
from torchgmm.many.data_sets import DataSets, coordinates, feature_count
from torchgmm.many.family import blocks
from torchgmm.many.tables import Tables
from torchgmm.plan import checked_plan
from torchgmm.search.config import FULL_RANGE, MANY
from torchgmm.selection import fit_select

_BATCHED = {"n_components", "models", "method", "criterion", "init", "column_types", "sample_weight", "weight_type"}
_BATCHED |= {"missing", "equal_weights", "standardize", "reg_covar", "tol", "max_iter", "seed", "device", "progress"}
_LARGEST = 2**17  # cells of a data set, beyond which it gains more from subsamples than from company
_SHORTEST = 64  # rows, below which data sets of any lengths are padded alike
_COPIES = 8  # of a batch's rows and statistics that its search holds
_HUGE = 1e15  # in working coordinates. A row of weight 0 is held within it, or its squares could overflow


def padded(tables: Sequence[Tensor]) -> Tensor:
    """(B, n, ...) in float64. A short table repeats its last row, which any family can score."""
    lengths = np.array([table.shape[0] for table in tables])
    rows = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1) + (lengths.cumsum() - lengths)[:, None]
    flat = torch.cat(list(tables)).double()
    return flat[torch.as_tensor(rows, device=flat.device)] if rows.size > len(flat) else flat.unflatten(0, rows.shape)


def used_cells(transform: Transform, x: Tensor) -> Tensor:
    """Of input rows x: the continuous columns that are fitted, and then any items' codes."""
    cells = transform.continuous.select(x).double()
    return torch.cat([cells, transform.codes(x)], 1) if isinstance(transform, TypedTransform) else cells


def in_coordinates(like: Source, rows: Tensor, weight: Tensor, lengths: np.ndarray, to: Transform | None) -> DataSets:
    """The data sets of these `used_cells` (B, n, D)."""
    if to is None:
        return DataSets(like, rows, weight, lengths)
    measured, codes = rows.tensor_split([to.width], 2)
    offset = (to.log_offset(measured) * weight).nansum(1).cpu().numpy()
    x, limit = to.scaled(measured), torch.where(weight[:, :, None] > 0, torch.inf, _HUGE)
    return DataSets(like, torch.cat([x.clamp_(-limit, limit), codes], 2), weight, lengths, to, offset)


def _length_classes(tables: Sequence[Tensor]) -> np.ndarray:
    """Within one, padding at most doubles a table."""
    return np.ceil(np.log2([max(table.shape[0], _SHORTEST) for table in tables])).astype(int)


@np.errstate(all="ignore")
def _ordinary(tables: Sequence[Tensor]) -> np.ndarray:
    """Which tables have nothing that `make_source` would remark on: gaps, codes, wild cells, ties or collinearity."""
    lengths = np.array([table.shape[0] for table in tables])
    x = padded(tables).cpu().mT.contiguous()
    real = np.arange(x.shape[2]) < lengths[:, None, None]
    values = np.sort(np.where(real, x.numpy(), np.inf))
    places = ((lengths[:, None, None] - 1) * np.linspace(0, 1, 5)).astype(int)
    low, first, _, third, high = np.take_along_axis(values, places, 2).transpose(2, 0, 1)
    piled = ((values[:, :, FEW_VALUES:] == values[:, :, :-FEW_VALUES]) & real[:, :, FEW_VALUES:]).any(2)
    steps = ((values[:, :, 1:] > values[:, :, :-1]) & real[:, :, 1:]).sum(2)
    least = np.maximum(100 * resolution(tables[0].dtype), 1e-6) * np.maximum(-low, high).clip(1e-100)
    fine = (third - first > np.maximum(least, 1e-9 * (high - low).max(1, keepdims=True))) & (high - low < 1e100)
    fine &= ~piled & (steps > FEW_VALUES) & ~looks_like_code(low) & ~looks_like_code(high)
    counted = torch.from_numpy(real)
    z = torch.nn.functional.normalize((x - (x * counted).sum(2, True) / counted.sum(2, True)) * counted, 2, 2, 0.0)
    correlation = finite(z @ z.mT)
    return fine.all(1) & (torch.linalg.cholesky_ex(correlation - 2e-3 * identity(correlation))[1] == 0).numpy()


class Call:
    """The arguments of `fit_many`, checked."""

    def __init__(self, x: Any, groups: Any, options: dict[str, Any]) -> None:
        bound = inspect.signature(fit_select).bind(x, **options)
        bound.apply_defaults()
        self.given, self.options, self.tables = options, bound.arguments, Tables(x, groups, options)
        if self.options["process_group"] is not None:
            raise ValueError("fit_many takes no process_group. Give each rank data sets of its own instead.")
        request.check_switches(**{name: self.options[name] for name in ("equal_weights", "standardize")})
        self.plan = checked_plan(**{name: self.options[name] for name in inspect.signature(checked_plan).parameters})
        self.numbers = self.tables.numbers()
        self.searched = isinstance(self.plan.init, str) and self.plan.init == "search"

    @cached_property
    def device(self) -> torch.device:
        if self.options["device"] is not None:
            return checked_device(self.options["device"])
        if isinstance(first := self.tables.table(0), Tensor):
            return checked_device(first.device)
        # The data sets are not sampled, so every E-step reads them all.
        return best_device(1, sum(len(own) * self.plan.work(own.shape[1]) for own in self.numbers if own is not None))

    def source(self, place: int) -> Source:
        options, plan = self.options | self.tables.options(place), self.plan
        return make_source(
            self.tables.table(place),
            **{name: options[name] for name in ("sample_weight", "weight_type", "missing", "standardize", "seed")},
            keep_columns=plan.copes_with_any_column,
            drop_wild_rows=True,
            raw=plan.own_family,
            types=plan.column_types,
            device=self.device,
        )

    def start(self, place: int, source: Source) -> str | GivenStart:
        init = self.tables.options(place).get("init", self.plan.init)
        return init if isinstance(init, str) else GivenStart(init, self.tables.table(place), source)


@dataclass
class Batch:
    """Data sets that have the same columns, levels and cells to fit."""

    call: Call
    like: Source
    specs: list[ModelSpec]
    places: list[int] = field(default_factory=list)  # among all data sets
    rows: list[Tensor] = field(default_factory=list)  # their `used_cells`
    weights: dict[int, Tensor] = field(default_factory=dict)  # by place, where there are any

    def data_sets(self, logs: Tensor | None = None) -> DataSets:
        """With logs of those columns (B, d). One column comes in bins, if they suit the search."""
        rows, lengths = padded(self.rows).to(self.like.device), np.array([own.shape[0] for own in self.rows])
        weight = torch.as_tensor(np.arange(rows.shape[1]) < lengths[:, None], device=rows.device).double()
        for b, place in enumerate(self.places):
            if place in self.weights:
                weight[b, : lengths[b]] = self.weights[place]
        measured, transform = rows[:, :, : self.like.transform.continuous.d], None
        if not self.call.plan.own_family:
            transform = coordinates(measured, weight, self.call.options["standardize"], logs)
        sets = in_coordinates(self.like, rows, weight, lengths, transform)
        one_column = transform is not None and rows.shape[2] == measured.shape[2] == 1 and rows.shape[1] > LEAST_ROWS
        return Binned(sets) if one_column and self.call.searched and not self.call.plan.options.hard else sets

    def slices(self) -> Iterator["Batch"]:
        """Of about equal lengths, and within the working budget."""
        classes, width = _length_classes(self.rows), feature_count(self.like)
        for size in np.unique(classes).tolist():
            numbers = (width + self.like.d) * 2**size + (4 * width + 32) * sum(spec.k for spec in self.specs)
            chosen = np.flatnonzero(classes == size)
            count = -(-len(chosen) * numbers * 8 * _COPIES // working_budget(self.like.device))
            for own in np.array_split(chosen, min(count, len(chosen))):
                yield replace(self, places=[self.places[b] for b in own], rows=[self.rows[b] for b in own])


def _batch_for(call: Call, place: int, source: Source, batches: dict[Any, Batch]) -> Batch | None:
    """None if this data set is better fitted alone."""
    plan, transform, start = call.plan, source.transform, call.start(place, source)
    items = transform.items if isinstance(transform, TypedTransform) else None
    if not source.resident or not max(plan.ks or [FULL_RANGE]) <= source.n_rows <= _LARGEST // source.d:
        return None
    if transform.continuous.d > WIDE:
        return None
    if source.has_missing and not plan.options.family.takes_missing_cells:
        return None
    columns = transform.width, transform.names, *transform.columns.tolist()
    if (key := (columns, items and items.listed, getattr(start, "k", None))) not in batches:
        batches[key] = Batch(call, source, first_grid(source, plan, start, None)[0])
    return batches[key]


def _can_batch(call: Call) -> bool:
    plan, defaults = call.plan, inspect.signature(fit_select).parameters
    if any(value is not defaults[name].default for name, value in call.given.items() if name not in _BATCHED):
        return False
    if plan.method not in ("em", "cem") or isinstance(plan.init, torch.nn.Module) or max(plan.ks or [1]) > MANY:
        return False
    models = plan.models or []
    return not any(m.kind == "subspace" or isinstance(m, FactorModel) or (m.log and not call.searched) for m in models)


def _plain_places(call: Call) -> list[int]:
    """Data sets that all read alike if any one of them keeps every column as a continuous one."""
    numbers, least = call.numbers, max(*call.plan.ks or [FULL_RANGE], 2 * FEW_VALUES)
    if call.tables.per_row or call.options["missing"] or (first := numbers[0]) is None or not first.shape[1]:
        return []
    kind, most = (first.shape[1], first.dtype, first.device), _LARGEST // first.shape[1]
    alike = {
        place: x
        for place, x in enumerate(numbers)
        if x is not None and (x.shape[1], x.dtype, x.device) == kind and least <= x.shape[0] <= most
    }
    places, tables, found = np.array(list(alike)), list(alike.values()), []
    for block in blocks(_length_classes(tables), max(x.numel() for x in tables), first.device) if alike else ():
        found += places[block][_ordinary([tables[b] for b in block])].tolist()
    return sorted(found)


def read(call: Call) -> tuple[list[Batch], list[int]]:
    """The batches, and the data sets that are left to `fit_select`, which also says what is wrong with a bad one."""
    if not _can_batch(call):
        return [], list(range(len(call.tables)))
    batches: dict[Any, Batch] = {}
    plain, alone = set(_plain_places(call)), []
    usual: Batch | None = None
    for place, numbers in enumerate(call.numbers):
        if usual and place in plain and numbers is not None:
            usual.places.append(place)
            usual.rows.append(numbers)
            continue
        try:
            batch = _batch_for(call, place, source := call.source(place), batches)
        except ValueError:
            batch = None
        if batch is None:
            alone.append(place)
            continue
        batch.places.append(place)
        batch.rows.append(used_cells(source.transform, source.input_rows()).detach())
        if (weight := source.rows().weight) is not None:
            batch.weights[place] = weight
        if place in plain and numbers is not None and source.transform.continuous.d == numbers.shape[1]:
            usual, batch.rows[-1] = batch, numbers
    alone += [batch.places[0] for batch in batches.values() if len(batch.places) == 1]
    return [part for batch in batches.values() if len(batch.places) > 1 for part in batch.slices()], alone
