"""Which distribution each column gets: as `column_types` says, or else as its dtype, name and values suggest."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from torchgmm.core.models import WIDE
from torchgmm.data.arrays import column_label, listed
from torchgmm.data.frames import as_pandas, column_keys, is_numbering, is_pandas
from torchgmm.data.items import CONTINUOUS, NOMINAL, ORDINAL, Item, Level, level_values
from torchgmm.data.levels import FEW_LEVELS, FEW_VALUES, ROWS_PER_LEVEL, has_few_levels
from torchgmm.data.names import is_class_name, is_id_name
from torchgmm.data.piles import find_piles
from torchgmm.data.summary import DataSummary
from torchgmm.data.text import MOST_LEVELS, Declared, as_number, declared_columns, encoded, leading_number, replaced
from torchgmm.data.typed import TypedTransform

_LEAST_ITEMS = 3  # that can identify classes with no continuous column beside them
_CLASS_REASON = "its name suggests known classes; name it in column_types to use it"
_UNUSED_REASON = "the mixture given as init does not use it"


class TextReading(NamedTuple):
    names: tuple[Any, ...]  # of the columns to read
    encode: Callable[[Any], Any]


def _distinct(values: np.ndarray) -> np.ndarray:
    return np.unique(values[~np.isnan(values)])


def _values_on_all_rows(summary: DataSummary, limits: dict[int, int]) -> dict[int, np.ndarray]:
    """The distinct values of those columns that have no more than their limit. It takes one pass."""
    if not limits:
        return {}
    seen = {column: _distinct(summary.probe_rows[:, column]) for column in limits}
    with summary.ranks.together():
        for x, _ in summary.counted_blocks():
            if not (going := [column for column in limits if len(seen[column]) <= limits[column]]):
                break
            block = x[:, torch.tensor(going, device=x.device)].T.double().contiguous().cpu().numpy()
            for column, values in zip(going, block, strict=True):
                seen[column] = np.union1d(seen[column], _distinct(values[~np.isin(values, seen[column])]))
    everyones = summary.ranks.collect(seen)
    found = {column: np.unique(np.concatenate([own[column] for own in everyones])) for column in limits}
    return {column: values for column, values in found.items() if len(values) <= limits[column]}


class ColumnTypes:
    """Reads a table in three steps: `learn` during a first pass, then `text_reading`, then `items`.

    Args:
        given: From `checked_column_types`.
        by_values: Whether plain numbers with few values are items too. If not, only a dtype or `given` makes one.
        default: The type of every column that has no other, for a model without continuous columns.
        sparing: Whether the fit could not take items, so that numbers and booleans must not be taken for any.
        like: The coordinates of an earlier fit, whose columns, types and piles are kept.
    """

    def __init__(
        self,
        given: str | dict[Any, str] | None,
        by_values: bool,
        default: str | None = None,
        sparing: bool = False,
        like: TypedTransform | None = None,
    ) -> None:
        self.given, self.default, self.sparing, self.like = given, default, sparing, like
        self.by_values = by_values and not (sparing or like)
        self.own_keys: tuple[Any, ...] = ()  # of the columns of `like`, in this table
        self.declared: dict[Any, Declared] = {}  # by name
        self.text: dict[Any, tuple[Level, ...]] = {}  # the levels of the text columns that are used
        self.left_out: dict[str, str] = {}  # text and dates
        self.asked: dict[Any, str] = {}

    def learn(self, rows: Any) -> Any:
        """Note what a frame's dtypes declare, and give it back with zeros for its text and dates."""
        if not is_pandas(rows := as_pandas(rows), "DataFrame"):
            return rows
        keys, found = column_keys(rows) or (), declared_columns(rows)
        for place, own in found.items():
            self.declared.setdefault(keys[place], Declared(own.kind)).update(own)
        unread = (place for place, own in found.items() if own.is_text or own.kind in ("dates", "text"))
        return replaced(rows, dict.fromkeys(unread, np.zeros(len(rows))))

    def _follow(self, like: TypedTransform, summary: DataSummary) -> None:
        keys = summary.names or tuple(range(summary.width))
        self.own_keys = keys if is_numbering(like.names) or is_numbering(summary.names) else like.names or ()
        if len(self.own_keys) != like.width or not {self.own_keys[column] for column in like.types} <= set(keys):
            wanted = listed([column_label(like.names, column) for column in range(like.width)], 8)
            raise ValueError(f"The mixture given as init takes other columns than x has. Pass {wanted}, or drop init.")
        self.asked = {self.own_keys[column]: kind for column, kind in like.types.items()}

    def _resolve_given(self, keys: tuple[Any, ...]) -> None:
        if not isinstance(self.given, dict):
            self.asked = dict.fromkeys(keys, self.given) if self.given else {}
            return
        by_text = {str(key): key for key in keys}
        for name, kind in self.given.items():
            by_place = isinstance(name, Integral) and 0 <= int(name) < len(keys) and isinstance(keys[0], str)
            if str(name) not in by_text and not by_place:
                raise ValueError(f"column_types names {name!r}, which is no column of x. Use {listed(list(by_text))}.")
            self.asked[by_text[str(name)] if str(name) in by_text else keys[name]] = kind

    def _why_unused(self, key: Any, own: Declared) -> str | None:
        """For a column of text or dates."""
        asked, levels = self.asked.get(key), list(map(str, own.levels))
        if own.kind == "dates":
            if asked:
                raise ValueError(f"Column {key!r} holds dates. Turn them into numbers or text, or leave it out.")
            return "dates"
        if self.like and not asked:
            return _UNUSED_REASON
        words = [level for level in levels if as_number(level) is None]
        few = has_few_levels(len(levels), own.rows) or (own.kind != "text" and len(levels) <= FEW_VALUES)
        if not asked and not few and is_id_name(str(key)):
            return "an id"
        if asked == CONTINUOUS or (not asked and not few and 2 * len(words) < len(levels)):
            raise ValueError(
                f"Column {key!r} holds text, such as {(words or levels)[0]!r}, where numbers are expected. Convert it, "
                "with NaN for missing cells; leave it out; or if it holds categories, say so in column_types."
            )
        if len(levels) < 2:
            return "constant" if levels else "every cell is missing"
        if asked and len(levels) > MOST_LEVELS:
            raise ValueError(f"Column {key!r} has over {MOST_LEVELS:,} levels. Merge the rare ones, or leave it out.")
        if asked:
            return None
        if is_class_name(str(key)) or is_id_name(str(key)):
            return _CLASS_REASON if is_class_name(str(key)) else "an id"
        return None if few else "text with too many different values; name it in column_types to use it"

    def text_reading(self, summary: DataSummary) -> TextReading | None:
        """How to read the rows again, if they have text or dates."""
        everyones, self.declared = summary.ranks.collect(self.declared), {}
        for key, own in (pair for declared in everyones for pair in declared.items()):
            self.declared.setdefault(key, Declared(own.kind)).update(own)
        keys = summary.names or tuple(range(summary.width))
        self._resolve_given(keys)
        if self.like:
            self._follow(self.like, summary)
        unread = {key: own for key, own in self.declared.items() if own.is_text or own.kind in ("dates", "text")}
        if not unread:
            return None
        reasons = {key: reason for key, own in unread.items() if (reason := self._why_unused(key, own))}
        self.left_out = {column_label((key,), 0): reason for key, reason in reasons.items()}
        if not (names := tuple(key for key in keys if key not in reasons)):
            causes = listed([f"{name} ({reason})" for name, reason in self.left_out.items()])
            raise ValueError(f"No column of x can be clustered: {causes}. Pass measurements or categories.")
        self.text = {key: own.sorted_levels() for key, own in unread.items() if key not in reasons}
        levels = {place: self.text[key] for place, key in enumerate(names) if key in self.text}
        return TextReading(names, partial(encoded, names=names, levels=levels))

    def piles(self, summary: DataSummary, used: np.ndarray, n_items: int, weight_type: str, wanted: bool) -> list[Item]:
        """Among the `used` continuous columns: those of `like`, or if `wanted`, any whose type was left open."""
        keys = summary.names or tuple(range(summary.width))
        if self.like:
            piles = (pile._replace(column=keys.index(self.own_keys[pile.column])) for pile in self.like.items.piles)
            return [pile for pile in piles if pile.column in used]
        if not (wanted and self.by_values):
            return []
        unnamed = used[np.array([keys[column] not in self.asked for column in used], bool)]
        return find_piles(summary, unnamed, len(used), n_items, weight_type)

    def _type_by_dtype(self, key: Any) -> str | None:
        if key in self.asked or key not in self.declared:
            return self.asked.get(key)
        if self.sparing and self.declared[key].kind == "boolean":
            return None
        return ORDINAL if self.declared[key].kind == "ordered" else self.default or NOMINAL

    def _plain_candidates(self, summary: DataSummary, plain: list[int]) -> dict[int, int]:
        """For the columns of plain numbers that may be items, the most values that each may have."""
        if self.default:
            return dict.fromkeys(plain, FEW_LEVELS)
        if not (self.by_values or isinstance(self.given, dict) or len(plain) < summary.width) or self.sparing:
            return {}
        ordered = np.sort(summary.probe_rows[:, plain], axis=0)
        count, whole = 1 + (ordered[1:] > ordered[:-1]).sum(0), ~(ordered > np.floor(ordered)).any(0)
        limit = np.where(whole & self.by_values, FEW_VALUES, 2)
        few = count <= limit
        # Among pixels or embeddings, a column with few values is no item. Blank ones say nothing either way.
        if len(plain) > WIDE and (few & (count > 1)).sum() <= (~few).sum():
            return {}
        return {column: int(most) for column, most, chosen in zip(plain, limit, few, strict=True) if chosen}

    def _type_by_values(self, values: np.ndarray, rows: float) -> str | None:
        whole = bool((values == values.round()).all())
        if self.default:
            return self.default if whole or len(values) <= FEW_VALUES else None
        if len(values) < 2 or rows < ROWS_PER_LEVEL * len(values):
            return None
        return NOMINAL if len(values) == 2 else ORDINAL if whole else None

    def _item(self, column: int, key: Any, kind: str, values: np.ndarray) -> Item:
        own = self.declared.get(key, Declared("number"))
        levels: tuple[Level, ...] = tuple(int(value) if value.is_integer() else value for value in values.tolist())
        if key in self.text:
            # Only those in rows of positive weight count.
            levels = tuple(compress(self.text[key], np.isin(level_values(self.text[key]), values)))
            unordered = own.kind != "ordered" and None in map(leading_number, levels)
            if kind == ORDINAL and len(levels) > 2 and unordered:
                raise ValueError(
                    f"Column {key!r} is to be ordinal, but its levels have no order: {listed(list(map(str, levels)))}. "
                    "Make it an ordered Categorical, or number them."
                )
        elif own.kind == "boolean":
            levels = tuple(map(bool, levels))
        elif own.categories:
            places = {category: place for place, category in enumerate(own.categories)}
            levels = tuple(sorted(levels, key=lambda level: places.get(level, len(places))))
        return Item(column, kind, levels)

    def items(self, summary: DataSummary, weight_type: str) -> tuple[list[Item], dict[int, str]]:
        """The items, and the reason for each discrete column that is left out."""
        keys = summary.names or tuple(range(summary.width))
        types = {column: kind for column, key in enumerate(keys) if (kind := self._type_by_dtype(key))}
        plain = [column for column in range(summary.width) if column not in types]
        stated = {column: kind for column, kind in types.items() if kind != CONTINUOUS}
        values = _values_on_all_rows(
            summary, self._plain_candidates(summary, plain) | dict.fromkeys(stated, MOST_LEVELS)
        )
        if many := [column for column in stated if column not in values]:
            raise ValueError(
                f"{column_label(summary.names, many[0]).capitalize()} has over {MOST_LEVELS:,} levels. "
                'Merge the rare ones, leave it out, or call it "continuous" in column_types.'
            )
        counts = summary.counts
        rows = counts.weights.total if counts.weights.type(weight_type) == "frequency" else counts.counted_rows
        guessed = {c: kind for c in plain if c in values and (kind := self._type_by_values(values[c], rows))}
        reasons = {c: _UNUSED_REASON for c, key in enumerate(keys) if self.like and key not in self.asked}
        for column in stated | guessed:
            if len(values[column]) < 2:
                reasons[column] = "constant" if len(values[column]) else "every cell is missing"
            elif keys[column] not in self.asked and (is_class_name(name := str(keys[column])) or is_id_name(name)):
                reasons[column] = _CLASS_REASON if is_class_name(name) else "an id"
        measured = [c for c in range(summary.width) if c not in stated | guessed and summary.moments.variance[c] > 0]
        used = [column for column in stated | guessed if column not in reasons]
        if not (measured or self.default) and len(used) < _LEAST_ITEMS:
            guessed = {column: kind for column, kind in guessed.items() if kind != ORDINAL}
        chosen = sorted((stated | guessed).items())
        return [self._item(c, keys[c], kind, values[c]) for c, kind in chosen if c not in reasons], reasons
