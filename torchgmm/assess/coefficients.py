"""Standard errors of a one-step regression on covariates, from the information of the whole model.

The coefficients' block of the inverse information is the inverse curvature of their profile likelihood. So they are
held a little to each side of their estimates while EM refits all else, in one batch, and the gradients there give that
curvature. This serves every family, whatever constraints, floors or probabilities of zero its parameters have.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.trainable import Mixture, copies, refitted
from torchgmm.core.logit import FLAT, information
from torchgmm.data.source import Source
from torchgmm.em.accumulator import EStepInput
from torchgmm.em.batch import FitBatch
from torchgmm.em.e_step import e_step
from torchgmm.em.loop import Settings
from torchgmm.mixing.covariates import Slopes, WithCovariates

TOLERANCE = 1e-7  # nats. A step of _STEP costs at most 0.02
_STEP = 0.2  # in the standard errors that known clusters would give; and at most this many log odds


def _profile_curvature(source: Source, fit: FitBatch, at: Tensor, steps: np.ndarray, settings: Settings) -> np.ndarray:
    """(S, S) along the `steps` (S, all coefficients but cluster 0's) from the coefficients `at` (K, 1 + q)."""
    held = settings.mixing
    assert isinstance(held, WithCovariates)
    moves = torch.from_numpy(np.pad(np.r_[steps, -steps], ((0, 0), (at.shape[1], 0)))).to(at)
    slopes = Slopes(*[(at.flatten() + moves).view(-1, at.shape[1])] * 3)
    fits = refitted(source, replace(fit.select(np.zeros(len(moves), int)), mixing=slopes), settings)
    e_step(
        source, settings.family, [EStepInput(fits.layout, fits.parameters, mixing=(mixing := held.at(source, fits)))]
    )
    above, below = mixing.gradient.reshape(2, len(steps), -1)[..., at.shape[1] :].cpu().numpy()
    curvature = (below - above) @ steps.T / 2
    return (curvature + curvature.T) / 2


@torch.inference_mode()
def coefficient_errors(gmm: Mixture, source: Source, settings: Settings) -> Tensor | None:
    """`Regression.errors` for the mixture that these settings fitted to the source; None if it has no optimum."""
    mixing = settings.mixing
    assert isinstance(mixing, WithCovariates)
    fit = refitted(source, copies(gmm, source, mixing, 1), settings)
    if not fit.usable.all():
        return None
    at = mixing.coefficients(fit.parameters.weight, fit.mixing.current)
    prior, z = (at @ mixing.z).softmax(0)[1:].T.cpu().numpy(), mixing.z.T.cpu().numpy()

    # Along the axes of the information that known clusters would give, the profile's is a share of it.
    known, axes = np.linalg.eigh(information(prior, z, source.row_weights().cpu().numpy()))
    flat = known < FLAT**-2
    spreads = axes * FLAT  # the covariance is the sum of their outer products
    if not flat.all():
        steps = (axes[:, ~flat] * _STEP / np.maximum(known[~flat], 1) ** 0.5).T
        curvature = _profile_curvature(source, fit, at, steps, replace(settings, mixing=replace(mixing, held=True)))
        if not np.isfinite(curvature).all():
            return None
        values, turned = np.linalg.eigh(curvature)
        spreads[:, ~flat] = steps.T @ turned / values.clip(least := (_STEP / FLAT) ** 2) ** 0.5
        flat[~flat] = values < least
    in_units = (
        np.pad(spreads.T.reshape(len(flat), -1, at.shape[1]), ((0, 0), (1, 0), (0, 0))) @ mixing.unscale.cpu().numpy()
    )
    squares = np.square(in_units[:, :, None] - in_units[:, None])
    variance = squares[~flat].sum(0)
    return torch.from_numpy(np.where(squares[flat].sum(0) > variance, np.inf, variance**0.5))
