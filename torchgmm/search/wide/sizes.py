"""Refitting subspace models at the sizes that their own fits call for."""

import numpy as np

from torchgmm.core.layout import Layout
from torchgmm.core.tensors import take
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.families.gaussian.dims import choose_dims, probe_width
from torchgmm.families.gaussian.given import with_probes
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.families.gaussian.subspace_step import factor_spectrum
from torchgmm.search.candidates import Candidates
from torchgmm.search.config import ON_A_SAMPLE

_ROUNDS = 3
_POWER_STEPS = 3


def resized(candidates: Candidates, rule: str) -> Candidates:
    """Choose each fit's sizes by `rule` from its own scatters, and refit, until the sizes hold."""
    source = candidates.source
    for _ in range(_ROUNDS):
        if not candidates.fits.usable.any():
            break
        fits = candidates.fits.select(np.flatnonzero(candidates.fits.usable))
        layout, factor = fits.layout, None
        for _ in range(_POWER_STEPS):
            request = EStepInput(layout, with_probes(fits.parameters, probe_width(source.d), factor), candidates.dtype)
            s = e_step(source, candidates.options.family, [request._replace(mixing=candidates.options.mixing)])[
                0
            ].statistics
            factor = s.scatter
        specs = [
            spec._replace(dims=choose_dims(spec.model, take(s, layout.tensor(layout.members(np.array([f])))), rule))
            for f, spec in enumerate(layout.specs)
        ]
        if specs == layout.specs:
            break
        s = s._replace(scatter=factor_spectrum(s.scatter)[1][..., : subspace_width(specs, source.d)])
        candidates = Candidates(source, specs, candidates.options)
        candidates.run_starts(FitBatch.start(Layout(specs, source.device), s), ON_A_SAMPLE)
    return candidates
