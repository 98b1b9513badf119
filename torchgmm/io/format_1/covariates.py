"""The keys of a regression of the weights on covariates."""

from collections.abc import Mapping

from torch import Tensor

from torchgmm.core.logit import Regression
from torchgmm.data.variables import Design, Variable
from torchgmm.io.archive import Header, Tensors, check_values, nest


def regression_header(regression: Regression | None) -> Header:
    if regression is None:
        return {}
    return {"covariates": [{"name": own.name, "levels": own.levels} for own in regression.design.variables]}


def regression_tensors(regression: Regression | None) -> Tensors:
    if regression is None:
        return {}
    return nest("covariates", {"coefficients": regression.coefficients, "errors": regression.errors})


def with_regression(tensors: Tensors, header: Header, regression: Regression | None) -> tuple[Tensors, Header]:
    return tensors | regression_tensors(regression), header | regression_header(regression)


def read_regression(tensors: Mapping[str, Tensor], header: Header, k: int) -> Regression | None:
    if "covariates" not in header:
        return None
    design = Design(tuple(Variable(own["name"], own["levels"]) for own in header["covariates"]))
    coefficients, errors = tensors["covariates.coefficients"], tensors.get("covariates.errors")
    shape = k, 1 + len(design.terms)
    if coefficients.shape != shape or (errors is not None and errors.shape != (k, *shape)):
        raise ValueError(f"its coefficients are not those of {k} clusters on {', '.join(design.terms)}")
    check_values({"covariates.coefficients": coefficients})
    return Regression(design, coefficients, errors)
