"""Dividing a batch, so that simple models do not pay for the d × d matrices or the E-step of the others."""

from dataclasses import replace

import numpy as np
import torch

from torchgmm.core import hardware
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import identity
from torchgmm.core.models import FactorModel
from torchgmm.data.holes import slowdown
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import SubBatch
from torchgmm.families.gaussian.missing.accumulators import is_irregular
from torchgmm.families.gaussian.routes.choice import Route


def without_matrices(fits: FitBatch) -> FitBatch:
    """Diagonal models with only the diagonals of their scatters, and no axes."""
    s, p = fits.statistics, fits.parameters
    statistics = s._replace(scatter=s.scatter.diagonal(dim1=1, dim2=2).contiguous())
    return replace(fits, statistics=statistics, parameters=None if p is None else p._replace(axes=None))


def with_matrices(fits: FitBatch) -> FitBatch:
    """The inverse of `without_matrices`."""
    s, p = fits.statistics, fits.parameters
    if s.scatter.ndim == 3:
        return fits
    scatter = torch.diag_embed(s.scatter)
    parameters = None if p is None else p._replace(axes=identity(scatter).expand_as(scatter))
    return replace(fits, statistics=s._replace(scatter=scatter), parameters=parameters)


def shortcuts(source: Source, layout: Layout, among: np.ndarray, full: bool) -> list[tuple[np.ndarray, Route | None]]:
    """Masks of the fits `among` a layout that gain from the spherical route, from the linear one, and from neither."""
    work = source.n_rows * source.d * (source.d if full else 2)
    found: list[tuple[np.ndarray, Route | None]] = []
    if source.d > 3 and not is_irregular(source) and layout.sizes[among].sum() * work > hardware.SHORTCUT_FROM:
        able = {} if full else {Route.SPHERICAL: layout.where(lambda model: model.shape == "I")}
        if source.resident or not source.streamed:  # it counts on the same rows in every E-step
            able[Route.LINEAR] = layout.where(lambda model: not model.varies and model.kind != "subspace")
        # Both leave out terms that t densities, noise or factors would need.
        plain = layout.where(lambda model: not (model.student or model.noise or isinstance(model, FactorModel)))
        for route, fits in ((route, fits & plain) for route, fits in able.items()):
            if fits[among].all() or layout.sizes[fits & among].sum() * work > hardware.BATCH_OVERHEAD:
                found.append((fits & among, route))
                among = among & ~fits
    return [(fits, route) for fits, route in [*found, (among, None)] if fits.any()]


def sub_batches(source: Source, fits: FitBatch) -> list[SubBatch]:
    """Each is sorted by K. Diagonal models go apart if what that saves outweighs another batch's bookkeeping."""
    layout, matrices = fits.layout, fits.statistics.scatter.ndim == 3
    diagonal = layout.where(lambda model: model.kind == "diagonal")
    saving = layout.sizes[diagonal].sum() * (source.n_rows * slowdown(source) + 200 * source.d) * source.d**2
    diagonal &= diagonal.all() or saving > hardware.BATCH_OVERHEAD or source.d > 12
    steady = fits.statistics.trace is None  # a subspace model's scatter is known along axes that turn at each step
    order, found = layout.sizes.argsort(kind="stable"), []
    for among, full in (diagonal, False), (~diagonal, True):
        for chosen, route in shortcuts(source, layout, among, full):
            part = fits.select(places := order[chosen[order]])
            if route == Route.LINEAR and fits.weights is not None:  # each fit would need moments of its own
                route = None
            found.append(SubBatch(places, without_matrices(part) if matrices and not full else part, route, steady))
    return found
