"""Starts from a Gaussian mixture that the caller gives."""

from collections.abc import Sequence

import numpy as np
import torch

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import orthonormal, random_probes
from torchgmm.core.models import MODELS, ModelSpec
from torchgmm.core.tensors import all_alike
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, shared_starts
from torchgmm.em.e_step import e_step
from torchgmm.families.base import Family
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.choice import Route
from torchgmm.families.gaussian.sub_batches import shortcuts
from torchgmm.families.gaussian.subspace_step import factor_spectrum
from torchgmm.mixing.base import Mixing


def with_probes(p: Parameters, width: int, towards: torch.Tensor | None = None) -> Parameters:
    """The same Gaussians, carrying `width` axes; the spare ones lean `towards` a factor, or are random."""
    assert p.axes is not None
    q = p.variance.shape[1]
    if towards is None:
        towards = random_probes(p.mean, width)
    own = p.axes[..., :q]
    spare = factor_spectrum(towards - own @ (own.mT @ towards))[1][..., : width - q]
    return p._replace(axes=orthonormal(torch.cat([own, spare], 2)))


def _without_axes(p: Parameters) -> Parameters:
    """The same Gaussians as diagonal ones, if that is what they are."""
    if p.axes is None or p.axes.count_nonzero() > p.variance.numel():
        return p
    return p._replace(variance=(p.axes.square() / p.variance[:, None]).sum(2).reciprocal_(), axes=None)


def _shortcut(source: Source, specs: Sequence[ModelSpec], p: Parameters) -> Route | None:
    """One that suits all the specs, and `p` too."""
    [(_, route), *others] = shortcuts(
        source, Layout(specs, source.device), np.ones(len(specs), bool), p.axes is not None
    )
    if route is None or others:
        return None
    alike = [p.variance.T] if route == Route.SPHERICAL else [p.variance, p.axes]
    return route if all(map(all_alike, alike)) else None


def from_mixture(
    source: Source, specs: Sequence[ModelSpec], p: Parameters, hard: bool, family: Family, mixing: Mixing
) -> FitBatch:
    """One E-step with `p`, which is in the source's coordinates and holds the kind of axes that the specs need.

    If its weights leave a share to noise, `mixing` has that noise.
    """
    k, dtype = len(p.weight), torch.float64 if hard else source.dtype
    if all(spec.model.kind == "diagonal" for spec in specs):
        p = _without_axes(p)
    layout = Layout([ModelSpec(MODELS["VVV"], k)], source.device)
    request = EStepInput(layout, p, dtype, hard=hard, shortcut=_shortcut(source, specs, p), mixing=mixing)
    [result] = e_step(source, family, [request])
    starts = shared_starts(specs, result.statistics, [k])
    if result.unassigned is not None:
        starts.records["noise_odds"] = float(result.unassigned / result.statistics.n_k.sum())
    return starts
