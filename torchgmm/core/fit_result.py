"""One fitted (model, K) cell of a table, and a table's cells as the contents of a file."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.criteria import penalty
from torchgmm.core.models import ModelSpec, get_model
from torchgmm.core.tensors import each
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io.archive import Header, Tensors, check_values, nest, unnest

REGULARIZED = "regularized"  # the status that a table shows for a floored fit
_FIGURES = ("log_likelihood", "entropy", "elbo", "elbo_se")


@dataclass
class FitResult:
    """Likelihoods are in the input's units. A cell with no fit has no parameters, and `status` says why."""

    spec: ModelSpec
    status: str
    parameters: Parameters | None = None  # in working coordinates
    log_likelihood: float = math.nan
    entropy: float = math.nan  # -Σ log of each row's largest posterior probability
    n_iter: int = 0
    history: np.ndarray = field(default_factory=lambda: np.empty(0))
    trusted: bool = True  # False where too few rows let the likelihood reward noise: such a cell cannot win
    handicap: float = 0.0  # the nats that it would have to make up to be trusted; not saved
    floor: str = ""  # why the fit is regularised, if it is
    elbo: float = math.nan
    elbo_se: float = math.nan
    guide: Tensors = field(default_factory=dict)  # after VI, what a Posterior is made of

    def score(self, criterion: str, n: float, d: int, equal_weights: bool) -> float:
        """The criterion in nats; higher is better. It allows for the handicap."""
        fit = self.log_likelihood - self.handicap - (self.entropy if criterion == "icl" else 0.0)
        return fit - penalty(criterion, self.spec.n_parameters(d, equal_weights), n)

    def check(self, d: int) -> None:
        """Refuse a loaded cell that no fit to d columns could have made."""
        name, p = f"{self.spec.model.name} with K = {self.spec.k}", self.parameters
        if p is None:
            return
        if not math.isfinite(self.log_likelihood + self.entropy + (self.elbo if self.guide else 0.0)):
            raise ValueError(f"{name} has a fit, and a log-likelihood, entropy or ELBO that is not finite")
        if p.mean.shape != (self.spec.k, d) or any(len(field) != self.spec.k for field in p if field is not None):
            raise ValueError(f"{name} has parameters of another shape")
        fields = nest(name, p._asdict())
        check_values(fields, [f"{name}.{part}" for part in ("weight", "variance", "noise")])

    def to(self, device: torch.device) -> "FitResult":
        p = self.parameters and each(lambda values: values.to(device), self.parameters)
        return replace(self, parameters=p, guide={name: values.to(device) for name, values in self.guide.items()})


def _arrays(cell: FitResult) -> Tensors:
    arrays = {"history": torch.tensor(cell.history, dtype=torch.float64, device="cpu"), **nest("guide", cell.guide)}
    if (p := cell.parameters) is None:
        return arrays
    copies = {"I": 0, "E": 1, "V": cell.spec.k}[cell.spec.model.orientation]
    axes = p.axes[:copies, :, : max(cell.spec.dims, default=None)] if copies and p.axes is not None else None
    return arrays | nest("parameters", p._replace(axes=axes)._asdict())


def pack_cells(cells: Sequence[FitResult]) -> tuple[Tensors, list[Header]]:
    """Each field of all cells end to end in one tensor, which is far quicker to write than a tensor apiece."""
    fields: dict[str, list[Tensor]] = defaultdict(list)
    headers = []
    for cell in cells:
        arrays = _arrays(cell) | {
            name: torch.tensor(getattr(cell, name), dtype=torch.float64, device="cpu") for name in _FIGURES
        }
        for name, array in arrays.items():
            fields[name].append(array.flatten().cpu())
        headers.append(
            {
                "model": cell.spec.model.name,
                "n_components": int(cell.spec.k),
                "dims": [int(size) for size in cell.spec.dims],
                "status": cell.status,
                "n_iter": int(cell.n_iter),
                "trusted": cell.trusted,
                **({"floor": cell.floor} if cell.floor else {}),
                "shapes": {name: list(array.shape) for name, array in arrays.items() if name not in _FIGURES},
            }
        )
    return {name: torch.cat(parts) for name, parts in fields.items()}, headers


def unpack_cells(tensors: Mapping[str, Tensor], headers: Sequence[Header]) -> list[FitResult]:
    pieces = {
        name: iter(tensor.split([math.prod(h["shapes"][name]) for h in headers if name in h["shapes"]]))
        for name, tensor in tensors.items()
        if name not in _FIGURES
    }
    figures = zip(*(tensors[name].tolist() for name in _FIGURES), strict=True)
    cells = []
    for header, values in zip(headers, figures, strict=True):
        fit = ModelSpec(get_model(header["model"]), header["n_components"], tuple(header["dims"]))
        arrays = {name: next(pieces[name]).view(shape) for name, shape in header["shapes"].items()}
        cell = FitResult(fit, header["status"], trusted=header["trusted"], **dict(zip(_FIGURES, values, strict=True)))
        cell.n_iter, cell.history, cell.guide = header["n_iter"], arrays["history"].numpy(), unnest("guide", arrays)
        cell.floor = header.get("floor", "")
        if fields := unnest("parameters", arrays):
            p = Parameters(**fields)
            cell.parameters = p if p.axes is None else p._replace(axes=p.axes.expand(fit.k, -1, -1))
        cells.append(cell)
    return cells
