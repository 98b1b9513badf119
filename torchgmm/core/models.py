"""The table of covariance models, and what follows from a name."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal, NamedTuple

from torchgmm.core.counts import is_count

Kind = Literal["diagonal", "full", "subspace"]

WIDE = 50  # above this many columns, models="auto" is WIDE_MODEL and its rivals
WIDE_MODEL = "AkjBkQkD"
# Round clusters suit many tight groups, and diagonal ones columns in different units.
WIDE_RIVALS = ("EII", "VII", "EEI", "VVI")


@dataclass(frozen=True, eq=False)
class Model:
    """Σ_k = λ_k D_k A_k D_k'. Each part is E (shared), V (one per component) or I (the identity).

    Suffixes, as in "VVV+log+t", change the distribution that has those matrices.
    """

    name: str
    volume: str
    shape: str
    orientation: str
    log: bool = field(default=False, kw_only=True)  # of some positive columns
    student: bool = field(default=False, kw_only=True)  # t components, with one ν
    noise: bool = field(default=False, kw_only=True)  # a uniform background beside the components

    @property
    def covariance(self) -> str:
        """The name without its suffixes."""
        return self.name.partition("+")[0]

    @property
    def suffix(self) -> str:
        return self.name.removeprefix(self.covariance)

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
        """All but the clusters' weights. As in mclust, noise has two: its share and its volume."""
        extras = self.log + self.student + 2 * self.noise
        return spec.k * d + self.n_covariance_parameters(spec.k, d, spec.dims) + extras

    def describe(self) -> str:
        extras = {"on the log scale": self.log, "heavy tails": self.student, "scattered noise": self.noise}
        return "; ".join([self._describe_covariance(), *filter(extras.get, extras)])

    def _describe_covariance(self) -> str:
        words = {"E": "equal", "V": "varying"}
        if len(self.covariance) == 1:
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


@dataclass(frozen=True, eq=False)
class FactorModel(Model):
    """One component, with Σ = ΛΛ' + Ψ for a few factors Λ and a diagonal Ψ."""

    factors: int
    isotropic: bool  # Ψ is a multiple of the identity

    def n_covariance_parameters(self, k: int, d: int, dims: tuple[int, ...]) -> int:
        return d * self.factors - self.factors * (self.factors - 1) // 2 + (1 if self.isotropic else d)

    def describe(self) -> str:
        if self.isotropic:
            return "one group, stretched along one axis"
        return f"one group, correlated through {'one common factor' if self.factors == 1 else 'two common factors'}"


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
FACTOR_MODELS = [
    FactorModel(name, "E", "E", "E", factors, isotropic)
    for name, factors, isotropic in (("PC1", 1, True), ("FA1", 1, False), ("FA2", 2, False))
]
SUFFIXES = ("log", "t", "noise")  # in the order in which names have them
_SUFFIXED = [
    replace(model, name=model.name + "+log" * log + "+t" * t + "+noise" * noise, log=log, student=t, noise=noise)
    for noise, t, log in list(product((False, True), repeat=3))[1:]
    for model in (*_UNIVARIATE, *_CLASSIC)
]

# Simplest first: ties between cells go to the earlier name.
MODELS: dict[str, Model] = {model.name: model for model in (*_UNIVARIATE, *_CLASSIC, *_SUBSPACE)}
FAMILIES: dict[str, list[Model]] = {
    "spherical": _CLASSIC[:2],
    "diagonal": _CLASSIC[2:6],
    "ellipsoidal": _CLASSIC[6:],
    "subspace": list(_SUBSPACE),
    "all": _CLASSIC,
    **{
        name: [model for model in _SUFFIXED if model.suffix == f"+{name}" and len(model.covariance) == 3]
        for name in SUFFIXES
    },
}
SHARED_MODEL = MODELS["AjBQD"]  # fitted too on wide data, at the one K and size that suit it best
_BY_LOWER_NAME = {model.name.lower(): model for model in (*MODELS.values(), *FACTOR_MODELS, *_SUFFIXED)}


class ModelSpec(NamedTuple):
    """One mixture's structure. `dims` has a subspace size per component, and is empty for other models."""

    model: Model
    k: int
    dims: tuple[int, ...] = ()

    def n_parameters(self, d: int, equal_weights: bool = False) -> int:
        weights = 0 if equal_weights else self.k - 1
        return weights + self.model.n_parameters(self, d)


def get_model(name: str) -> Model:
    """Look up a model by name, in any letter case and with its suffixes in any order."""
    base, *suffixes = name.lower().split("+") if isinstance(name, str) else [""]
    if base not in _BY_LOWER_NAME or not set(suffixes) <= set(SUFFIXES):
        raise ValueError(
            f"Unknown model {name!r}. Use one of {', '.join(m.name for m in _CLASSIC)}, or E or V for one column, "
            f"each with or without +log, +t or +noise; a subspace model such as {WIDE_MODEL}; or, in fit_select, a "
            f"family: {', '.join(FAMILIES)}."
        )
    if (model := _BY_LOWER_NAME.get("+".join([base, *(own for own in SUFFIXES if own in suffixes)]))) is None:
        raise ValueError(
            f"{_BY_LOWER_NAME[base].name} takes no suffix such as +{suffixes[0]}: those are for the 14 covariance "
            "models, and for E and V. On wide data, use one of those with reduce=."
        )
    return model


def check_combination(model: Model, k: int, d: int, reduced: bool) -> None:
    """Refuse what cannot go together. `reduced` says whether the d columns are principal components."""
    if model.log and reduced:
        raise ValueError(
            f"{model.name} cannot be fitted under reduce=, since principal components have no logarithm. "
            "Take the logs yourself first, or drop reduce."
        )
    if isinstance(model, FactorModel) and (k > 1 or model.n_covariance_parameters(1, d, ()) >= d * (d + 1) // 2):
        raise ValueError(
            f"{model.name} is for one group, in enough columns that it has fewer parameters than a full covariance. "
            "Use n_components=1 and more columns, or a model such as EEE or AkjBkQkD."
        )


def for_width(model: Model, d: int) -> Model:
    """The name that `model` goes by on d columns: with one column, only the volume is left."""
    if d == 1:
        if model.kind == "subspace":
            raise ValueError(f"{model.name} needs at least two columns, and the data has one. Use model E or V.")
        return get_model(model.volume + model.suffix)
    if len(model.covariance) == 1:
        raise ValueError(
            f"Model {model.name} is for one column, and the data has {d}. "
            f"Use a three-letter model such as {model.covariance * 3}{model.suffix}."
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
    return [model for model in _BY_LOWER_NAME.values() if model in chosen]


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
