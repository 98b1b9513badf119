"""The maximum likelihood fit of any model when every row's group is known."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import FactorModel, ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import Status, shared_starts
from torchgmm.em.loop import Settings, run_em
from torchgmm.families.gaussian.family import Gaussian
from torchgmm.families.gaussian.labelled import fit_labelled, labelled_start
from torchgmm.mixing.base import Mixing
from torchgmm.search.options import Options
from torchgmm.search.variants import fit_variants

_TOLERANCE = 1e-9  # nats


@torch.inference_mode()
def fit_known_groups(
    source: Source, codes: Tensor, spec: ModelSpec, equal_weights: bool, reg_covar: float | None
) -> FitResult:
    """`codes` has each row's group, from 0 to K - 1. Under +noise a row is in that group or else noise."""
    if not (spec.model.suffix or isinstance(spec.model, FactorModel)):
        return FitResult(spec, Status.OK.text, fit_labelled(source, codes, spec, equal_weights, reg_covar))

    def fit(rows: Source, specs: Sequence[ModelSpec], options: Options) -> list[FitResult]:
        family, mixing = options.family, options.mixing
        if spec.model.student:
            starts = shared_starts(specs, family.group_statistics(rows, specs, codes[None], [spec.k]), [spec.k])
            rows.check_order()
        else:
            starts = labelled_start(rows, codes, spec)
        starts.labels = codes[None]
        settings = Settings(family, _TOLERANCE, mixing, floor_share=float(reg_covar != 0))
        fits = run_em(rows, mixing.variations(starts), settings)
        if not (best := fits.select(fits.merit.argmax(0, keepdims=True))).usable[0]:
            return [FitResult(spec, Status.SINGULAR.text)]
        p, background = mixing.separated(family.finished(best.layout, best.parameters))
        return [FitResult(spec, Status.OK.text, p, float(best.merit[0]) + rows.log_offset, background=background)]

    [result] = fit_variants(source, [spec], Options(Gaussian(reg_covar), mixing=Mixing(equal_weights)), fit)
    if result.parameters is None:
        raise ValueError(
            f"Model {spec.model.name} has a singular covariance for these labels. "
            'Use a model with fewer parameters, such as EEE or VVI, or reg_covar="auto".'
        )
    return result
