"""Starts that the caller gives: labels, or a fitted mixture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgmm.core.linalg import identity
from torchgmm.core.models import Model, ModelSpec, SubspaceModel
from torchgmm.core.tensors import each
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.base import Family
from torchgmm.families.gaussian.dims import Dims
from torchgmm.families.gaussian.given import from_mixture, with_probes
from torchgmm.families.gaussian.labelled import label_codes
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.nn import GaussianMixture
from torchgmm.search.starts import INITS, from_partitions


class GivenStart:
    """Makes the start of any specs with its number of components, `k`."""

    def __init__(self, init: Any, x: Any, source: Source, family: Family) -> None:
        self.x, self.source, self.family = x, source, family
        self.mixture = init if isinstance(init, GaussianMixture) else None
        if self.mixture is None:
            if not hasattr(init, "__len__"):
                raise ValueError(
                    f"init cannot be a {type(init).__name__}. Give one of {', '.join(map(repr, INITS))}, "
                    "a label for each row, or a GaussianMixture such as result.best."
                )
            self.codes, classes = label_codes(init, source.local_rows, source.ranks)
            self.k = len(classes)
        else:
            self.k = self.mixture.n_components
            if (width := self.mixture.transform.width) != source.transform.width:
                raise ValueError(
                    f"The mixture given as init takes {width} columns, and the data has {source.transform.width}. "
                    "Start from a mixture fitted to the same columns."
                )

    def components(self, asked: list[int] | None) -> list[int]:
        if asked not in (None, [self.k]):
            raise ValueError(
                f"init has {self.k} components, and n_components asks for {asked}. "
                "Leave n_components out, or give an init with that many."
            )
        return [self.k]

    def dims(self, asked: Dims | None, models: Sequence[Model]) -> Dims | None:
        """Unless others are asked for, a subspace mixture hands on its sizes."""
        subspace = [model for model in models if isinstance(model, SubspaceModel)]
        if asked is not None or not subspace or self.mixture is None or not (own := self.mixture.fit_spec.dims):
            return asked
        return own if all(model.own_dims for model in subspace) else max(own)

    def __call__(self, specs: Sequence[ModelSpec], hard: bool = False) -> FitBatch:
        if self.mixture is None:
            return self._from_labels(specs, self.codes)
        p = self._converted(self.mixture, specs)
        if p is None:
            return self._from_labels(specs, torch.as_tensor(self.mixture.predict(self.x), device=self.source.device))
        starts = from_mixture(self.source, specs, p, hard)
        # EVE and VVE cannot be rebuilt from statistics alone.
        rescaled = self.mixture.transform.standardized or self.source.transform.standardized
        if not rescaled and starts.layout.specs == [self.mixture.fit_spec]:
            starts.parameters = p
        return starts

    def _from_labels(self, specs: Sequence[ModelSpec], codes: Tensor) -> FitBatch:
        if self.source.streamed and self.mixture is not None:
            raise ValueError(
                "The mixture given as init has other columns or another kind of covariance than these models, and a "
                "stream cannot be relabelled. Fit the same kind of model with the same options, or drop init."
            )
        starts = from_partitions(self.source, self.family, specs, codes[None], [self.k])
        self.source.check_order()
        return starts

    def _converted(self, mixture: GaussianMixture, specs: Sequence[ModelSpec]) -> Parameters | None:
        """The mixture in the source's coordinates, where those can express it."""
        device = self.source.device
        old, new = mixture.transform.to(device), self.source.transform.to(device)
        p = each(lambda field: field.detach().to(device, torch.float64), mixture.working_parameters())
        if old.projection is not None or new.projection is not None or not torch.equal(old.columns, new.columns):
            return None
        if old.names and new.names and old.names != new.names:
            return None
        ratio = old.scale / new.scale
        unit = ratio.log().mean().exp()
        p = p._replace(mean=(old.centre - new.centre) / new.scale + p.mean * ratio)
        if width := subspace_width(specs, new.d):
            if p.noise is None or p.variance.shape[1] > width or not torch.allclose(ratio, unit, 1e-9, 0):
                return None
            return with_probes(p._replace(variance=p.variance * unit**2, noise=p.noise * unit**2), width)
        if p.noise is not None:
            return None
        if p.axes is not None:
            return p._replace(variance=p.variance * unit**2, axes=p.axes * (unit / ratio)[:, None])
        dense = any(spec.model.kind == "full" for spec in specs)
        return p._replace(variance=p.variance * ratio**2, axes=identity(ratio).repeat(self.k, 1, 1) if dense else None)
