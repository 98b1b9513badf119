"""The distribution of a view's coordinates. It is a mixture of the same kind, so the module's formulas score it."""

import math
from dataclasses import replace

import numpy as np
import torch

from torchgmm.core.background import Background
from torchgmm.core.linalg import triangular_axes
from torchgmm.data.transform import Transform
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn.measures import Measures
from torchgmm.plot.view import View


def radius(view: View, share: float) -> float:
    """The Mahalanobis distance within which that share of a component lies, on two coordinates."""
    squared = -2 * math.log1p(-share)
    return math.sqrt(squared if view.dof == math.inf else view.dof * math.expm1(squared / view.dof))


def _measures(view: View) -> Measures:
    weight, mean = torch.from_numpy(view.weights), torch.from_numpy(view.means)
    axes, variance = triangular_axes(torch.from_numpy(view.covariances))
    dof = None if view.dof == math.inf else torch.full_like(weight, view.dof)
    box = view.noise_box
    noise = None if box is None else Background(weight.new_tensor(view.noise_weight), *torch.from_numpy(box))
    transform = replace(Transform.identity(len(view.names)), log_floor=torch.from_numpy(view.logged.astype(float)))
    return Measures(Parameters(weight, mean, variance, axes, dof=dof), noise, transform, torch.float64, None)


def _stretch(view: View, places: np.ndarray) -> np.ndarray:
    """Along a log axis, a density is that of the logs, so that areas on the page are probabilities."""
    return places[:, view.log_axes].prod(1)


def component_densities(view: View, places: np.ndarray) -> np.ndarray:
    """(K, m) each component's part of the whole density at `places` (m, q)."""
    densities = _measures(view).logits(torch.from_numpy(places)).T.exp().numpy()
    return densities * _stretch(view, places) * (1 - view.noise_weight)


def whole_density(view: View, places: np.ndarray) -> np.ndarray:
    """(m,) the same for all components, and for any noise within its box."""
    clusters = component_densities(view, places).sum(0)
    if view.noise_box is None:
        return clusters
    low, high = view.unlogged(view.noise_box)
    inside = ((places >= low) & (places <= high)).all(1)
    whole = _measures(view).log_prob(torch.from_numpy(places)).exp().numpy() * _stretch(view, places)
    return np.where(inside, whole, clusters)
