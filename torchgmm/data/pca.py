"""Exact principal axes of the scaled rows, for `reduce=`."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchgmm.core.counts import is_count
from torchgmm.core.linalg import spectrum
from torchgmm.data.rounding import noise_variance, relative_noise
from torchgmm.data.summary import DataSummary
from torchgmm.data.transform import Transform

DIRECT_SIZE = 2048  # up to this many rows or columns, a full decomposition is the quickest
LARGEST_SIZE = 16384  # and beyond this many it is refused


def check_reduce(reduce: Any) -> None:
    if reduce is not None and not is_count(reduce, 1) and not (isinstance(reduce, Real) and 0 < float(reduce) < 1):
        raise ValueError(
            f"reduce={reduce!r} is not understood. Pass a number of components, such as 10, "
            "or a fraction of the variance between 0 and 1, such as 0.95."
        )


def _rows(summary: DataSummary, transform: Transform) -> Iterator[Tensor]:
    """One pass of blocks Z such that the sum of Z'Z is the covariance."""
    for x, weight in summary.counted_blocks():
        share = (1.0 if weight is None else weight[:, None]) / summary.counts.weights.total
        yield transform.scaled(x).mul_(share**0.5)


def _leading_eigenpairs(matrix: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0)[:count], vectors.flip(1)[:, :count]


def _covariance_times(summary: DataSummary, transform: Transform, block: Tensor | None) -> Tensor:
    """One pass: the covariance times `block` (d, r), or with None the covariance itself."""
    total = transform.centre.new_zeros(transform.d, transform.d if block is None else block.shape[1])
    with summary.ranks.together():
        for z in _rows(summary, transform):
            total.addmm_(z.mT, z if block is None else z @ block)
    return summary.ranks.total(total)


def _from_rows(summary: DataSummary, transform: Transform, count: int | None) -> tuple[Tensor, Tensor]:
    """With fewer rows than columns, the rows' inner products are the smaller matrix."""
    with summary.ranks.together():
        z = torch.cat([transform.centre.new_zeros(0, transform.d), *_rows(summary, transform)])
    z = summary.ranks.gather(z)
    values, vectors = _leading_eigenpairs(z @ z.mT, count)
    nonzero = values > 1e-13 * values[0]
    return values[nonzero], torch.linalg.qr(z.mT @ vectors[:, nonzero])[0]


def _from_passes(summary: DataSummary, transform: Transform, count: int) -> tuple[Tensor, Tensor]:
    """The leading axes by block Lanczos iteration, one pass a step, with no matrix as large as the covariance."""
    d = transform.d
    generator = torch.Generator("cpu").manual_seed(0)
    block = torch.randn(d, count + 16, dtype=torch.float64, device="cpu", generator=generator).to(summary.device)
    basis = images = block[:, :0]
    while True:
        for _ in range(2):  # once is not enough when little of the block is new
            block = torch.linalg.qr(block - basis @ (basis.mT @ block))[0]
        image = _covariance_times(summary, transform, block)
        basis, images = torch.cat([basis, block], 1), torch.cat([images, image], 1)
        values, vectors = _leading_eigenpairs(basis.mT @ images, count)
        axes = basis @ vectors
        errors = torch.linalg.vector_norm(images @ vectors - axes * values, dim=0)
        if summary.ranks.agree(bool((errors <= 1e-9 * values + 1e-13 * values[0]).all())) or basis.shape[1] == d:
            return values.where(values > 1e-13 * values[0], 0.0), axes
        block = image[:, : d - basis.shape[1]]


def _spectrum(summary: DataSummary, transform: Transform, count: int | None) -> tuple[Tensor, Tensor]:
    """Falling variances and their axes: all of them, or at least the first `count`."""
    size = min(summary.counts.counted_rows, transform.d)
    if count is not None and 32 * count <= size and (size > DIRECT_SIZE or size * transform.d > 16 * DIRECT_SIZE**2):
        return _from_passes(summary, transform, count)
    if size > LARGEST_SIZE:
        raise ValueError(
            f"This reduce= needs all {size:,} principal axes, at about {32 * size * transform.d / 1e9:.0f} GB. "
            f"Pass a number of components up to {size // 32} instead."
        )
    if size < transform.d:
        return _from_rows(summary, transform, count)
    values, axes = spectrum(_covariance_times(summary, transform, None)[None])
    return values[0], axes[0]


def reduced(summary: DataSummary, transform: Transform, reduce: float) -> tuple[Transform, Tensor, float]:
    """`transform` with its projection; the variances along the axes; and the weighted sum of the rows' log offsets."""
    columns, n = transform.columns.cpu().numpy(), summary.counts.weights.total
    mean, variance = summary.moments.mean[columns], summary.moments.variance[columns]
    count = int(reduce) if reduce >= 1 else None
    values, axes = _spectrum(summary, transform, count)

    # An axis is real only if it has more variance than the rounding of the input could give it.
    relative = relative_noise(summary.pool.probe(128).take(columns, 1))
    column_variance, noise = (
        torch.from_numpy(part).to(summary.device) / transform.scale.square()
        for part in (variance, noise_variance(relative, mean**2 + variance, variance))
    )
    axis_noise = noise @ axes.square()
    rounding = 1e-24 * values[0]  # a constant column has no noise of its own
    real = values > axis_noise + rounding
    values, axes, axis_noise = values[real], axes[:, real], axis_noise[real]
    if count is None:
        count = min(len(values), 1 + int((values.cumsum(0) < reduce * column_variance.sum()).sum()))
    rank, count = summary.ranks.agree((len(values), count))
    if count > rank:
        raise ValueError(
            f"reduce={count} asks for more components than the {rank} directions in which x varies "
            f"({summary.counts.counted_rows} rows, {transform.d} columns). Pass reduce={rank} or less."
        )
    axes = axes[:, :count]
    axes = axes * axes.take_along_dim(axes.abs().argmax(0, keepdim=True), 0).sign()
    transform = replace(transform, projection=summary.ranks.agree(axes.cpu().contiguous()).to(summary.device))

    # As in probabilistic PCA, what is left off the axes is isotropic noise, unless it is only rounding.
    residual = column_variance.new_zeros(1)
    if count < len(columns):
        residual += column_variance.sum() - values[:count].sum()
        if summary.ranks.agree(bool(residual < 1e-3 * column_variance.sum())):  # the difference has lost digits
            residual = summary.weighted_sum(lambda x: transform.split(x)[1])[None] / n
        residual = summary.ranks.agree(residual.cpu()).to(summary.device)
        if summary.ranks.agree(bool(residual > noise.sum() - axis_noise[:count].sum() + rounding)):
            transform = replace(transform, residual_variance=float(residual) / (len(columns) - count))
    return transform, values[:count], n * float(transform.projected_offset(residual))
