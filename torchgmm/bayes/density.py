"""The prior's log density. See docs/priors.md for the formulas.

Its base measure is uniform in log-ratios of weights, log variances, rotations (Haar measure), and the log odds of ν and
of noise. So it is a function of the mixture alone, and the mode does not depend on the coordinates used to find it.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchgmm.bayes.parameterisation import Parameterisation, Point
from torchgmm.bayes.prior import Prior
from torchgmm.core.layout import Layout
from torchgmm.core.linalg import spectrum


def _own_volume(layout: Layout) -> Tensor:
    return layout.mask(lambda model: model.volume == "V")[:, 0]


def log_prior(
    prior: Prior, scale: Tensor, correlated: Tensor | None, parameterisation: Parameterisation, point: Point
) -> Tensor:
    """(F,) for F fits, where `scale` is the diagonal of S. It is invariant to the order of components and of axes."""
    layout, k = parameterisation.layout, parameterisation.k
    density = _gaussians(prior, scale, correlated, parameterisation, point) if parameterisation.d else 0 * k
    if not parameterisation.equal_weights:
        density = density + prior.concentration * layout.total(point.log_weight)
        density = density + (prior.concentration * k).lgamma() - k * math.lgamma(prior.concentration)
        if point.noise_log_odds is not None:  # the Dirichlet is for the clusters' shares of what the noise leaves
            density = density - prior.concentration * k * logsigmoid(-point.noise_log_odds)
    for log_odds in point.tail_log_odds, point.noise_log_odds:
        if log_odds is not None:  # 1/ν and the noise's share are uniform on their ranges
            density = density + logsigmoid(log_odds) + logsigmoid(-log_odds)
    if parameterisation.levels and point.log_probability is not None:
        density = density + parameterisation.levels.log_prior(prior.level_concentration, point.log_probability)
    return density


def _gaussians(
    prior: Prior, scale: Tensor, correlated: Tensor | None, parameterisation: Parameterisation, point: Point
) -> Tensor:
    layout, d, k = parameterisation.layout, parameterisation.d, parameterisation.k
    along = scale if point.axes is None else (point.axes.square() * scale[:, None]).sum(1)
    trace = (along * (-point.log_variance).exp()).sum(1)  # tr(S Σ⁻¹)
    u = prior.rate / d * trace
    u = u.where(layout.derived(_own_volume), layout.spread(layout.total(u) / k))
    variance = prior.mean_sd**2 * parameterisation.mean_scale
    by_component = parameterisation.shares[0] * (u.log() - u) - (point.mean.square() @ (0.5 / variance))
    constant = -0.5 * k * (2 * math.pi * variance).log().sum()
    if parameterisation.axes_form == "rotated":
        return layout.total(by_component) + constant + _shapes_and_axes(prior, scale.log(), parameterisation, point)

    # An inverse Wishart matrix about S, or its diagonal counterpart, scaled to determinant 1.
    rank = d if parameterisation.axes_form == "triangular" else 1
    dof = prior.shape_dof + rank - 1
    log_gamma = rank * (rank - 1) / 4 * math.log(math.pi) + sum(math.lgamma((dof - j) / 2) for j in range(rank))
    shape = -dof * d / 2 * (trace.log() + point.log_variance.mean(1) - scale.log().mean())
    if point.axes is not None and correlated is not None:
        # An equal mixture with one about the correlated S: the diagonal S alone would inflate small eigenvalues.
        along = (correlated @ point.axes * point.axes).sum(1)
        shape = shape.logaddexp(-dof * d / 2 * (along * (-point.log_shape).exp()).sum(1).log()) - math.log(2)
    shape = shape + math.log(d) / 2 + math.lgamma(dof * d / 2) - d / rank * log_gamma
    return layout.total(by_component + parameterisation.shares[1] * shape) + constant


def _shapes_and_axes(prior: Prior, log_scale: Tensor, parameterisation: Parameterisation, point: Point) -> Tensor:
    """For EVE, VVE, EEV and VEV. Log shapes are Normal about a common one, which is as uneven as S may be."""
    assert point.axes is not None
    layout, k = parameterisation.layout, parameterisation.k
    within = torch.special.polygamma(1, k.new_tensor(prior.shape_dof / 2))  # as for the diagonal models
    copies = layout.total(parameterisation.shares[1])
    between = within + copies * (within + log_scale.var(correction=0))
    log_shape = point.log_shape
    common = layout.total(log_shape) / k[:, None]
    centres = layout.spread(common)
    squares = layout.total((log_shape - centres).square().sum(1)) / within + copies * common.square().sum(1) / between
    normaliser = copies * math.log(2 * math.pi) + (copies - 1) * within.log() + between.log()
    firsts = parameterisation.orientations.offsets[:-1]
    axes = parameterisation.orientations.spread(log_axes_density(point.axes[firsts], centres[firsts], log_scale))
    return layout.total(parameterisation.shares[2] * axes) - (squares + (parameterisation.d - 1) * normaliser) / 2


def log_axes_density(axes: Tensor, log_shape: Tensor, log_scale: Tensor) -> Tensor:
    """The log density, against Haar measure, of the axes D = polar(S^½ U A), where U is a uniform rotation.

    This puts the long axes of the shape A along the columns that vary most. The inverse map is U = polar(Y), with
    Y = S^-½ D A. Its Jacobian is the product over pairs of (q_i + q_j) / (h_i + h_j), where h are the eigenvalues
    of H = (Y'Y)^½ and q those of A⁻¹ H A⁻¹.
    """
    shape = log_shape.exp()
    y = axes * shape[:, None] * (log_scale / -2).exp()[:, None]
    # With eigenvectors held fixed the first derivatives are still exact, and finite at repeated eigenvalues.
    with torch.no_grad():
        vectors = spectrum(y.mT @ y)[1]
    turned = y @ vectors
    gram = turned.mT @ turned
    h = gram.diagonal(dim1=1, dim2=2).sqrt()
    fixed = h.detach()
    inner = (gram + torch.diag_embed(fixed.square())) / (fixed[:, :, None] + fixed[:, None])
    basis = vectors / shape[:, :, None]
    product = basis @ inner @ basis.mT
    with torch.no_grad():
        vectors = spectrum(product)[1]
    q = (product @ vectors * vectors).sum(1)
    return ((q[:, :, None] + q[:, None]) / (h[:, :, None] + h[:, None])).log().triu(1).sum((1, 2))
