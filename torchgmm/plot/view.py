"""A mixture and some of its rows in the few coordinates that get drawn."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from torchgmm.assess.directions import separating_directions
from torchgmm.assess.fitted import Fitted, as_mixture, coordinate_names, parameters_of
from torchgmm.assess.rows import imputed_rows, is_noise, sample_rows
from torchgmm.data.arrays import listed
from torchgmm.nn import GaussianMixture, units
from torchgmm.nn.moments import covariances_along, mixture_mean_and_sd

Columns = str | int | Sequence[str | int] | None

MOST_ROWS = 3000
_SKEW = 20.0  # a logged column that reaches this many times its geometric mean gets a log axis


class View(NamedTuple):
    """m rows and K components on q coordinates, which are columns of the data or projections of them."""

    names: list[str]
    points: np.ndarray  # (m, q); NaN where a cell is missing
    posterior: np.ndarray  # (m, K), from all columns
    row_weights: np.ndarray  # (m,) with mean 1
    weights: np.ndarray  # (K,)
    means: np.ndarray  # (K, q); on the log scale where `logged`
    covariances: np.ndarray  # (K, q, q) likewise; for t components, their scale matrices
    groups: list[list[int]]  # the components in each cluster, which is drawn in the style of the first of them
    remark: str  # small print that says whether the rows were sampled or projected
    logged: np.ndarray  # (q,)
    log_axes: np.ndarray  # (q,) those logged coordinates that are too skewed for a linear axis
    dof: float  # inf for Gaussians
    noise: np.ndarray  # (m,) whether each row is likely noise
    noise_weight: float
    noise_box: np.ndarray | None  # (2, q) like `means`; None without noise, and for projections

    def unlogged(self, places: np.ndarray) -> np.ndarray:
        """`places` (..., q), from the scale of `means` to that of `points`."""
        return np.exp(places, out=places.copy(), where=self.logged)

    def as_drawn(self, points: np.ndarray) -> np.ndarray:
        """`points` (..., q) with logs along log axes."""
        return np.log(points, out=points.copy(), where=self.log_axes)

    def only(self, *axes: int) -> "View":
        """Some of the coordinates, by default all, and the rows that have every one of them."""
        chosen = list(axes or range(len(self.names)))
        seen = ~np.isnan(self.points[:, chosen]).any(1)
        return self._replace(
            names=[self.names[axis] for axis in chosen],
            points=self.points[seen][:, chosen],
            posterior=self.posterior[seen],
            row_weights=self.row_weights[seen],
            means=self.means[:, chosen],
            covariances=self.covariances[:, chosen][:, :, chosen],
            logged=self.logged[chosen],
            log_axes=self.log_axes[chosen],
            noise=self.noise[seen],
            noise_box=None if self.noise_box is None else self.noise_box[:, chosen],
        )


def logged_coordinates(gmm: GaussianMixture) -> np.ndarray:
    """(d,) which of the mixture's coordinates are logs."""
    transform = gmm.transform
    return np.zeros(transform.d, bool) if transform.log_floor is None else transform.log_columns.cpu().numpy()


def column_indices(gmm: GaussianMixture, columns: str | int | Sequence[str | int]) -> list[int]:
    """The mixture's coordinates for columns given by name or by their position in the data."""
    names, transform = coordinate_names(gmm), gmm.transform
    positions = transform.columns.tolist() if transform.projection is None else list(range(transform.d))
    wanted: list[Any] = [columns] if isinstance(columns, str | Integral) else list(columns)  # type: ignore[arg-type]
    found = []
    for column in wanted:
        known = positions if isinstance(column, Integral) else names
        if column not in known:
            raise ValueError(f"The mixture does not describe column {column!r}. Choose among {listed(names)}.")
        found.append(known.index(column))
    if not found or len(set(found)) < len(found):
        raise ValueError(f"columns={columns!r} is empty or repeats itself. Name each column once, or leave it out.")
    return found


@torch.no_grad()
def view_of(
    gmm: Fitted, x: Any, columns: Columns, most: int = 2, directions: int = 2, sample_weight: Any = None
) -> View:
    """The columns asked for; by default all, or a projection on `directions` if there are more than `most`."""
    gmm = as_mixture(gmm)
    p, transform, sample = parameters_of(gmm), gmm.transform, sample_rows(gmm, x, MOST_ROWS, 0, sample_weight)
    remarks = [f"{len(sample.rows):,} of {sample.n_rows:,} rows"] if len(sample.rows) < sample.n_rows else []
    if columns is None and transform.d > most:
        working, centre = imputed_rows(gmm, sample.rows), mixture_mean_and_sd(p)[0]
        axes = separating_directions(p, working, directions)
        names = [f"direction {axis + 1}" for axis in range(directions)]
        points, means = (working - centre) @ axes, (p.mean - centre) @ axes
        remarks.append(f"projected from {len(transform.columns)} columns")
        logged, box = np.zeros(directions, bool), None
    else:
        chosen = list(range(transform.d)) if columns is None else column_indices(gmm, columns)
        if len(chosen) > most:
            raise ValueError(f"This plot draws at most {most} columns, and {len(chosen)} were named. Name fewer.")
        unit = units.column_units(transform)
        axes = unit[:, None] * unit.new_tensor(np.arange(len(unit))[:, None] == chosen)
        names = [coordinate_names(gmm)[axis] for axis in chosen]
        reported = p._replace(mean=transform.apply(sample.rows, torch.float64))
        points = units.unlogged(units.means(reported, transform), transform)[:, chosen]
        means, logged, box = units.means(p, transform)[:, chosen], logged_coordinates(gmm)[chosen], gmm.noise_box
        box = None if box is None else box.cpu().double()[:, chosen]
    values, middle = points.numpy(force=True), (p.weight @ means).numpy(force=True)
    # Under +log+t the density grows without bound towards zero, so only a log axis can show it.
    skewed = (values > _SKEW * np.exp(middle * logged)).any(0) | (p.dof is not None)
    return View(
        names,
        values,
        gmm.predict_proba(sample.rows).numpy(force=True),
        np.ones(len(points)) if sample.weight is None else sample.weight / sample.weight.mean(),
        p.weight.numpy(force=True),
        means.numpy(force=True),
        covariances_along(p, axes).numpy(force=True),
        [[component] for component in range(gmm.n_components)],
        ", ".join(remarks),
        logged,
        logged & skewed,
        float(gmm.dof),
        is_noise(gmm, sample.rows),
        float(gmm.noise_weight),
        None if box is None else box.numpy(force=True),
    )
