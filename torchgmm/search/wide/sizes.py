"""Refitting subspace models at the sizes that their own fits call for."""

import numpy as np
import torch

from torchgmm.core.layout import Layout
from torchgmm.core.linalg import random_probes
from torchgmm.core.tensors import take
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.families.gaussian.dims import choose_dims, probe_width
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.families.gaussian.routes.accumulator import EStepInput
from torchgmm.families.gaussian.starts import subspace_width
from torchgmm.families.gaussian.subspace_step import factor_spectrum
from torchgmm.search.candidates import Candidates

_ROUNDS = 3
_POWER_STEPS = 3


def with_probes(p: Parameters, width: int, towards: torch.Tensor | None = None) -> Parameters:
    """The same Gaussians, carrying `width` axes; the spare ones lean `towards` a factor, or are random."""
    assert p.axes is not None
    q = p.variance.shape[1]
    if towards is None:
        towards = random_probes(p.mean, width)
    own = p.axes[..., :q]
    spare = factor_spectrum(towards - own @ (own.mT @ towards))[1][..., : width - q]
    return p._replace(axes=torch.linalg.qr(torch.cat([own, spare], 2))[0])


def resized(table: Candidates, rule: str) -> Candidates:
    source = table.source
    for _ in range(_ROUNDS):
        if table.fits is None or not table.fits.usable.any():
            break
        fits = table.fits.select(np.flatnonzero(table.fits.usable))
        layout, factor = fits.layout, None
        assert fits.parameters is not None
        for _ in range(_POWER_STEPS):
            probed = with_probes(fits.parameters, probe_width(source.d), factor)
            s = e_step(source, [EStepInput(layout, probed, table.fastest)])[0].statistics
            assert s is not None
            factor = s.scatter
        assert s is not None
        cells = [
            fit._replace(dims=choose_dims(fit.model, take(s, layout.tensor(layout.members(np.array([f])))), rule))
            for f, fit in enumerate(layout.specs)
        ]
        if cells == layout.specs:
            break
        s = s._replace(scatter=factor_spectrum(s.scatter)[1][..., : subspace_width(cells, source.d)])
        table = Candidates(source, cells, table.options)
        table.run_starts(FitBatch.start(Layout(cells, source.device), s), 0.1)
    return table
