"""B data sets with the same columns, padded to n rows each, and every one in its own working coordinates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import identity
from torchgmm.data.items import Items
from torchgmm.data.source import Source
from torchgmm.data.ties import Ties, local_steps
from torchgmm.data.transform import Transform
from torchgmm.data.typed import ContinuousPart, TypedTransform
from torchgmm.em.tiles import Tile
from torchgmm.families.gaussian.degeneracy import conditional_variance
from torchgmm.families.gaussian.routes.features import features, n_features


def moments(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """(B, 1, d) the mean and the variance of the observed cells of x (B, n, d), under row weights (B, n)."""
    counted = weight[:, :, None] * ~x.isnan()
    counted /= counted.sum(1, keepdim=True)
    mean = (x * counted).nansum(1, keepdim=True)
    offset = x - mean
    return mean, counted.mul_(offset).mul_(offset).nansum(1, keepdim=True)


def coordinates(x: Tensor, weight: Tensor, standardize: bool, logs: Tensor | None = None) -> Transform:
    """What `make_source` and `with_logs` give each of the data sets x (B, n, d), as one transform of all of them."""
    least = None if logs is None else x.where(x > 0, torch.inf).amin(1, keepdim=True).where(logs[:, None], 0.0)
    plain = Transform.identity(x.shape[2]).to(x.device)
    logged = replace(plain, log_floor=None if least is None else least / 2)
    centre, variance = moments(logged.logged(x), weight)
    scale = (variance if standardize else variance.mean(2, keepdim=True).expand_as(variance)).sqrt()
    return replace(logged, centre=centre, scale=scale)


def feature_count(source: Source) -> int:
    """The numbers that an E-step reads for each row, at most."""
    transform = source.transform
    levels = len(transform.items.owner) if isinstance(transform, TypedTransform) else 0
    return n_features(transform.continuous.d, True) + levels


class Piece(NamedTuple):
    """The m rows of each data set that lack q continuous cells, and padding."""

    x: Tile  # (B, m, d) with 0 in those cells
    gaps: Tensor  # (B, m, q) the columns of those cells
    rows: Tensor | None  # (B, m) their places in the data set, and n for padding; None if they are all its rows
    indicators: Tensor | None  # (B, L + 1, m) of the items' levels, and then ones

    def features(self, full: bool, dtype: torch.dtype) -> Tensor:
        """(B, P, m)."""
        return features(self.x.to(dtype), full)

    def of(self, own: Tensor, values: Tensor) -> Tensor:
        """(F, m) these rows' `values` (B, n) in the data sets `own` (F,), with 0 for padding."""
        values = values.index_select(0, own)
        return values if self.rows is None else pad(values, (0, 1)).gather(1, self.rows[own])


class _SetTies(NamedTuple):
    """Stands in for `Ties`, where each component has those of its own data set."""

    borders: Tensor  # of all columns of all data sets, as one rising list of `_keys`
    steps: Tensor  # below each border
    finest: Tensor  # (B, d), or (C, d) for the components of a batch
    columns: Tensor  # likewise: the number of each among all columns

    def step_at(self, mean: Tensor, variance: Tensor | None = None) -> Tensor:
        step = self.steps[torch.searchsorted(self.borders, _keys(self.columns, mean.nan_to_num()))]
        return step if variance is None else step.where(variance < step.square(), step.minimum(self.finest))


def _keys(columns: Tensor, values: Tensor) -> Tensor:
    return 4.0 * columns + values.atan()


