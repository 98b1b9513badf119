"""Columns that are exact linear combinations of others: proposed on a sample, then confirmed on all rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgmm.data.rounding import ARITHMETIC, noise_variance, relative_noise
from torchgmm.data.sampling import sample_limit
from torchgmm.data.summary import DataSummary
from torchgmm.data.wild import capped_deviation, robust_spread

_COARSER = 300.0  # `_partition` takes its coarsest clusters whose squared radius is within this factor of the finest
_ROUNDS = 3  # of proposing and confirming
_SLACK = 64.0  # a row breaks a relation when it misses by 8 times the rounding allowed


class Relations(NamedTuple):
    """(x - origin) @ coefficients is zero but for rounding; relation i explains column `explained[i]`."""

    explained: Tensor  # (r,)
    coefficients: Tensor  # (d, r)
    origin: Tensor  # (d,), as are the rest
    variance: Tensor  # of each column, mostly within clusters
    noise: Tensor  # the variance that rounding could give a column
    relative: Tensor  # the same for one cell, over its squared value


def _noise(relative: np.ndarray, mean_square: Tensor, covariance: Tensor) -> Tensor:
    return torch.from_numpy(noise_variance(relative, mean_square.numpy(), covariance.diagonal().numpy()))


def _partition(z: Tensor) -> Tensor:
    """Farthest-first clustering: for each row, the index of its centre. Outliers and far clusters get their own."""
    m, d = z.shape
    lengths = z.square().sum(1)
    nearest, owner = torch.full_like(lengths, torch.inf), z.new_zeros(m, dtype=torch.long)
    pick, steps = int(lengths.argmin()), []
    for _ in range(min(max(2, (m - d) // 3), max(32, min(256, 2**23 // z.numel())))):
        distance = torch.addmv(lengths + lengths[pick], z, z[pick], alpha=-2)
        distance[pick] = 0.0  # for a wild row, rounding leaves more than any true distance
        owner = owner.masked_fill(distance < nearest, pick)
        nearest = torch.minimum(nearest, distance)
        pick = int(nearest.argmax())
        steps.append((max(0.0, float(nearest[pick])), owner))
    # Cutting up one cluster gains little, and would bring its spread down towards the rounding.
    return next(owner for reach, owner in steps if reach <= _COARSER * steps[-1][0])


def _redundant(covariance: Tensor, noise: Tensor) -> Tensor:
    """Mask of one column for each direction with no variance beyond `noise`: the last with a sizeable loading."""
    varies = covariance.diagonal() > 0
    sd = covariance.diagonal().sqrt().where(varies, 1.0)
    values, vectors = torch.linalg.eigh((covariance - noise.where(varies, 1.0).diag()) / sd / sd[:, None])
    flat = vectors[:, values < 0]
    redundant = torch.zeros_like(varies)
    for _ in range(flat.shape[1]):
        parts = torch.linalg.vector_norm(flat, dim=1)
        column = int((parts >= 0.1 * parts.max()).nonzero()[-1])
        redundant[column] = True
        direction = flat[column] / parts[column]
        flat.addr_(flat @ direction, direction, alpha=-1)
    return redundant


def _propose(x: Tensor) -> Relations | None:
    """The relations that hold among the complete float64 rows x (m, d)."""
    m, d = x.shape
    relative, mean = relative_noise(x.numpy()), x.mean(0)
    overall = torch.cov((x - x[0]).T, correction=0)  # the shift makes a constant column exactly zero
    variance = overall.diagonal()
    mean_square = mean.square() + variance
    if not torch.linalg.cholesky_ex(overall - _noise(relative, mean_square, overall).diag())[1]:
        return None

    # Far-apart clusters look collinear too. So cluster the rows, in units that an outlier cannot inflate, and shrink
    # the between-cluster covariance to the size of the within-cluster one. Only exact relations survive that.
    middle, spread = robust_spread(x.numpy())
    unit = torch.from_numpy(capped_deviation(variance.numpy(), spread))
    owner = _partition((x - torch.from_numpy(middle)).div_(unit.where(unit > 0, 1.0)))
    centres, cluster, sizes = owner.unique(return_inverse=True, return_counts=True)
    inside = x - x[owner]
    shifts = x.new_zeros(len(sizes), d).index_add_(0, cluster, inside) / sizes[:, None]
    inside -= shifts[cluster]
    within = inside.mT @ inside / m
    shrink = float((within.diagonal() / variance).where(within.diagonal() > 0, 1.0).min())
    covariance = within + shrink * (overall - within)
    mean_square = torch.lerp((1 - 1 / sizes.double())[cluster] @ x.square() / m, mean_square, shrink)
    noise = _noise(relative, mean_square, covariance)

    redundant = _redundant(covariance, noise)
    if not redundant.any():
        return None
    explained, kept = redundant.nonzero()[:, 0], (~redundant).nonzero()[:, 0]
    coefficients = x.new_zeros(d, len(explained))
    coefficients[explained, torch.arange(len(explained), device=x.device)] = 1.0
    factor = torch.linalg.cholesky_ex(covariance[kept][:, kept])[0]
    coefficients[kept] = -torch.cholesky_solve(covariance[kept][:, explained], factor)
    origin = (x[centres] + shifts)[sizes.argmax()]
    return Relations(explained, coefficients, origin, covariance.diagonal().clone(), noise, torch.from_numpy(relative))


def _counterexamples(summary: DataSummary, columns: Tensor, relations: Relations) -> tuple[Tensor, Tensor]:
    """One pass: which relations some row breaks, and for each of them the row that breaks it most."""
    _, coefficients, origin, variance, noise, relative = (part.to(summary.device) for part in relations)
    columns, squared = columns.to(summary.device), coefficients.square()
    floor = noise @ squared
    worst, worst_rows = torch.zeros_like(floor), origin.new_zeros(len(floor), len(origin))
    with summary.ranks.together():
        for block, _ in summary.counted_blocks():
            x = (block if len(columns) == summary.width else block[:, columns]).double()
            offsets = (x - origin).nan_to_num_(0.0)
            miss = (offsets @ coefficients).square_()
            if (miss <= _SLACK * floor).all():
                continue
            # Large values round more coarsely, and a missing cell could have held anything.
            allowed = (relative * x.square() + ARITHMETIC * offsets.square()).where(~x.isnan(), 1e4 * variance)
            ratio, row = (miss / (allowed @ squared + floor)).nan_to_num_(0.0).max(0)
            worst_rows = torch.where((ratio > worst)[:, None], x[row], worst_rows)
            worst = torch.maximum(worst, ratio)
    broken = worst > _SLACK
    return summary.ranks.total(broken.double()).cpu() > 0, summary.ranks.gather(worst_rows[broken]).cpu()


def _complete(x: Tensor) -> Tensor:
    return x[~x.sum(1).isnan()]


def dependent_columns(summary: DataSummary, usable: np.ndarray) -> dict[int, list[int]]:
    """Each of the `usable` input columns that the others determine, with the columns that do."""
    d, columns = len(usable), torch.from_numpy(usable)
    if d < 2 or min(summary.counts.counted_rows, sample_limit(summary.width)) <= d:
        return {}
    rows = max(1024, 4 * d)
    x = summary.pool.draw(min(rows * (16 if summary.counts.has_nan else 1), sample_limit(summary.width)))[0].cpu()
    x = _complete(x[:, columns].double())
    if len(x) <= d:
        return {}
    confirmed: dict[int, list[int]] = {}
    for _ in range(_ROUNDS):
        relations = summary.ranks.agree(_propose(x))
        if relations is None:
            return {}
        broken, worst_rows = _counterexamples(summary, columns, relations)
        shares = relations.coefficients.abs() * relations.variance.sqrt()[:, None]
        involved = (shares.square() > relations.noise @ relations.coefficients.square()).numpy()
        confirmed = {
            int(usable[column]): [int(other) for other in usable[involved[:, index]] if other != usable[column]]
            for index, column in enumerate(relations.explained.tolist())
            if not broken[index]
        }
        # The sample may have missed a rare term of a true relation: try again with the rows that showed it.
        worst_rows = _complete(worst_rows)
        if not len(worst_rows):
            break
        x = torch.cat([x, worst_rows])
    return confirmed
