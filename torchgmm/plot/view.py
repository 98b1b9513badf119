"""A mixture and some of its rows in the few coordinates that get drawn."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.assess.marginals import covariances_along, overall
from torchgmm.assess.rows import as_mixture, completed, coordinate_names, generator, parameters_of, thinned
from torchgmm.data.arrays import listed
from torchgmm.families.gaussian.parameters import Parameters
from torchgmm.nn import GaussianMixture, units

Columns = str | int | Sequence[str | int] | None

MOST_ROWS = 3000
_PROBES = 48  # directions of large variance among which, with the means', a projection is sought


class View(NamedTuple):
    names: list[str]
    points: np.ndarray  # (m, q); NaN where a cell is missing
    posterior: np.ndarray  # (m, K), from all columns
    mass: np.ndarray  # (m,) the rows' weights, with mean 1
    weights: np.ndarray
    means: np.ndarray  # (K, q)
    covariances: np.ndarray  # (K, q, q)
    remark: str  # on thinning and projection

    def only(self, *axes: int) -> "View":
        """Some of the coordinates, by default all, and the rows that have every one of them."""
        chosen = list(axes or range(len(self.names)))
        seen = ~np.isnan(self.points[:, chosen]).any(1)
        return self._replace(
            names=[self.names[axis] for axis in chosen],
            points=self.points[seen][:, chosen],
            posterior=self.posterior[seen],
            mass=self.mass[seen],
            means=self.means[:, chosen],
            covariances=self.covariances[:, chosen][:, :, chosen],
        )


def places(gmm: GaussianMixture, columns: str | int | Sequence[str | int]) -> list[int]:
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


def _separating_directions(p: Parameters, rows: Tensor, count: int) -> Tensor:
    """(d, count) Fisher's discriminant directions of the mixture; where those run out, those of most variance."""
    centre, spread = overall(p)
    offsets, z = (p.mean - centre) / spread, (rows - centre) / spread
    probes = z.new_tensor(generator(0).standard_normal((len(spread), _PROBES)))
    for _ in range(2):
        probes = z.T @ (z @ probes) / len(z) + 1e-3 * probes
    basis = torch.linalg.qr(torch.cat([offsets.T, probes], 1))[0]
    between = (offsets @ basis).T * p.weight @ (offsets @ basis)
    within = torch.tensordot(p.weight, covariances_along(p, basis / spread[:, None]), 1)
    variance, axes = torch.linalg.eigh(between + within)
    whitening = axes / variance.clamp_min(1e-12).sqrt()
    merit = whitening.T @ between @ whitening + torch.diag(1e-6 * variance / variance[-1])
    directions = basis @ whitening @ torch.linalg.eigh(merit)[1].flip(1)[:, :count]
    return directions * directions.take_along_dim(directions.abs().argmax(0)[None], 0).sign() / spread[:, None]


@torch.no_grad()
def view_of(gmm: Any, x: Any, columns: Columns, most: int = 2, directions: int = 2, sample_weight: Any = None) -> View:
    """The columns asked for; by default all, or a projection on `directions` if there are more than `most`."""
    gmm = as_mixture(gmm)
    p, transform, sample = parameters_of(gmm), gmm.transform, thinned(gmm, x, MOST_ROWS, 0, sample_weight)
    remarks = [f"{len(sample.rows):,} of {sample.n_rows:,} rows"] if len(sample.rows) < sample.n_rows else []
    if columns is None and transform.d > most:
        working, centre = completed(gmm, sample.rows), overall(p)[0]
        axes = _separating_directions(p, working, directions)
        names = [f"direction {axis + 1}" for axis in range(directions)]
        points, means = (working - centre) @ axes, (p.mean - centre) @ axes
        remarks.append(f"projected from {len(transform.columns)} columns")
    else:
        chosen = list(range(transform.d)) if columns is None else places(gmm, columns)
        if len(chosen) > most:
            raise ValueError(f"This plot draws at most {most} columns, and {len(chosen)} were named. Name fewer.")
        unit = units.column_units(transform)
        axes = unit[:, None] * unit.new_tensor(np.arange(len(unit))[:, None] == chosen)
        names = [coordinate_names(gmm)[axis] for axis in chosen]
        reported = p._replace(mean=transform.apply(sample.rows, torch.float64))
        points, means = units.means(reported, transform)[:, chosen], units.means(p, transform)[:, chosen]
    parts = points, gmm.predict_proba(sample.rows), p.weight, means, covariances_along(p, axes)
    points_, posterior, weights, means_, covariances = (part.numpy(force=True) for part in parts)
    mass = np.ones(len(points_)) if sample.weight is None else sample.weight / sample.weight.mean()
    return View(names, points_, posterior, mass, weights, means_, covariances, ", ".join(remarks))
