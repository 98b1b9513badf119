"""The part of `fit_select` for tables with discrete columns: how their types are found, and which cells are fitted."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torchgmm import request
from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FAMILIES, WIDE, FactorModel, Model, ModelSpec, resolve_models
from torchgmm.data.arrays import column_label, listed
from torchgmm.data.column_types import ColumnTypes
from torchgmm.data.items import NOMINAL, ORDINAL
from torchgmm.data.levels import checked_column_types
from torchgmm.data.source import Source
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform, continuous_part
from torchgmm.families.base import Family
from torchgmm.families.discrete.dependence import dependence_notes
from torchgmm.families.discrete.models import LCA, TRAIT, ItemModel, beside_items, plain_model
from torchgmm.families.gaussian.dims import Dims, rule_of
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.search.options import Options

_TRAIT_ITEMS = 3  # the fewest that identify a trait
_ONLY_CONTINUOUS = 'Leave those columns out, or pass column_types="continuous" if they are numbers.'


def _labels(transform: Transform, columns: Iterable[int]) -> str:
    return listed([column_label(transform.names, column) for column in columns], 4)


class Columns:
    """What `models`, `column_types` and `init` ask of the columns.

    Args:
        models: As given to `fit_select`.
        column_types: Likewise, or the coordinates of a fit whose types and piles are to be kept.
        init: As given to `fit_select`.
        classes_only: Whether each option that rules out the one-trait model is in use, by its name.
    """

    def __init__(self, models: Any, column_types: Any, init: Any, classes_only: dict[str, bool]) -> None:
        if column_types is None and isinstance(init, MixedTypeMixture):
            column_types = init.transform
        self.like = column_types if isinstance(column_types, TypedTransform) else None
        self.given = None if self.like else checked_column_types(column_types)
        self.gaussian_start = isinstance(init, GaussianMixture)
        self.no_trait = next(filter(classes_only.get, classes_only), None)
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
        return ColumnTypes(self.given, by_values and not self.item_models, default, self.gaussian_start, self.like)

    def models_on(self, source: Source, models: list[Model] | None, ks: list[int] | None, dims: Any) -> list[Model]:
        """The models to fit, given those that were named. What the table cannot be fitted with is refused."""
        transform, d = source.transform, source.transform.continuous.d
        if self.item_models and d:
            raise ValueError(
                f"{self.item_models[0]} is for discrete columns, and these are continuous: "
                f'{_labels(transform, transform.columns.tolist())}. Leave them out, or use models="auto".'
            )
        if not isinstance(transform, TypedTransform):
            return resolve_models(models, d)
        if self.gaussian_start:
            raise ValueError(
                "A GaussianMixture as init needs every column to be continuous, and these are discrete: "
                f"{_labels(transform, transform.items.columns.tolist())}. Pass its predict(x) as init. Or else: "
                f"{_ONLY_CONTINUOUS}"
            )
        if not d:
            return [ItemModel.of(transform, name) for name in self._alone(transform, models, ks)]
        chosen = resolve_models(models or (FAMILIES["spherical"] + FAMILIES["diagonal"] if d > WIDE else None), d)
        if unfit := [model.name for model in chosen if model.noise or isinstance(model, FactorModel)]:
            raise ValueError(f"{unfit[0]} takes no discrete columns. Use another model, such as +t. {_ONLY_CONTINUOUS}")
        if transform.items.censored and (unfit := [model.name for model in chosen if model.suffix]):
            raise ValueError(f"{unfit[0]} cannot be censored, as init's column is. Use E or V, or pass column_types.")
        if rule_of(dims):
            raise ValueError(f"dims={dims!r} cannot choose sizes beside discrete columns. Give dims a number.")
        return chosen

    def _alone(self, transform: TypedTransform, models: list[Model] | None, ks: list[int] | None) -> list[str]:
        if models is not None:
            raise ValueError(
                f"{models[0].name} is for continuous columns, and every column of x is discrete. "
                f'Use models="auto" or "LCA". {_ONLY_CONTINUOUS}'
            )
        obstacle = self._why_no_trait(transform, ks)
        if TRAIT in self.item_models and obstacle:
            raise ValueError(f"The one-trait model {obstacle}")
        return self.item_models or ([LCA] if obstacle else [LCA, TRAIT])

    def _why_no_trait(self, transform: TypedTransform, ks: list[int] | None) -> str | None:
        items = transform.items
        if self.no_trait:
            return f'has no classes and no prior, so it cannot go with {self.no_trait}. Drop that, or use models="LCA".'
        if unordered := [item.column for item in items.listed if item.type != ORDINAL and item.size > 2]:
            names = _labels(transform, unordered)
            return f'needs ordered levels, which {names} lack. Call them "ordinal" in column_types.'
        if len(items) < _TRAIT_ITEMS:
            return f'needs at least {_TRAIT_ITEMS} items. Pass more columns, or use models="LCA".'
        if ks and 1 not in ks:
            return "is one group, which n_components rules out. Include 1 in n_components."
        return None


def table_grid(source: Source, models: list[Model], ks: list[int] | None, dims: Dims | None) -> list[ModelSpec]:
    """`request.grid`, with any items beside each model."""
    specs = request.grid(continuous_part(source), list(map(plain_model, models)), ks, dims)
    return [beside_items(source.transform, spec) for spec in specs if spec.k == 1 or spec.model.name != TRAIT]


def item_notes(source: Source, cells: list[FitResult], options: Options) -> list[str]:
    """On the best of the cells, if the table has items."""
    if not isinstance(source.transform, TypedTransform):
        return []
    notes = source.ranks.agree(dependence_notes(source, max(cells, key=partial(options.score, source))))
    # Not an error: the caller may not know that a table of ratings is discrete.
    given = {"standardize=True": source.transform.standardized, "reg_covar=": getattr(options.family, "reg_covar", 0)}
    idle = [] if source.transform.continuous.d else filter(given.get, given)
    return notes + [f"{option} has no effect, since every column is discrete." for option in idle]
