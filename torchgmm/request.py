"""Checks of `fit_select`'s arguments one by one, and the grid of cells that they ask for."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch.nn import Module

from torchgmm.core.counts import is_count
from torchgmm.core.criteria import too_many_parameters
from torchgmm.core.memory import require_memory
from torchgmm.core.models import Model, ModelSpec, check_combination, subspace_dims
from torchgmm.data.source import Source
from torchgmm.em.stopping import MAX_ITER
from torchgmm.families.base import Family
from torchgmm.families.gaussian.dims import DEFAULT_DIMS, Dims, rule_of
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.search.config import FULL_RANGE

METHODS = ("em", "cem", "map", "vi")
_COPIES = 8  # of every cell's covariances that a search holds at its peak


def one_of(option: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"Unknown {option}={value!r}. Use one of {', '.join(map(repr, choices))}.")
    return value.lower()


def checked_criterion(criterion: str | None, method: str) -> str:
    if criterion is None:
        return "elbo" if method == "vi" else "bic"
    criterion = one_of("criterion", criterion, ("bic", "icl", "aic", "elbo"))
    if criterion == "elbo" and method != "vi":
        raise ValueError(f'Only a variational fit has an ELBO. Use method="vi", or criterion="bic" with {method!r}.')
    return criterion


def checked_max_iter(tol: Any, max_iter: Any) -> int:
    if tol is not None and not (isinstance(tol, Real) and 0 <= float(tol) < math.inf):
        raise ValueError(f"tol={tol!r} is not a tolerance. Give a number of nats from 0, or leave it out.")
    if max_iter is None and tol == 0:
        raise ValueError("tol=0 runs exactly max_iter iterations. Give max_iter too, or a positive tol.")
    if max_iter is None:
        return MAX_ITER if tol is None else 10 * MAX_ITER  # a given tol means plain EM, which takes more steps
    if not is_count(max_iter, 1):
        raise ValueError(f"max_iter={max_iter!r} is not a number of iterations. Give a whole number from 1.")
    return int(max_iter)


def checked_seed(seed: Any) -> int:
    if not is_count(seed, 0):
        raise ValueError(f"seed={seed!r} is not a seed. Give a whole number from 0.")
    return int(seed)


def checked_components(n_components: Any) -> list[int] | None:
    if n_components is None:
        return None
    values = n_components.tolist() if hasattr(n_components, "tolist") else n_components
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed or not all(is_count(k, 1) for k in listed):
        raise ValueError(
            f"n_components={n_components!r} is not a number of clusters. "
            "Give a whole number from 1, or several, such as range(1, 10)."
        )
    return sorted({int(k) for k in listed})


def grid(source: Source, models: list[Model], ks: list[int] | None, dims: Dims | None) -> list[ModelSpec]:
    subspace = any(model.kind == "subspace" for model in models)
    if not subspace and dims is not None:
        raise ValueError('dims is for subspace models, and none is being fitted. Add models="subspace", or drop dims.')
    sizes: Any = DEFAULT_DIMS if dims is None or rule_of(dims) else dims.tolist() if hasattr(dims, "tolist") else dims
    if ks is None and isinstance(sizes, Iterable):
        ks = [max(len(sizes := list(sizes)), 1)]
    if ks is None:
        ks = list(range(1, min(FULL_RANGE, source.n_rows) + 1))
    if ks[-1] > source.n_rows:
        raise ValueError(
            f"n_components goes up to {ks[-1]}, and the data has only {source.n_rows} rows. "
            "Ask for fewer components than rows."
        )
    cells = [ModelSpec(model, k, subspace_dims(model, k, source.d, sizes)) for k in ks for model in models]
    for cell in cells:
        check_combination(cell.model, cell.k, source.d, source.transform.projection is not None)
    return [_affordable(cell, source) for cell in cells] if rule_of(dims) else cells


def _affordable(cell: ModelSpec, source: Source) -> ModelSpec:
    """A rule sets the sizes only after a first fit, which must not be refused for sizes that nobody chose."""
    while cell.dims and (q := cell.dims[0]) > 1:
        if not too_many_parameters(cell, source.n, source.d) and source.n >= 3 * (q + 2) * cell.k:
            break
        cell = cell._replace(dims=(q - 1,) * cell.k)
    return cell


def check_switches(**switches: Any) -> None:
    for option, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{option}={value!r} is not a switch. Give True or False.")


def check_memory(source: Source, cells: Sequence[ModelSpec]) -> None:
    d = source.d
    dense = d if any(cell.model.kind == "full" for cell in cells) else 2
    axes = subspace_width(cells, d)
    needed = 8 * _COPIES * d * sum(cell.k * (axes if cell.dims else dense) for cell in cells)
    require_memory(needed, source.device, d, 'models="diagonal" or a subspace model such as "AkjBkQkD"')


def check_labels(method: str, own_family: bool) -> None:
    """Refuse what cannot go with known labels."""
    if method in ("map", "vi"):
        raise ValueError(
            f'labels= works with "em" and "cem", and the Pyro model of method={method!r} has no labels. Drop one of '
            "them, or for a MAP fit to known classes use GaussianMixture.from_labels with a Prior."
        )
    if own_family:
        raise ValueError("labels= is for the built-in models, whose modules hold classes. Pass them as init= instead.")


def check_covariates(method: str, labels: Any, equal_weights: bool, own_family: bool) -> None:
    """Refuse what cannot go with covariates."""
    three_steps = "fit without covariates= and relate them to the clusters afterwards, with metrics.class_predictors"
    if method != "em":
        why = "hard assignments would drive the odds to infinity" if method == "cem" else "the prior has none"
        raise ValueError(f'covariates= cannot go with method={method!r}, as {why}. Use method="em", or {three_steps}.')
    if labels is not None:
        raise ValueError(
            "covariates= predicts classes that are unknown, and labels= gives them. Drop one of the two; with every "
            "label known, an ordinary logistic regression does this."
        )
    if equal_weights:
        raise ValueError(
            "covariates= lets the mixing proportions vary, and equal_weights fixes them. Drop one of them."
        )
    if own_family:
        raise ValueError("covariates= is for the built-in models, whose modules hold coefficients. Leave it out.")


def check_own_family(
    family: Family, method: str, init: Any, standardize: bool, reduce: Any, dims: Any, reg_covar: float | None
) -> None:
    """Refuse the options that mean nothing for a family that the caller wrote."""
    given = {
        f"method={method!r}": method in ("map", "vi"),
        "A mixture as init": isinstance(init, Module),
        "standardize": standardize,
        "reduce": reduce is not None,
        "dims": dims is not None,
        "reg_covar": reg_covar is not None,
    }
    for option in filter(given.get, given):
        raise ValueError(f"{option} is for Gaussian components, and these are {family.name}. Leave it out.")
