"""Starts that the caller gives: labels, or a fitted mixture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import identity
from torchgmm.core.models import MODELS, Model, ModelSpec, SubspaceModel
from torchgmm.core.tensors import each
from torchgmm.data.labels import label_codes
from torchgmm.data.source import Source
from torchgmm.data.typed import TypedTransform, continuous_part
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch, shared_starts
from torchgmm.em.e_step import e_step
from torchgmm.families.discrete.family import Profiles
from torchgmm.families.discrete.models import TRAIT
from torchgmm.families.discrete.product import AnyParameters, from_parts
from torchgmm.families.gaussian.dims import Dims
from torchgmm.families.gaussian.given import from_mixture, with_probes
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.families.student.density import FIRST_DOF
from torchgmm.mixing.base import Mixing
from torchgmm.mixing.noise import WithNoise
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.search.options import Options
from torchgmm.search.starts import INITS, from_partitions


class GivenStart:
    """Makes the start of any specs with its number of components, `k`."""

    def __init__(self, init: Any, x: Any, source: Source) -> None:
        self.x = x
        self.mixture = init if isinstance(init, GaussianMixture | MixedTypeMixture) else None
        self.classes = None if self.mixture is None else self.mixture.classes
        if self.mixture is None:
            if not hasattr(init, "__len__"):
                raise ValueError(
                    f"init cannot be a {type(init).__name__}. Give one of {', '.join(map(repr, INITS))}, "
                    "a label for each row, or a fitted mixture. For any other mixture, pass its predict(x)."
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

    def log_columns(self, source: Source) -> Tensor | None:
        """(d,) the fitted columns that a +log mixture takes logs of, which +log models then try first."""
        gaussian = self.mixture.continuous if isinstance(self.mixture, MixedTypeMixture) else self.mixture
        if gaussian is None or (own := gaussian.transform.to(source.device)).log_floor is None:
            return None
        return torch.isin(source.transform.columns.to(source.device), own.columns[own.log_columns])

    def __call__(self, source: Source, specs: Sequence[ModelSpec], options: Options) -> FitBatch:
        mixture = self.mixture
        if isinstance(mixture, MixedTypeMixture):
            return self._with_items(source, mixture, specs, options)
        if mixture is None or (p := self._converted(source, mixture, specs)) is None:
            return self._from_partition(source, specs, options)
        mixing = Mixing()
        if specs[0].model.noise and (noise := mixture.working_background()) is not None:
            p = p._replace(weight=p.weight * (1 - noise.share.detach().to(source.device)))
            mixing = WithNoise.around(source, options.equal_weights)
        starts = from_mixture(source, specs, p, options.hard, options.family, mixing)
        # EVE and VVE cannot be rebuilt from statistics alone.
        rescaled = mixture.transform.standardized or source.transform.standardized
        if not rescaled and starts.layout.specs == [mixture.fit_spec]:
            starts.parameters = p
        return starts

    def _from_partition(self, source: Source, specs: Sequence[ModelSpec], options: Options) -> FitBatch:
        starts = from_partitions(source, options.family, specs, self.partition(source)[None], [self.k])
        source.check_order()
        return starts

    def _with_items(
        self, source: Source, mixture: MixedTypeMixture, specs: Sequence[ModelSpec], options: Options
    ) -> FitBatch:
        """One E-step with the mixture, if the table has just its columns and levels."""
        p: AnyParameters | None = None
        old, new, levels = mixture.transform, source.transform, mixture.log_probability.to(source.device)
        if isinstance(new, TypedTransform) and new.items.listed == old.items.listed and new.types == old.types:
            if mixture.continuous is None:
                p = None if mixture.model == TRAIT else Profiles(mixture.weight.to(source.device), levels)
            elif own := self._converted(continuous_part(source), mixture.continuous, specs):
                p = from_parts(own, levels)
        if p is None or (old.names and new.names and old.names != new.names):
            return self._from_partition(source, specs, options)
        layout = Layout([ModelSpec(MODELS["VVV"], self.k)], source.device)
        [result] = e_step(source, options.family, [EStepInput(layout, p, hard=options.hard)])
        return shared_starts(specs, result.statistics, [self.k])

    def partition(self, source: Source) -> Tensor:
        """Each row's component at the start."""
        if self.mixture is None:
            return self.codes
        if source.streamed:
            raise ValueError(
                "The mixture given as init has other columns, levels or kinds of covariance than these models, "
                "and a stream cannot be relabelled. Fit the same kind of model with the same options, or drop init."
            )
        return torch.as_tensor(self.mixture.predict(self.x), device=source.device)

    def _converted(self, source: Source, mixture: GaussianMixture, specs: Sequence[ModelSpec]) -> Parameters | None:
        """The mixture in the source's coordinates, where those can express it."""
        device = source.device
        old, new = mixture.transform.to(device), source.transform.to(device)
        p = each(lambda field: field.detach().to(device, torch.float64), mixture.working_parameters())
        if old.projection is not None or new.projection is not None or not torch.equal(old.columns, new.columns):
            return None
        if old.names and new.names and old.names != new.names:
            return None
        if not torch.equal(old.log_columns, new.log_columns):
            return None
        model = specs[0].model
        first_dof = torch.full_like(p.weight, FIRST_DOF)
        p = p._replace(dof=(first_dof if p.dof is None else p.dof) if model.student else None)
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
