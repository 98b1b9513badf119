"""What MAP and VI refuse, before any fitting."""

from collections.abc import Sequence
from importlib.util import find_spec

from torchgmm.bayes.prior import Prior
from torchgmm.core.memory import require_memory
from torchgmm.core.models import FactorModel, Model, ModelSpec
from torchgmm.data.source import Source

MOST_PARAMETERS = 5000  # in one fit under VI
_COPIES = 12  # of all fits' covariances, held while starts are chosen
_COPIES_IN_A_STEP = 64  # of one fit's covariances, held by autograd


def require_pyro(what: str) -> None:
    if find_spec("pyro") is None:
        raise MissingPyro(
            f"{what} needs Pyro, which is not installed. Run: pip install pyro-ppl "
            "(or pip install '.[pyro]' in a clone of torchgmm)."
        )


class MissingPyro(ImportError, ValueError):
    pass


def check_method(method: str, prior: Prior) -> None:
    require_pyro(f"method={method!r}")
    if method == "vi" and prior.is_flat:
        raise ValueError(
            'Under a flat prior a model has no evidence, and so no ELBO. Use method="map", or a proper torchgmm.Prior.'
        )


def check_models(models: Sequence[Model]) -> None:
    if factor := [model.name for model in models if isinstance(model, FactorModel)]:
        raise ValueError(
            f"Factor models such as {factor[0]} have no prior on their loadings, so MAP and VI cannot fit them. "
            "Use EEE, whose prior already shrinks the covariance, or fit them by EM."
        )
    if subspace := [model.name for model in models if model.kind == "subspace"]:
        raise ValueError(
            f"Subspace models such as {subspace[0]}, the default for wide data, have no prior, so MAP and VI cannot "
            'fit them. Pass reduce= to bring the columns down to 50 or fewer, or models="diagonal", '
            "or fit them by EM."
        )


def check_width(specs: Sequence[ModelSpec], d: int, equal_weights: bool) -> None:
    size, name, k = max((spec.n_parameters(d, equal_weights), spec.model.name, spec.k) for spec in specs)
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"The grid is too wide for VI: on {d:,} columns, {name} with K = {k} has {size:,} parameters, and the "
            f"limit is {MOST_PARAMETERS:,}. Pass reduce= for fewer columns, ask for simpler models or fewer "
            'components, or use method="map".'
        )


def check_memory(specs: Sequence[ModelSpec], source: Source) -> None:
    """Unlike EM, a prior fits every model and K, however many parameters that takes."""
    d = source.d
    sizes = [spec.k * d * (d if spec.model.kind == "full" else 2) for spec in specs]
    needed = 8 * (_COPIES * sum(sizes) + _COPIES_IN_A_STEP * max(sizes))
    require_memory(needed, source.device, d, 'models="diagonal"')
