"""What `fit_many` returns."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from operator import attrgetter, length_hint
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.data.arrays import as_rows, as_tensor, like_input
from torchgmm.data.frames import as_pandas
from torchgmm.many.found import Found
from torchgmm.many.reading import Call, padded, used_cells
from torchgmm.mixed import item_notes
from torchgmm.result import NoFit, Result
from torchgmm.search.trust import grant_trust

COLUMNS = ["model", "n_components", "log_likelihood", "n_parameters", "bic", "icl", "aic", "n_iter", "status"]


class Fitted(NamedTuple):
    """One batch."""

    places: np.ndarray  # (B,) of its data sets among all
    found: list[Found]
    winners: np.ndarray  # (B,) which of those has each one's best fit; -1 if that lies elsewhere
    others: dict[int, list[FitResult]]  # cells that were fitted one data set at a time

    def result(self, call: Call, b: int) -> Result:
        place, options = int(self.places[b]), call.plan.options
        source = call.source(place)
        cells = [cell for found in self.found for cell in found.results(b, source)] + self.others.get(b, [])
        grant_trust(cells, options.criterion, source.n, source.d, options.equal_weights)
        settings = call.plan.method, options.criterion, options.equal_weights
        notes = source.notes + item_notes(source, cells, options)
        result = Result.of(cells, call.tables.table(place), source, *settings, notes, attrgetter("predict"))
        result.weight_type = call.options["weight_type"]
        return result


def _place(names: pd.Index, key: Any) -> int:
    """A name, or else a position, unless that could be mistaken for a name."""
    if isinstance(key, Integral) and (isinstance(names, pd.RangeIndex) or not pd.api.types.is_numeric_dtype(names)):
        return range(len(names))[int(key)]
    if key not in names:
        raise KeyError(f"There is no data set {key!r}. Their names are the index of .table.")
    return names.get_loc(key)


class _Labels(list):
    """A list that also takes the data sets' names."""

    names: pd.Index

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key if isinstance(key, slice) else _place(self.names, key))


class ManyResults:
    """The fits of independent data sets, which `fit_many` gives.

    A data set goes by its group's name or its key, or else by its position. `many[name]` is its `Result`.

    Attributes:
        table: A DataFrame with each data set's winning row of `Result.table`. Where there is no fit, `status` says why.
        labels: `labels[name]` has the clusters (n,) of that data set's rows, in their order; -1 where there is no fit.
    """

    def __init__(
        self, call: Call, batches: list[Fitted], alone: dict[int, Result | str], rows: list[Any], labels: dict[int, Any]
    ) -> None:
        self._call, self._batches, self._results, self._alone = call, batches, dict(alone), list(alone)
        self._homes = {place: (batch, b) for batch in batches for b, place in enumerate(batch.places.tolist())}
        found = [{"status": own} if isinstance(own, str) else own.rows[0] for own in alone.values()]
        table = pd.concat([*rows, *([pd.DataFrame(found, list(alone))] if alone else [])]).sort_index()
        whole = dict.fromkeys(("n_components", "n_parameters", "n_iter"), "Int64" if table.model.hasnans else int)
        self.table: pd.DataFrame = table[COLUMNS].astype(whole).set_axis(call.tables.names)
        for place, own in alone.items():
            x = call.tables.table(place)
            nothing = torch.full((length_hint(x),), -1, device="cpu")
            labels[place] = like_input(nothing, x) if isinstance(own, str) else own.labels
        self.labels = _Labels(labels[place] for place in range(len(self)))
        self.labels.names = call.tables.names

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Result]:
        return map(self._result, range(len(self)))

    def __getitem__(self, key: Any) -> Result:
        return self._result(_place(self.table.index, key))

    def _result(self, place: int) -> Result:
        if place not in self._results:
            batch, b = self._homes[place]
            self._results[place] = batch.result(self._call, b)
        if isinstance(result := self._results[place], str):
            raise NoFit(f"Data set {self.table.index.tolist()[place]!r} has no fit. {result}")
        return result

    @torch.no_grad()
    def log_prob(self, x: Any) -> Any:
        """The log density of new rows, each under the winner of its own data set.

        Args:
            x: (B, m, d), or a list of B tables of any lengths, in the order of `table`.

        Returns:
            (B, m), or a list of B arrays. A data set without a fit gets NaN, and a row with nothing observed -inf.
        """
        stacked = isinstance(x, Tensor | np.ndarray)
        if not (x.ndim in (2, 3) if stacked else isinstance(x, Sequence)) or len(x) != len(self):
            raise ValueError(f"x must have rows for each of the {len(self):,} data sets. Pass (B, m, d), or B tables.")
        tables, scores = list(x), {}
        for place in self._alone:
            result, own = self._results[place], tables[place]
            nothing = torch.full((len(own),), torch.nan, dtype=torch.float64, device="cpu")
            scores[place] = nothing if isinstance(result, str) else as_tensor(result.best.log_prob(own))
        for batch in self._batches:
            scores |= _scored(batch, tables)
        if stacked:
            return like_input(torch.stack([scores[p].to(self._call.device).double() for p in range(len(self))]), x)
        return [like_input(scores[place].double(), own) for place, own in enumerate(tables)]

    def __repr__(self) -> str:
        counts = self.table.value_counts(["model", "n_components"]).head(8)
        lines = [f"  {model} with K = {k}: {count:,}" for (model, k), count in counts.items()]
        lines += [f"  no fit (see table.status): {failed:,}"] if (failed := self.table.model.isna().sum()) else []
        return "\n".join([f"{len(self):,} data sets. The most frequent winners:", *lines])


def _scored(batch: Fitted, tables: list[Any]) -> dict[int, Tensor]:
    like, scores = batch.found[0].like, dict[int, Tensor]()
    transform = like.transform
    given = [as_rows(transform.encoded(as_pandas(tables[p])), transform.names, transform.width) for p in batch.places]
    rows = padded([own if len(own) else own.new_zeros(1, transform.width) for own in given]).to(like.device)
    rows = used_cells(transform, rows.flatten(0, 1)).unflatten(0, rows.shape[:2])
    if rows.isinf().any():
        raise ValueError("x has infinity, which has no density. Drop such rows, or write the cells as NaN.")
    empty = rows.isnan().all(2)  # their density of 1 would pass for the likeliest of all
    for number, found in enumerate(batch.found):
        if len(won := np.flatnonzero(batch.winners == number)):
            for own, values in found.log_prob(rows, found.leaders(won)):
                values = values.masked_fill(empty[torch.as_tensor(own, device=empty.device)], -torch.inf)
                scores |= {int(batch.places[b]): row[: len(given[b])] for b, row in zip(own, values, strict=True)}
    return scores
