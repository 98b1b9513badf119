"""What `fit_select` was asked to fit, checked as far as that can be done before reading a row."""

from dataclasses import dataclass
from typing import Any

from torchgmm import request
from torchgmm.bayes import checks
from torchgmm.bayes.prior import Prior, checked_prior
from torchgmm.core.hardware import density_cost
from torchgmm.core.models import FAMILIES, WIDE, Model, named_models
from torchgmm.data.column_types import ColumnTypes
from torchgmm.families.base import Family, OwnModel
from torchgmm.families.gaussian.dims import Dims, rule_of
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.floors import checked_reg_covar
from torchgmm.mixed import Columns
from torchgmm.mixing.base import Mixing
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.search.config import FULL_RANGE
from torchgmm.search.options import Options
from torchgmm.search.starts import INITS


@dataclass(frozen=True)
class Plan:
    """The fields are `fit_select`'s arguments. `ks` and `models` are None where the data is to decide."""

    ks: list[int] | None
    models: list[Model] | None
    method: str
    init: Any
    labels: Any
    columns: Columns
    dims: Dims | None
    reduced: bool
    reg_covar: float | None
    prior: Prior
    options: Options

    @property
    def own_family(self) -> bool:
        """Whether the components are of a family that the caller wrote."""
        return self.models is not None and isinstance(self.models[0], OwnModel)

    @property
    def bayesian(self) -> bool:
        """Under a flat prior the mode is EM's fit."""
        return self.method in ("map", "vi") and not self.prior.is_flat

    @property
    def column_types(self) -> ColumnTypes | None:
        by_values = self.models is None and not self.reduced and self.dims is None
        return None if self.own_family else self.columns.reading(by_values)

    def work(self, width: int) -> float:
        """About how many multiplications an E-step of the whole grid takes, for each row of that width."""
        full = [model.kind == "full" for model in self.models or FAMILIES["all"]]
        if self.models is None and width > WIDE:
            full = [False] * len(full)
        return sum(self.ks or range(FULL_RANGE + 1)) * sum(density_cost(width, own) for own in full)

    def copes_with_any_column(self, width: int) -> bool:
        """Whether constant, two-valued and collinear columns can stay, in a table of that width."""
        if self.models is None:
            return width > WIDE
        return all(model.kind == "subspace" or model.name in ("EII", "VII") for model in self.models)

    def outline(self) -> dict[str, Any]:
        """What the ranks of a process group must have in common, to be accepted or refused alike."""
        init, options = self.init, self.options
        if isinstance(init, GaussianMixture | MixedTypeMixture):
            init = init.fit_spec, init.transform.width
        elif not isinstance(init, str):
            init = hasattr(init, "__len__")
        return {
            "n_components": self.ks,
            "models": self.models and {model.name for model in self.models},
            "method": self.method,
            "criterion": options.criterion,
            "init": init,
            "labels": self.labels is None,
            "column_types": (self.columns.given, self.columns.item_models),
            "dims": (rule_of(self.dims), self.dims is None),
            "equal_weights": options.equal_weights,
            "reg_covar": self.reg_covar,
            "prior": self.prior,
            "tol": options.tol,
            "max_iter": options.max_iter,
        }


def checked_plan(
    *,
    n_components: Any,
    models: Any,
    method: str,
    criterion: str | None,
    init: Any,
    labels: Any,
    covariates: Any,
    column_types: Any,
    dims: Dims | None,
    equal_weights: bool,
    standardize: bool,
    reduce: float | None,
    reg_covar: float | str,
    prior: Prior | None,
    tol: float | None,
    max_iter: int | None,
    seed: int,
) -> Plan:
    """Refuse each argument that makes no sense, alone or beside the others."""
    method = request.one_of("method", method, request.METHODS)
    criterion = request.checked_criterion(criterion, method)
    max_iter, seed = request.checked_max_iter(tol, max_iter), request.checked_seed(seed)
    ridge, ks = checked_reg_covar(reg_covar), request.checked_components(n_components)
    rule_of(dims)  # refuses an unknown rule
    given = {f"method={method!r}": method != "em", "labels=": labels is not None, "covariates=": covariates is not None}
    columns = Columns(models, column_types, init, given)

    asked: list[Model] | None
    if own_family := isinstance(columns.models, Family):
        family, asked = columns.models, [OwnModel.of(columns.models)]
        request.check_own_family(family, method, init, standardize, reduce, dims, ridge)
    else:
        family, asked = Gaussian(ridge), named_models(columns.models)
    if labels is not None:
        request.check_labels(method, own_family)
    if covariates is not None:
        request.check_covariates(method, labels, equal_weights, own_family)
    if isinstance(init, str):
        init = request.one_of("init", init, INITS)

    if prior is not None and method in ("em", "cem"):
        raise ValueError(f'method={method!r} uses no prior. Use method="map" or "vi", or drop prior.')
    prior = checked_prior(prior)
    if method in ("map", "vi"):
        checks.check_method(method, prior)
    options = Options(family, criterion, method == "cem", Mixing(equal_weights), tol, max_iter, seed, float(ridge != 0))
    return Plan(ks, asked, method, init, labels, columns, dims, reduce is not None, ridge, prior, options)
