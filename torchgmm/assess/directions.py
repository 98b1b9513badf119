"""The directions along which a mixture's components lie furthest apart."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.fitted import Fitted, as_mixture, parameters_of
from torchgmm.assess.rows import generator, imputed_rows, reader_for, sample_rows
from torchgmm.core.counts import whole_number
from torchgmm.data.arrays import like_input
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn.moments import covariances_along, mixture_mean_and_sd

_PRINCIPAL_AXES = 48  # wide data is projected within the span of the means and about this many principal axes
_SAMPLE_ROWS = 3000  # from which those axes are found


def separating_directions(p: Parameters, rows: Tensor, count: int) -> Tensor:
    """(d, count) Fisher's discriminant directions of the mixture; where those run out, those of most variance."""
    centre, sd = mixture_mean_and_sd(p)
    offsets, z = (p.mean - centre) / sd, (rows - centre) / sd
    principal = z.new_tensor(generator(0).standard_normal((len(sd), _PRINCIPAL_AXES)))
    for _ in range(2):  # power iteration
        principal = z.T @ (z @ principal) / len(z) + 1e-3 * principal
    basis = torch.linalg.qr(torch.cat([offsets.T, principal], 1))[0]
    between = (offsets @ basis).T * p.weight @ (offsets @ basis)
    within = torch.tensordot(p.weight, covariances_along(p, basis / sd[:, None]), 1)
    within = within if p.dof is None else within * p.dof[0] / (p.dof[0] - 2)
    variance, axes = torch.linalg.eigh(between + within)
    whitening = axes / variance.clamp_min(1e-12).sqrt()
    # Between-component over total variance. The small second term orders the directions that separate nothing.
    separation = whitening.T @ between @ whitening + torch.diag(1e-6 * variance / variance[-1])
    directions = basis @ whitening @ torch.linalg.eigh(separation)[1].flip(1)[:, :count]
    return directions * directions.take_along_dim(directions.abs().argmax(0)[None], 0).sign() / sd[:, None]


class Directions(NamedTuple):
    """q discriminant directions, best first. Along each, the mixture as a whole has mean 0 and variance 1.

    Attributes:
        scores: (n, q) the rows along them: a tensor if the rows were one, and otherwise an array.
        loadings: A DataFrame of the mixture's `columns` by the directions, in the data's units. Scores are
            `(x - centre) @ loadings`, with logs of any `log_columns`.
        centre: (columns,) the mixture's mean.
        separation: (q,) the share of each direction's variance that lies between the components.
    """

    scores: Any
    loadings: Any
    centre: np.ndarray
    separation: np.ndarray


@torch.no_grad()
def discriminant_directions(gmm: Fitted, x: Any, n_directions: int | None = None) -> Directions:
    """Fisher's discriminant directions of a mixture, which are the axes that the plots project on.

    Args:
        gmm: A mixture, or a result of `fit_select`.
        x: Rows (n, n_features). A missing cell is taken at its conditional mean. In more than about 50 columns, the
            directions are sought among the components' means and these rows' leading principal axes.
        n_directions: How many. The default is K - 1, which is all that can separate K means; further ones are those
            of most variance.

    Returns:
        The `scores`, the `loadings`, their `centre`, and each direction's `separation`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> x, y = load_iris(return_X_y=True)
        >>> found = discriminant_directions(torchgmm.fit_select(x, models="EEE", labels=y), x)
        >>> found.scores.shape, found.loadings.shape, found.separation.round(2).tolist()
        ((150, 2), (4, 2), [0.97, 0.22])
    """
    import pandas as pd

    gmm = as_mixture(gmm)
    p, transform = parameters_of(gmm), gmm.transform
    most = min(transform.d, gmm.n_components + _PRINCIPAL_AXES)
    count = min(max(gmm.n_components - 1, 1), most) if n_directions is None else n_directions
    if whole_number("n_directions", count, 1) > most:
        raise ValueError(f"n_directions={count} is more than the {most} that this mixture has. Ask for fewer.")
    axes = separating_directions(p, imputed_rows(gmm, sample_rows(gmm, x, _SAMPLE_ROWS).rows), count)
    centre = p.weight @ p.mean
    between = p.weight @ ((p.mean - centre) @ axes).square()
    blocks = reader_for(gmm, x, None).blocks(centre.device)
    scores = torch.cat([(imputed_rows(gmm, rows.double()) - centre) @ axes for rows, _ in blocks])
    if transform.projection is not None:
        axes, centre = transform.projection @ axes, transform.projection @ centre
    names = [f"direction {axis + 1}" for axis in range(count)]
    loadings = pd.DataFrame((axes / transform.scale[:, None]).numpy(force=True), gmm.columns, names)
    centre = transform.centre + centre * transform.scale
    return Directions(like_input(scores, x), loadings, centre.numpy(force=True), between.numpy(force=True))
