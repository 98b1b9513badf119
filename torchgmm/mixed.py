"""The part of `fit_select` for tables with discrete columns: how their types are found, and which cells are fitted."""

from collections.abc import Iterable
from typing import Any

from torchgmm import request
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FAMILIES, WIDE, FactorModel, Model, resolve_models
from torchgmm.data.arrays import column_label, listed
from torchgmm.data.column_types import ColumnTypes
from torchgmm.data.items import NOMINAL, ORDINAL
from torchgmm.data.levels import checked_column_types
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, continuous_part, typed
from torchgmm.families.base import Family
from torchgmm.families.discrete.dependence import dependence_notes
from torchgmm.families.discrete.models import LCA, TRAIT
from torchgmm.families.gaussian.dims import Dims, rule_of
from torchgmm.given import GivenStart
from torchgmm.search import items as search
from torchgmm.search.options import Options

_TRAIT_ITEMS = 3  # the fewest that identify a trait
_ONLY_CONTINUOUS = 'Leave those columns out, or pass column_types="continuous" if they are numbers.'


def _labels(transform: Transform, columns: Iterable[int]) -> str:
    return listed([column_label(transform.names, column) for column in columns], 4)


class Columns:
    """What `models` and `column_types` ask of the columns.

    Args:
        models: As given to `fit_select`.
        column_types: Likewise.
        gaussian_only: Whether each option that needs all columns to be continuous is in use, by its name.
    """

    def __init__(self, models: Any, column_types: Any, gaussian_only: dict[str, bool]) -> None:
        self.given = checked_column_types(column_types)
        self.obstacle = next(filter(gaussian_only.get, gaussian_only), None)
        if isinstance(models, Family) and self.given is not None:
            raise ValueError(f"{models.name} takes every column as it is, so column_types has no use. Leave it out.")
        several = isinstance(models, Iterable) and not isinstance(models, str)
        names = list(models) if several else [models]
        lower = [name.lower() if isinstance(name, str) else None for name in names]
        self.item_models = [name for name in (LCA, TRAIT) if name.lower() in lower]
        if self.item_models and not set(lower) <= {LCA.lower(), TRAIT}:
            raise ValueError(
                f"{self.item_models[0]} is for a table without continuous columns, so it cannot be compared with the "
                "other models named. Name it alone; any continuous model takes discrete columns beside its own."
            )
        self.models = "auto" if self.item_models else names if several else models  # of the continuous columns

    def reading(self, by_values: bool) -> ColumnTypes:
        """`by_values` says whether the other options leave plain numbers to be typed by their values."""
        default = None if not self.item_models else ORDINAL if TRAIT in self.item_models else NOMINAL
        return ColumnTypes(self.given, by_values and not self.item_models, default, sparing=bool(self.obstacle))

    def are_mixed(self, source: Source) -> bool:
        """Whether the table has items. What it cannot be fitted with is refused."""
        transform = source.transform
        if self.item_models and len(transform.columns):
            raise ValueError(
                f"{self.item_models[0]} is for discrete columns, and these are continuous: "
                f'{_labels(transform, transform.columns.tolist())}. Leave them out, or use models="auto".'
            )
        if not isinstance(transform, TypedTransform):
            return False
        if self.obstacle:
            raise ValueError(
                f"{self.obstacle} needs every column to be continuous, and these are discrete: "
                f"{_labels(transform, transform.items.columns.tolist())}. Do without it. Or else: {_ONLY_CONTINUOUS}"
            )
        return True

    def fit(
        self, x: Any, source: Source, models: list[Model] | None, ks: Any, init: Any, dims: Any, options: Options
    ) -> tuple[list[FitResult], list[str]]:
        """The cells of a table with items, and notes on the best of them."""
        start = init if isinstance(init, str) else GivenStart(init, x, source)
        ks = start.components(ks) if isinstance(start, GivenStart) else ks
        if ks is None and dims is None:
            ks = list(range(1, min(9, source.n_rows) + 1))
        if len(source.transform.columns):
            cells = _beside_continuous(source, models, ks, start, dims, options)
        else:
            cells = self._alone(source, models, ks, start, dims, options)
        best = max(cells, key=lambda cell: options.score(source, cell))
        return cells, source.ranks.agree(dependence_notes(source, best))

    def _alone(
        self, source: Source, models: list[Model] | None, ks: Any, start: Any, dims: Any, options: Options
    ) -> list[FitResult]:
        if models is not None:
            raise ValueError(
                f"{models[0].name} is for continuous columns, and every column of x is discrete. "
                f'Use models="auto" or "LCA". {_ONLY_CONTINUOUS}'
            )
        with source.ranks.together():
            request.grid(source, [], ks, dims)
        wanted, obstacle = self.item_models, _why_no_trait(typed(source), ks, options)
        if not wanted:
            wanted = [LCA] if obstacle else [LCA, TRAIT]
        elif TRAIT in wanted and obstacle:
            raise ValueError(f"The one-trait model {obstacle}")
        cells = search.fit_classes(source, ks, start, options) if LCA in wanted else []
        return cells + ([search.fit_trait(source, options)] if TRAIT in wanted else [])


def _why_no_trait(transform: TypedTransform, ks: list[int], options: Options) -> str | None:
    items = transform.items
    if unordered := [item.column for item in items.listed if item.type != ORDINAL and item.size > 2]:
        return f'needs ordered levels, which {_labels(transform, unordered)} lack. Call them "ordinal" in column_types.'
    if len(items) < _TRAIT_ITEMS:
        return f'needs at least {_TRAIT_ITEMS} items. Pass more columns, or use models="LCA".'
    if 1 not in ks:
        return "is one group, which n_components rules out. Include 1 in n_components."
    return 'has no classes to assign rows to. Use method="em".' if options.hard else None


def _beside_continuous(
    source: Source, models: list[Model] | None, ks: Any, start: Any, dims: Dims | None, options: Options
) -> list[FitResult]:
    part = continuous_part(source)
    rivals = models is None and start == "search" and part.d <= WIDE and not typed(source).items.censored
    with source.ranks.together():
        if models is None and part.d > WIDE:
            models = FAMILIES["spherical"] + FAMILIES["diagonal"]
        chosen = resolve_models(models, part.d)
        if unfit := [model.name for model in chosen if model.noise or isinstance(model, FactorModel)]:
            raise ValueError(f"{unfit[0]} takes no discrete columns. Use another model, such as +t. {_ONLY_CONTINUOUS}")
        if rule_of(dims):
            raise ValueError(f"dims={dims!r} cannot choose sizes beside discrete columns. Give dims a number.")
        grid = request.grid(part, chosen, ks, dims)
        request.check_memory(part, grid)
    cells = search.fit_products(source, grid, start, options)
    return cells + (search.product_rivals(source, cells, options) if rivals else [])
