"""The models of a table with items."""

from dataclasses import dataclass, fields

from torchgmm.core.layout import Layout
from torchgmm.core.models import Kind, Model, ModelSpec
from torchgmm.data.devices import CPU
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform

LCA, TRAIT = "LCA", "trait"


@dataclass(frozen=True, eq=False)
class ItemModel(Model):
    """A table's items, alone or beside the model `continuous` of its other columns, whose name it then has."""

    table: TypedTransform
    continuous: Model | None

    @classmethod
    def of(cls, table: TypedTransform, model: Model | str) -> "ItemModel":
        """`model` is `LCA`, `TRAIT`, or that of the continuous columns."""
        if isinstance(model, str):
            return cls(model, "V", "V", "I", table, None)
        own = {field.name: getattr(model, field.name) for field in fields(Model)}
        return cls(**own, table=table, continuous=model)

    @property
    def kind(self) -> Kind:
        return "diagonal" if self.continuous is None else self.continuous.kind

    def n_parameters(self, spec: ModelSpec, d: int) -> int:
        if self.name == TRAIT:
            return int(self.table.items.sizes.sum())  # each item's intercepts, and its slope
        measured = 0 if self.continuous is None else self.continuous.n_parameters(spec, self.table.continuous.d)
        return measured + self.table.items.n_parameters(spec.k)

    def describe(self) -> str:
        if self.continuous is not None:
            return self.continuous.describe()
        return "one group, spread along a single scale" if self.name == TRAIT else "latent classes"

    def __eq__(self, other: object) -> bool:
        """By value, since ranks send each other copies."""
        if not isinstance(other, ItemModel):
            return False
        return self.name == other.name and self.table.items.listed == other.table.items.listed

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, tuple]:
        return ItemModel.of, (self.table.to(CPU), self.continuous or self.name)


def plain_model(model: Model) -> Model:
    """That of the continuous columns alone, if there are any beside items."""
    return model.continuous or model if isinstance(model, ItemModel) else model


def plain_spec(spec: ModelSpec) -> ModelSpec:
    return spec._replace(model=plain_model(spec.model))


def plain_layout(layout: Layout) -> Layout:
    return Layout(list(map(plain_spec, layout.specs)), layout.device)


def beside_items(transform: Transform, spec: ModelSpec) -> ModelSpec:
    """The inverse of `plain_spec`, for a table with those coordinates."""
    if not isinstance(transform, TypedTransform) or isinstance(spec.model, ItemModel):
        return spec
    return spec._replace(model=ItemModel.of(transform, spec.model))
