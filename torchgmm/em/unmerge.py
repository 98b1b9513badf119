"""More cells for the default on wide data, where its winner has merged or sliced separate clusters."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchgmm.core.cell import Cell
from torchgmm.core.models import OWN_MODEL, SHARED_MODEL, Fit
from torchgmm.data.source import Source
from torchgmm.em.dims import DEFAULT_DIMS, dims_of_partition
from torchgmm.em.fits import Fits
from torchgmm.em.grid import fit_cells
from torchgmm.em.ladder import first_rows, ladder
from torchgmm.em.separation import Projection
from torchgmm.em.starts import from_partitions
from torchgmm.em.table import Options
from torchgmm.passes.scoring import log_joint


def _overlooked(sample: Source, fitted: Sequence[Cell], winner: Fit, ks: list[int]) -> list[tuple[Fit, Tensor]]:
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
        starts += [(Fit(SHARED_MODEL, k, (partition.size,) * k), labels), (Fit(OWN_MODEL, k, own), labels)]
    return starts


def _fitted(source: Source, sample: Source, fit: Fit, labels: Tensor, options: Options) -> Cell:
    def start(cells: Sequence[Fit], hard: bool = False) -> Fits:
        return from_partitions(sample, cells, labels[None], [fit.k])

    # A shared covariance cannot collapse onto a component, however few rows that has.
    [cell] = fit_cells(source, [fit], start, options)
    return cell if fit.model.varies else replace(cell, handicap=0.0, trusted=True)


@torch.inference_mode()
def unmerged_cells(source: Source, cells: Sequence[Cell], options: Options) -> list[Cell]:
    """Fits with only the axes that BIC asks for, to compete with `cells`.

    They cannot always compete: on real embeddings they would win by their many axes, with clusters that mean less.
    """
    ks = sorted({cell.fit.k for cell in cells})
    fitted = [cell for cell in cells if cell.parameters is not None and cell.trusted]
    if not fitted or len(ks) == 1:
        return []
    sample = ladder(source, first_rows([cell.fit for cell in cells], source.d))[0]
    winner = max(fitted, key=lambda cell: cell.score(options.criterion, source.n, source.d, options.equal_weights))
    starts = source.ranks.agree(_overlooked(sample, fitted, winner.fit, ks))
    return [_fitted(source, sample, fit, labels, options) for fit, labels in starts]