@dataclass(eq=False, repr=False)
class DataSets:
    like: Source  # any one of them, for what they have in common
    x: Tensor  # (B, n, D) float64: the continuous columns in working coordinates, and then any items' codes
    weight: Tensor  # (B, n)
    lengths: np.ndarray  # (B,) the rows before the padding, which repeats the last
    transform: Transform | None = None  # of the continuous columns, with a first axis B
    log_offset: np.ndarray | float = 0.0  # (B,) as in `Source`

    def __len__(self) -> int:
        return len(self.x)

    @property
    def whole(self) -> "DataSets":
        """All their rows, which these are unless they are bins."""
        return self

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.x.device)

    @cached_property
    def n(self) -> np.ndarray:
        return self.weight.sum(1).cpu().numpy()

    @property
    def items(self) -> Items | None:
        return self.like.transform.items if isinstance(self.like.transform, TypedTransform) else None

    @property
    def continuous(self) -> Tensor:
        return self.x[:, :, : self.like.transform.continuous.d]

    @cached_property
    def source(self) -> Source:
        """For the EM loop, which reads only its sizes."""
        ones = torch.ones_like(self.like.variance)
        return replace(self.like, n=float(self.n.max()), n_rows=self.x.shape[1], variance=ones, may_be_wild=False)

    @cached_property
    def measured(self) -> Source:
        """The same for the continuous columns alone."""
        transform, ones = self.like.transform.continuous, self.x.new_ones(self.continuous.shape[2])
        return replace(self.source, transform=transform, variance=ones, has_missing=self.has_missing)

    # Rows for the E-step

    def _piece(self, x: Tensor, q: int = 0, rows: Tensor | None = None) -> Piece:
        measured, indicators = x[:, :, : self.continuous.shape[2]], None
        if items := self.items:
            levels = pad(items.indicators(x[:, :, -len(items) :].flatten(0, 1)), (0, 0, 0, 1), value=1.0)
            indicators = levels.unflatten(1, x.shape[:2]).transpose(0, 1).contiguous()
        gaps = measured.isnan().byte().topk(q).indices if q else measured[:, :, :0]
        return Piece(Tile(measured.nan_to_num()), gaps, rows, indicators)

    @cached_property
    def filled(self) -> Piece:
        """All rows, with missing cells at their column's mean."""
        return self._piece(self.x)

    @cached_property
    def has_missing(self) -> bool:
        return bool(self.continuous.isnan().any())

    @cached_property
    def weighted(self) -> bool:
        return self.has_missing or bool((self.weight != 1).any())

    @cached_property
    def pieces(self) -> list[Piece]:
        if not self.has_missing:
            return [self.filled]
        n, found = self.x.shape[1], []
        padding = self.tensor(np.arange(n) >= self.lengths[:, None])
        counts = self.continuous.isnan().sum(2).masked_fill_(padding, -1)
        for q in counts[~padding].unique().tolist():
            own = counts == q
            rows = (~own).byte().argsort(dim=1, stable=True)[:, : int(own.sum(1).max())]
            found.append(self._piece(self.x.take_along_dim(rows[:, :, None], 1), q, rows.where(own.gather(1, rows), n)))
        return found

    # Facts about each data set

    @cached_property
    def variance(self) -> Tensor:
        """(B, d)."""
        return moments(self.continuous, self.weight)[1][:, 0]

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """(B, 1, d) the ends of the smallest box that holds the rows of positive weight."""
        x, ignored = self.continuous, self.continuous.isnan() | (self.weight == 0)[:, :, None]
        return x.masked_fill(ignored, torch.inf).amin(1, True), x.masked_fill(ignored, -torch.inf).amax(1, True)

    @cached_property
    def points(self) -> Tensor:
        """(B, p, n) between which distances make sense: z-scores, and an indicator for each nominal level."""
        scores, levels = self.continuous, []
        if (items := self.items) and self.filled.indicators is not None:
            scores = torch.cat([scores, self.x[:, :, -len(items) :][:, :, items.tensor(items.ordinal)]], 2)
            levels = [self.filled.indicators[:, :-1][:, items.tensor(~items.ordinal[items.owner])] * 2**0.5]
        mean, variance = moments(scores, self.weight)
        return torch.cat([((scores - mean) / variance.sqrt()).nan_to_num_(0.0, 0.0, 0.0).mT, *levels], 1)

    @cached_property
    def correlation(self) -> Tensor:
        """(B, d, d) of the continuous columns."""
        z = self.points[:, : self.continuous.shape[2]]
        return (z * (self.weight / self.weight.sum(1, True))[:, None]) @ z.mT

    @cached_property
    def ties(self) -> _SetTies | None:
        (b, _, d), weight = self.continuous.shape, self.weight.cpu().numpy()
        weight = np.where((weight % 1 == 0).all(1, keepdims=True), weight, weight > 0)  # only frequencies repeat rows
        columns = np.where(weight[:, None] > 0, self.continuous.mT.cpu().numpy(), np.nan)
        repeats = (np.diff(np.sort(columns)) == 0).any(2) | (weight.max(1) >= 2)[:, None]
        if not repeats.any():
            return None
        borders, steps = [np.full(1, np.inf)] * (b * d), [np.zeros(1)] * (b * d)
        for c in np.flatnonzero(repeats).tolist():
            counted = ~np.isnan(column := columns[c // d, c % d])
            values, places = np.unique(column[counted], return_inverse=True)
            if len(values) > 1:
                borders[c] = np.append((values[1:] + values[:-1]) / 2, np.inf)
                steps[c] = local_steps(values, np.bincount(places, weight[c // d, counted]))
        sizes, flat, numbers = np.array(list(map(len, steps))), np.concatenate(steps), np.arange(b * d)
        finest = np.minimum.reduceat(np.where(flat > 0, flat, np.inf), sizes.cumsum() - sizes)
        keys = _keys(self.tensor(numbers.repeat(sizes)).double(), self.tensor(np.concatenate(borders)))
        return _SetTies(keys, self.tensor(flat), *(self.tensor(own).double().view(b, d) for own in (finest, numbers)))

    @cached_property
    def _conditional_variance(self) -> Tensor:
        inflation = torch.linalg.inv_ex(self.correlation + 1e-14 * identity(self.correlation))[0].diagonal(0, 1, 2)
        return (self.variance / inflation).nan_to_num().clamp_min(0)


def source_by_component(layout: Layout, sets: DataSets) -> Source:
    """What the Gaussian M-step reads of a source, with a row (C, d) for each component from its own data set."""
    assert layout.data_sets is not None
    own, transform = layout.tensor(layout.data_sets[layout.owner]), sets.like.transform.continuous
    if sets.transform is not None:
        transform = replace(transform, scale=sets.transform.scale[own, 0])
    part, ties = replace(sets.measured, transform=transform, variance=sets.variance[own]), sets.ties
    part.cache[Ties] = ties and ties._replace(finest=ties.finest[own], columns=ties.columns[own])
    if any(model.kind == "full" for model in layout.models):
        part.cache[conditional_variance] = sets._conditional_variance[own]
    if not sets.items:
        return part
    whole = replace(sets.source)
    if sets.items.censored and sets.transform is not None:  # a limit is placed by the first column's centre and scale
        centre, scale = (part[own, 0].T for part in (sets.transform.centre, sets.transform.scale))
        whole.transform = replace(whole.transform, centre=centre, scale=scale)
    whole.cache[ContinuousPart] = part
    return whole
