"""The figures that describe each cluster, with their uncertainty from a bootstrap or from a posterior."""

import numpy as np
from torch import Tensor

from torchgmm.assess.fitted import parameters_of
from torchgmm.assess.stability import Stability
from torchgmm.nn import GaussianMixture, moments, units

_POSTERIOR_DRAWS = 1000


def _points(gmm: GaussianMixture) -> dict[str, Tensor]:
    p, noise, transform = parameters_of(gmm), gmm.working_background(), gmm.transform
    found = {"weight": p.weight[:, None], "location": units.means(p, transform)}
    found["variance"] = moments.variances(p, transform)
    if p.dof is not None:
        found["dof"] = p.dof[:1, None]
    if noise is not None:
        found["noise_weight"] = noise.share.view(1, 1)
    return found


def _with_uncertainty(gmm: GaussianMixture, intervals: Stability | bool, level: float) -> dict[str, np.ndarray]:
    if isinstance(intervals, Stability):
        own = intervals.mixture
        if (own.model, own.n_components, own.columns) != (gmm.model, gmm.n_components, gmm.columns):
            raise ValueError("intervals is the bootstrap of another mixture. Pass metrics.stability of this one.")
        table = intervals.summary(level)
    elif intervals is True and gmm.posterior is not None:
        table = gmm.posterior.summary(level, _POSTERIOR_DRAWS).rename(columns={"mean": "estimate", "sd": "se"})
        table = table[(table["parameter"] != "covariance") | (table["column"] == table["other_column"])]
    else:
        raise ValueError('intervals takes what metrics.stability returns, or True for a fit by method="vi".')
    names = table["parameter"].replace({"covariance": "variance", "mean": "" if gmm.log_columns else "location"})
    return {name: rows[["estimate", "se", "lower", "upper"]].to_numpy().T for name, rows in table.groupby(names)}


def estimates(gmm: GaussianMixture, intervals: Stability | bool = False, level: float = 0.95) -> dict[str, np.ndarray]:
    """The estimate, standard error and both ends of the interval along a first axis; NaN for what is not known.

    "weight" is (4, K, 1), and any "dof" and "noise_weight" are (4, 1, 1). "location", "centre" and "variance" are
    (4, K, d). A centre is a location with its log undone, so it is the median there, and elsewhere the mean.
    """
    found = {
        name: np.stack([own := value.numpy(force=True), *[own * np.nan] * 3]) for name, value in _points(gmm).items()
    }
    if intervals is not False:
        figures = _with_uncertainty(gmm, intervals, level)
        found = {name: figures[name].reshape(values.shape) for name, values in found.items()}
    centre = found["centre"] = found["location"].copy()
    if gmm.log_columns:
        logged = gmm.transform.log_columns.cpu().numpy()
        estimate, se, lower, upper = centre[..., logged]
        centre[..., logged] = np.exp(estimate), np.exp(estimate) * se, np.exp(lower), np.exp(upper)
    return found
