"""The keys of a saved result. A cell is one fit: a model with one number of components."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from torchgmm.core.background import Background
from torchgmm.core.fit_result import FitResult
from torchgmm.data.transform import Transform
from torchgmm.data.typed import TypedTransform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.io.archive import Header, Tensors, check_values, nest, unnest
from torchgmm.io.format_1.covariates import read_regression, regression_header, regression_tensors
from torchgmm.io.format_1.items import check_log_probability, read_item_spec
from torchgmm.io.format_1.mixture import (
    POSTERIOR_NAMES,
    check_suffixes,
    classes_header,
    read_classes,
    read_spec,
    spec_header,
)
from torchgmm.io.format_1.preprocessing import check_transform, read_transform, transform_header, transform_tensors
from torchgmm.ranking import RankedFits

Fits = TypeVar("Fits", bound=RankedFits)
Trained = dict[int, tuple[Tensors, Header]]  # a cell's index: its mixture, where that has changed since the fit
_POSTERIOR_KEYS = {name: key for key, name in POSTERIOR_NAMES.items()}


def pack_result(fits: RankedFits, trained: Trained) -> tuple[Tensors, Header]:
    cell_tensors, cell_headers = _pack_cells(fits.cells)
    labels = torch.as_tensor(fits.labels, device="cpu").to(torch.uint8 if len(fits.sizes) <= 256 else torch.int32)
    tensors = nest("cells", cell_tensors) | transform_tensors(fits.transform) | {"labels": labels}
    header: Header = {
        "n": fits.n,
        "method": fits.method,
        "criterion": fits.criterion,
        "equal_weights": bool(fits.equal_weights),
        "left_out": fits.left_out,
        "notes": fits.notes,
        "sizes": fits.sizes,
        "n_rows": fits.n_rows,
        "weight_type": fits.weight_type,
        "cells": cell_headers,
        "preprocessing": transform_header(fits.transform),
        "tensor_labels": isinstance(fits.labels, Tensor),
        **regression_header(fits.winner.regression),
    }
    for index, (mixture_tensors, mixture_header) in trained.items():
        tensors |= nest(f"trained.{index}", mixture_tensors)
        header.setdefault("trained", {})[index] = mixture_header
    return tensors, header


def read_result(cls: type[Fits], tensors: Tensors, header: Header) -> tuple[Fits, Trained]:
    labels, transform = tensors["labels"].long(), read_transform(tensors, header["preprocessing"])
    fits = cls(
        cells=list(_read_cells(unnest("cells", tensors), header, transform)),
        transform=transform,
        n=header["n"],
        method=header["method"],
        criterion=header["criterion"],
        equal_weights=header["equal_weights"],
        left_out=header["left_out"],
        notes=header["notes"],
        labels=labels if header["tensor_labels"] else labels.numpy(),
        sizes=header["sizes"],
        n_rows=header.get("n_rows", sum(header["sizes"])),
        weight_type=header.get("weight_type", "auto"),
    )
    _check(fits)
    trained = header.get("trained", {})
    return fits, {int(index): (unnest(f"trained.{index}", tensors), trained[index]) for index in trained}


def _parameter_tensors(p: Parameters) -> dict[str, Tensor | None]:
    return {"weight": p.weight, "mean": p.mean, "variance": p.variance, "axes": p.axes, "noise": p.noise, "dof": p.dof}


def _read_parameters(arrays: Tensors, k: int) -> Parameters:
    return Parameters(
        weight=arrays["weight"],
        mean=arrays["mean"],
        variance=arrays["variance"],
        axes=arrays["axes"].expand(k, -1, -1) if "axes" in arrays else None,
        noise=arrays.get("noise"),
        dof=arrays.get("dof"),
    )


def _read_background(arrays: Tensors) -> Background | None:
    return Background(arrays["share"], arrays["low"], arrays["high"]) if arrays else None


def _read_logs(arrays: Tensors, shared: Transform) -> Transform | None:
    """A +log cell's own coordinates, on the result's columns."""
    if not arrays:
        return None
    return replace(shared, centre=arrays["centre"], scale=arrays["scale"], log_floor=arrays["log_floor"])


def _cell_arrays(cell: FitResult) -> Tensors:
    arrays = {"history": torch.tensor(cell.history, dtype=torch.float64, device="cpu")}
    arrays |= nest("guide", {_POSTERIOR_KEYS[name]: tensor for name, tensor in cell.guide.items()})
    arrays |= regression_tensors(cell.regression)
    if (p := cell.parameters) is None:
        return arrays
    arrays |= nest("items", {"log_probability": cell.log_probability})
    if (noise := cell.background) is not None:
        arrays |= nest("background", {"share": noise.share, "low": noise.low, "high": noise.high})
    if (own := cell.transform) is not None:
        arrays |= nest("preprocessing", {"centre": own.centre, "scale": own.scale, "log_floor": own.log_floor})
    copies = {"I": 0, "E": 1, "V": cell.spec.k}[cell.spec.model.orientation]  # shared axes are stored once
    axes = p.axes[:copies, :, : max(cell.spec.dims, default=None)] if copies and p.axes is not None else None
    return arrays | nest("parameters", _parameter_tensors(p) | {"axes": axes})


def _pack_cells(cells: Sequence[FitResult]) -> tuple[Tensors, list[Header]]:
    """Each array of all cells end to end in one tensor, which is far quicker to write than a tensor apiece."""
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    headers = []
    for cell in cells:
        arrays = _cell_arrays(cell)
        for key, array in arrays.items():
            pieces[key].append(array.flatten().cpu())
        headers.append(
            {
                **spec_header(cell.spec),
                "status": cell.status,
                "n_iter": int(cell.n_iter),
                "trusted": cell.trusted,
                **({"floor": cell.floor} if cell.floor else {}),
                **({} if cell.classes is None else {"classes": classes_header(cell.classes)}),
                **({"n_starts": cell.n_starts, "n_best_starts": cell.n_best_starts} if cell.n_starts else {}),
                "shapes": {key: list(array.shape) for key, array in arrays.items()},
            }
        )
    scalars = {
        "log_likelihood": [cell.log_likelihood for cell in cells],
        "entropy": [cell.entropy for cell in cells],
        "elbo": [cell.elbo for cell in cells],
        "elbo_se": [cell.elbo_se for cell in cells],
    }
    tensors = {key: torch.tensor(values, dtype=torch.float64, device="cpu") for key, values in scalars.items()}
    return tensors | {key: torch.cat(parts) for key, parts in pieces.items()}, headers


def _read_cells(tensors: Mapping[str, Tensor], whole: Header, transform: Transform) -> Iterator[FitResult]:
    headers = whole["cells"]
    scalars = {key: tensors[key].tolist() for key in ("log_likelihood", "entropy", "elbo", "elbo_se")}
    pieces = {
        key: iter(tensor.split([math.prod(h["shapes"][key]) for h in headers if key in h["shapes"]]))
        for key, tensor in tensors.items()
        if key not in scalars
    }
    for header, log_likelihood, entropy, elbo, elbo_se in zip(headers, *scalars.values(), strict=True):
        arrays = {key: next(pieces[key]).view(shape) for key, shape in header["shapes"].items()}
        spec = read_item_spec(header, transform) if isinstance(transform, TypedTransform) else read_spec(header)
        parameters = unnest("parameters", arrays)
        yield FitResult(
            spec=spec,
            status=header["status"],
            parameters=_read_parameters(parameters, spec.k) if parameters else None,
            log_likelihood=log_likelihood,
            entropy=entropy,
            n_iter=header["n_iter"],
            history=arrays["history"].numpy(),
            trusted=header["trusted"],
            floor=header.get("floor", ""),
            classes=read_classes(header.get("classes")),
            n_starts=header.get("n_starts", 0),
            n_best_starts=header.get("n_best_starts", 0),
            elbo=elbo,
            elbo_se=elbo_se,
            guide={POSTERIOR_NAMES[key]: tensor for key, tensor in unnest("guide", arrays).items()},
            background=_read_background(unnest("background", arrays)),
            transform=_read_logs(unnest("preprocessing", arrays), transform),
            log_probability=arrays.get("items.log_probability"),
            regression=read_regression(arrays, whole, spec.k),
        )


def _check(fits: RankedFits) -> None:
    """Refuse values that no fit gives, which would choose another winner or mislabel rows without a word."""
    check_transform(fits.transform)
    for cell in fits.cells:
        _check_cell(cell, cell.transform or fits.transform)
    if not 0 < fits.n < math.inf or fits.winner.parameters is None:
        raise ValueError(f"it has no fit to a positive number of rows (n is {fits.n})")
    k, labels = fits.winner.spec.k, torch.as_tensor(fits.labels)
    if len(fits.sizes) != k or not ((labels >= 0) & (labels < k)).all():
        raise ValueError(f"its labels or sizes are not those of the winner's {k} clusters")


def _check_cell(cell: FitResult, transform: Transform) -> None:
    if (p := cell.parameters) is None:
        return
    name, k = f"{cell.spec.model.name} with K = {cell.spec.k}", cell.spec.k
    if not math.isfinite(cell.log_likelihood + cell.entropy + (cell.elbo if cell.guide else 0.0)):
        raise ValueError(f"{name} has a fit, and a log-likelihood, entropy or ELBO that is not finite")
    tensors = nest(name, _parameter_tensors(p))
    check_log_probability(cell.log_probability, cell.spec)
    if p.mean.shape != (k, transform.continuous.d) or any(len(tensor) != k for tensor in tensors.values()):
        raise ValueError(f"{name} has parameters of another shape")
    check_values(tensors, positive=[f"{name}.{key}" for key in ("weight", "variance", "noise")])
    check_suffixes(cell.spec.model, transform, p.dof, cell.background)
    if cell.transform is not None:
        check_transform(cell.transform)
