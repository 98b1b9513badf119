"""The table of covariance models, and what follows from a name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torchgmm.core.counts import is_count

Kind = Literal["diagonal", "full", "subspace"]

WIDE = 50  # above this many columns, models="auto" is WIDE_MODEL and its rivals
WIDE_MODEL = "AkjBkQkD"
# One subspace can span the means of several round clusters for less than giving each its own, and a stray row
# can have a component only where the covariance is shared.
WIDE_RIVALS = ("EII", "VII")


@dataclass(frozen=True, eq=False)
class Model:
    """Σ_k = λ_k D_k A_k D_k'. Each part is E (shared), V (one per component) or I (the identity)."""

    name: str
    volume: str
    shape: str
    orientation: str

    @property
    def kind(self) -> Kind:
        return "diagonal" if self.orientation == "I" else "full"

    @property
    def varies(self) -> bool:
        """Whether components can differ in covariance."""
        return "V" in (self.volume, self.shape, self.orientation)

    def n_covariance_parameters(self, k: int, d: int, dims: tuple[int, ...]) -> int:
        copies = {"I": 0, "E": 1, "V": k}
        return copies[self.volume] + copies[self.shape] * (d - 1) + copies[self.orientation] * d * (d - 1) // 2

    def n_parameters(self, spec: "ModelSpec", d: int) -> int:
        """Of the means and covariances."""
        return spec.k * d + self.n_covariance_parameters(spec.k, d, spec.dims)

    def describe(self) -> str:
        words = {"E": "equal", "V": "varying"}
        if len(self.name) == 1:
            return f"one column, {words[self.volume]} variance"
        form = "spherical" if self.shape == "I" else "diagonal" if self.orientation == "I" else "ellipsoidal"
        parts = {"volume": self.volume, "shape": self.shape, "orientation": self.orientation}
        return ", ".join([form, *(f"{words[rule]} {part}" for part, rule in parts.items() if rule != "I")])

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return get_model, (self.name,)  # copies and pickles stay the table's own rows


