"""Partitions of a sample's rows, one for each K, from which fits start."""

import numpy as np
import torch
from torch import Tensor

from torchgmm.core.linalg import add_by_label, spectrum
from torchgmm.data.source import Source
from torchgmm.data.typed import TypedTransform
from torchgmm.em.softmax import first_largest
from torchgmm.em.tiles import Tile, tile_cells
from torchgmm.search import hierarchical
from torchgmm.search.config import KMEANS_GREED, LLOYD_STEPS


def filled_rows(sample: Source) -> tuple[Tensor, Tensor]:
    """The rows, with missing cells at their column's mean, and their weights. Only starts see these."""
    x, weight, _ = sample.rows()
    return sample.transform.points(x), x.new_ones(len(x)) if weight is None else weight


def as_given(sample: Source) -> Tensor:
    """The rows in their own units, bit for bit where that is possible: ties between merges then fall as in mclust."""
    if isinstance(transform := sample.transform, TypedTransform):
        return filled_rows(sample)[0]
    changed = transform.standardized or transform.projection is not None or transform.log_floor is not None
    if changed or sample.has_missing or sample.streamed:
        return filled_rows(sample)[0] * (1.0 if transform.standardized else float(transform.scale[0]))
    raw = sample.input_rows()
    return raw[:, transform.columns.to(raw.device)].double()


def _seeds(affine: Tensor, weight: Tensor, runs: int, k: int, tries: int, rng: np.random.Generator) -> Tensor:
    """(runs, k) rows by greedy k-means++: each is the best of `tries` draws."""
    m, device = len(affine), affine.device
    mirrored = affine * -2  # one of its rows times one of `affine` is a squared distance
    mirrored[:, 0], mirrored[:, -1] = affine[:, -1], 1
    nearest, each, seeds = affine.new_full((runs, m), torch.inf), torch.arange(runs, device=device), []
    for step, draw in enumerate(torch.as_tensor(rng.random((k, runs, tries)), device=device)):
        odds = (nearest * weight if step else weight.expand(runs, -1)).cumsum(1)
        picks = torch.searchsorted(odds, draw * odds[:, -1:]).clamp_(max=m - 1)
        outcomes = (mirrored[picks] @ affine.T).clamp_(max=nearest[:, None])
        best = (outcomes @ weight).argmin(1)
        nearest = outcomes[each, best].clamp_(min=0)
        seeds.append(picks[each, best])
    return torch.stack(seeds, 1)


def kmeans(x: Tensor, weight: Tensor, ks: list[int], rng: np.random.Generator) -> Tensor:
    """(len(ks), m) labels after k-means++ seeding and a few of Lloyd's steps, for all K at once."""
    runs, largest, affine = len(ks), max(ks), Tile(x).affine().T
    # Many runs at one K should differ. A lone one should be right: a missed cluster costs EM dozens of steps.
    tries = (2 + int(np.log(largest))) * max(KMEANS_GREED * len(set(ks)) // runs, 1)
    return lloyd(x, weight, x[_seeds(affine, weight, runs, largest, tries, rng)], ks, LLOYD_STEPS)


def lloyd(x: Tensor, weight: Tensor, centres: Tensor, ks: list[int], steps: int) -> Tensor:
    """(len(ks), m) labels after k-means steps from `centres` (len(ks), largest K, d)."""
    runs, largest, affine = len(ks), max(ks), Tile(x).affine().T
    unused = torch.arange(largest, device=x.device) >= torch.tensor(ks, device=x.device)[:, None]
    parts = affine[:, :-1].split(max(2 * tile_cells(x.device) // (runs * largest), 64))
    weighted, labels = affine[:, :-1] * weight[:, None], x.new_empty(0, dtype=torch.long)
    for _ in range(steps):
        offset = centres.square().sum(2).mul_(-0.5).masked_fill_(unused, -torch.inf)
        planes = torch.cat([offset[..., None], centres], 2)
        before, labels = labels, torch.cat([first_largest(planes @ part.T) for part in parts], 1)
        if torch.equal(before, labels):
            break
        sums = torch.stack([add_by_label(torch.zeros_like(planes[0]), own, weighted) for own in labels])
        centres = torch.where(sums[..., :1] > 0, sums[..., 1:] / sums[..., :1], centres)
    return labels


def random_rows(x: Tensor, weight: Tensor, ks: list[int], rng: np.random.Generator) -> Tensor:
    """Each row goes to the nearest of K distinct rows drawn at random."""
    distinct = x[weight > 0].unique(dim=0)
    picks = (torch.as_tensor(rng.permutation(len(distinct))[:k], device=x.device) for k in ks)
    return torch.stack([torch.cdist(x, distinct[rows]).argmin(1) for rows in picks])


def _from_merges(merges: np.ndarray, weight: Tensor, ks: list[int]) -> Tensor:
    labels = torch.zeros(len(ks), len(weight), dtype=torch.long, device=weight.device)
    labels[:, weight > 0] = labels.new_tensor(hierarchical.cut(merges, [min(k, len(merges) + 1) for k in ks]))
    return labels


def model_based(x: Tensor, weight: Tensor, ks: list[int]) -> Tensor:
    if x.shape[1] > hierarchical.MAX_COLUMNS:
        raise ValueError(
            f'init="hierarchical" takes at most {hierarchical.MAX_COLUMNS} columns, and the data has {x.shape[1]}. '
            'Use init="search" or "kmeans++", or reduce= to fewer columns.'
        )
    counted = weight > 0
    shares = weight[counted] / weight[counted].mean()  # the criterion counts in rows
    return _from_merges(hierarchical.agglomerate(x[counted].cpu().numpy(), shares.cpu().numpy()), weight, ks)


def ward(x: Tensor, weight: Tensor, ks: list[int]) -> Tensor:
    return _from_merges(hierarchical.ward(x[weight > 0].cpu().numpy()), weight, ks)


def quantiles(x: Tensor, weight: Tensor, ks: list[int]) -> Tensor:
    """Stretches of the first column with equal weight."""
    order = x[:, 0].argsort(stable=True)
    below = (weight[order].cumsum(0) - weight[order] / 2)[order.argsort()] / weight.sum()
    counts = torch.tensor(ks, device=x.device)[:, None]
    return torch.minimum((below * counts).long(), counts - 1)


def z_scores(x: Tensor) -> Tensor:
    x = x - x[0]  # a column that is constant in this sample is then exactly 0
    return (x - x.mean(0)) / x.std(0, correction=0).clamp_min(1e-300)


def sphered(x: Tensor, power: float) -> Tensor:
    """Principal components of the z-scores, divided by their standard deviations to this power."""
    z = z_scores(x)
    return z @ sphering(z, power)


def sphering(z: Tensor, power: float) -> Tensor:
    """The (d, d) matrix that does that to the z-scores `z`."""
    variance, axes = spectrum((z.T @ z)[None])
    return axes[0] * variance.clamp_min(1e-12 * variance.max() + 1e-300) ** (-power / 2)
