"""More cells for the default on wide data, where its winner has merged or sliced separate clusters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchgmm.core.fit_result import FitResult
from torchgmm.core.models import OWN_MODEL, SHARED_MODEL, ModelSpec
from torchgmm.data.source import Source
from torchgmm.em.batch import FitBatch
from torchgmm.families.gaussian.dims import DEFAULT_DIMS, dims_of_partition
from torchgmm.families.gaussian.scoring import log_joint
from torchgmm.search.grid import fit_grid
from torchgmm.search.options import Options
from torchgmm.search.starts import from_partitions
from torchgmm.search.subsamples import subsample_schedule
from torchgmm.search.wide.separation import Projection


def _overlooked(
    sample: Source, fitted: Sequence[FitResult], winner: ModelSpec, ks: list[int]
) -> list[tuple[ModelSpec, Tensor]]:
    """Cells and their starting labels; none unless the shared model finds the winner's K wrong."""
    projection, x = Projection(sample), sample.rows().x.to(sample.dtype)
    best = projection.best(log_joint(cell.parameters, x).argmax(1) for cell in fitted if cell.parameters)
    found = [partition.k for partition in projection.credible(best)]
    merged = winner.k < max(found)
    sliced = winner.model.kind != "subspace" and min(found) == best.k < winner.k  # into round pieces
    if not (merged or sliced):
        return []
    partitions, starts = projection.credible(projection.improved(best, ks)), []
    # A cluster that is long in a direction of its own can be cut into two that seem a gap apart.
    partitions.append(projection.coarser(partitions[0]))
    for k, partition in {p.k: p for p in partitions if p.k in ks}.items():
        labels = torch.from_numpy(partition.labels)
        own = tuple(min(size, DEFAULT_DIMS) for size in dims_of_partition(sample, labels, OWN_MODEL, k, "bic"))
        starts += [(ModelSpec(SHARED_MODEL, k, (partition.size,) * k), labels), (ModelSpec(OWN_MODEL, k, own), labels)]
    return starts


def _fitted(source: Source, sample: Source, fit: ModelSpec, labels: Tensor, options: Options) -> FitResult:
    def start(source: Source, specs: Sequence[ModelSpec], options: Options) -> FitBatch:
        return from_partitions(sample, options.family, specs, labels[None], [fit.k])

    # A shared covariance cannot collapse onto a component, however few rows that has.
    [cell] = fit_grid(source, [fit], start, options)
    return cell if fit.model.varies else replace(cell, handicap=0.0, trusted=True)


@torch.inference_mode()
def unmerged_cells(source: Source, cells: Sequence[FitResult], options: Options) -> list[FitResult]:
    """Fits with only the axes that BIC asks for, to compete with `cells`.

    They cannot always compete: on real embeddings they would win by their many axes, with clusters that mean less.
    """
    ks = sorted({cell.spec.k for cell in cells})
    fitted = [cell for cell in cells if cell.parameters is not None and cell.trusted]
    if not fitted or len(ks) == 1:
        return []
    sample = subsample_schedule(source, [cell.spec for cell in cells])[0]
    winner = max(fitted, key=lambda cell: cell.score(options.criterion, source.n, source.d, options.equal_weights))
    starts = source.ranks.agree(_overlooked(sample, fitted, winner.spec, ks))
    return [_fitted(source, sample, fit, labels, options) for fit, labels in starts]