@dataclass(frozen=True, eq=False)
class SubspaceModel(Model):
    """HDDC: Σ_k = Q_k diag(a_kj) Q_k' + b_k (I - Q_k Q_k').

    `volume` is the rule for the noise variance b, `shape` for the variances a, and `orientation` for Q.
    """

    per_axis: bool  # a differs between the axes of a subspace
    own_dims: bool  # subspaces can differ in size

    @property
    def kind(self) -> Kind:
        return "subspace"

    def n_covariance_parameters(self, k: int, d: int, dims: tuple[int, ...]) -> int:
        bases = dims if self.orientation == "V" else dims[:1]
        signals = dims if self.shape == "V" else dims[:1]
        return (
            sum(q * d - q * (q + 1) // 2 for q in bases)
            + (sum(signals) if self.per_axis else len(signals))
            + (k if self.volume == "V" else 1)
            + (k if self.own_dims else 1)
        )

    def describe(self) -> str:
        space = "a subspace per component" if self.orientation == "V" else "one shared subspace"
        return f"{space}, {'varying' if self.volume == 'V' else 'equal'} noise outside it"


def _subspace_model(a: str, b: str, q: str, d: str) -> SubspaceModel:
    volume, shape, orientation = ("V" if "k" in part else "E" for part in (b, a, q))
    return SubspaceModel(a + b + q + d, volume, shape, orientation, per_axis="j" in a, own_dims="k" in d)


_CLASSIC = [
    Model(name, *name)
    for name in ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
]
_UNIVARIATE = [Model(name, name, "I", "I") for name in "EV"]
_SUBSPACE = [
    *(_subspace_model(a, "B", "Q", "D") for a in ("A", "Aj")),
    *(_subspace_model(a, b, "Qk", d) for d in ("D", "Dk") for b in ("B", "Bk") for a in ("A", "Ak", "Akj")),
]

# Simplest first: ties between cells go to the earlier name.
MODELS: dict[str, Model] = {model.name: model for model in (*_UNIVARIATE, *_CLASSIC, *_SUBSPACE)}
FAMILIES: dict[str, list[Model]] = {
    "spherical": _CLASSIC[:2],
    "diagonal": _CLASSIC[2:6],
    "ellipsoidal": _CLASSIC[6:],
    "subspace": list(_SUBSPACE),
    "all": _CLASSIC,
}
# Fitted too where the wide default has merged clusters: one subspace for all, and one of its own size for each.
SHARED_MODEL, OWN_MODEL = MODELS["AjBQD"], MODELS["AkjBkQkDk"]
_BY_LOWER_NAME = {name.lower(): model for name, model in MODELS.items()}


class ModelSpec(NamedTuple):
    """One mixture's structure. `dims` has a subspace size per component, and is empty for other models."""

    model: Model
    k: int
    dims: tuple[int, ...] = ()

    def n_parameters(self, d: int, equal_weights: bool = False) -> int:
        weights = 0 if equal_weights else self.k - 1
        return weights + self.model.n_parameters(self, d)


def get_model(name: str) -> Model:
    """Look up a model by name, in any letter case."""
    if not isinstance(name, str) or name.lower() not in _BY_LOWER_NAME:
        raise ValueError(
            f"Unknown model {name!r}. Use one of {', '.join(m.name for m in _CLASSIC)}; E or V for one column; "
            f"a subspace model such as {WIDE_MODEL}; or, in fit_select, a family: {', '.join(FAMILIES)}."
        )
    return _BY_LOWER_NAME[name.lower()]


def for_width(model: Model, d: int) -> Model:
    """The name that `model` goes by on d columns: with one column, only the volume is left."""
    if d == 1:
        if model.kind == "subspace":
            raise ValueError(f"{model.name} needs at least two columns, and the data has one. Use model E or V.")
        return MODELS[model.volume]
    if model in _UNIVARIATE:
        raise ValueError(
            f"Model {model.name} is for one column, and the data has {d}. "
            f"Use a three-letter model such as {model.name * 3}."
        )
    return model


def named_models(names: str | Iterable[str]) -> list[Model] | None:
    """Expand model and family names; None stands for "auto", which depends on the data."""
    if isinstance(names, str) and names.lower() == "auto":
        return None
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not listed:
        raise ValueError('models is empty. Name at least one model, or use models="auto".')
    return [model for name in listed for model in FAMILIES.get(str(name).lower()) or [get_model(name)]]


def resolve_models(models: list[Model] | None, d: int) -> list[Model]:
    """The distinct models to fit on d columns, simplest first."""
    if models is None:
        models = _CLASSIC if d <= WIDE else [MODELS[name] for name in (WIDE_MODEL, *WIDE_RIVALS)]
    chosen = {for_width(model, d) for model in models}
    return [model for model in MODELS.values() if model in chosen]


def subspace_dims(model: Model, k: int, d: int, dims: Any) -> tuple[int, ...]:
    """`ModelSpec.dims` from one size or a size per component, capped at d - 1."""
    if model.kind != "subspace":
        return ()
    sizes = tuple(dims) if isinstance(dims, Iterable) else (dims,) * k
    if not all(is_count(size, 1) for size in sizes):
        raise ValueError(f"dims={dims!r} is not a subspace size. Give a whole number from 1, or one per component.")
    if len(sizes) != k:
        raise ValueError(f"dims has {len(sizes)} sizes for {k} components. Give one size, or one per component.")
    if isinstance(model, SubspaceModel) and not model.own_dims and len(set(sizes)) > 1:
        raise ValueError(
            f"{model.name} has one subspace size for all components, and dims={dims!r} has several. "
            "Give one size, or use a model whose name ends in Dk."
        )
    return tuple(min(int(size), d - 1) for size in sizes)
