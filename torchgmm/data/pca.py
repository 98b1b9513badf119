"""Exact principal axes of the scaled rows, for `reduce=`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchgmm.core.counts import is_count
from torchgmm.core.linalg import spectrum
from torchgmm.data.rounding import noise_variance, relative_noise
from torchgmm.data.survey import Survey
from torchgmm.data.transform import Transform

_DIRECT = 2048  # up to this many rows or columns, a full decomposition is the quickest
_LARGEST = 16384
_PANEL = 64  # columns of a symmetric product formed at once


def check_reduce(reduce: Any) -> None:
    if reduce is not None and not is_count(reduce, 1) and not (isinstance(reduce, Real) and 0 < float(reduce) < 1):
        raise ValueError(
            f"reduce={reduce!r} is not understood. Pass a number of components, such as 10, "
            "or a fraction of the variance between 0 and 1, such as 0.95."
        )


def _rows(found: Survey, transform: Transform) -> Iterator[Tensor]:
    """One pass of blocks Z such that the sum of Z'Z / n is the covariance."""
    for x, weight in found.counted_blocks():
        yield transform.scaled(x) if weight is None else transform.scaled(x).mul_(weight.sqrt()[:, None])


def _gram(blocks: Iterable[Tensor], total: Tensor) -> Tensor:
    """Σ z'z over the blocks, added up in the zeros `total`. Only panels on and above the diagonal are multiplied."""
    for z in blocks:
        # Two halves side by side are quicker than one long, thin product.
        halves = z.unflatten(0, (2, -1)) if len(z) >= 2 * len(total) and len(z) % 2 == 0 else None
        for first in range(0, len(total), _PANEL):
            panel = slice(first, first + _PANEL)
            if halves is None:
                total[panel, first:].addmm_(z[:, panel].mT, z[:, first:])
            else:
                total[panel, first:] += (halves[..., panel].mT @ halves[..., first:]).sum(0)
    return total.triu_().add_(total.triu(1).mT)


def _from_covariance(found: Survey, transform: Transform) -> tuple[Tensor, Tensor]:
    with found.ranks.together():
        scatter = _gram(_rows(found, transform), transform.centre.new_zeros(transform.d, transform.d))
    values, axes = spectrum(found.ranks.total(scatter)[None] / found.n)
    return values[0], axes[0]


def _from_rows(found: Survey, transform: Transform, count: int | None) -> tuple[Tensor, Tensor]:
    """With fewer rows than columns, the rows' inner products are the smaller matrix."""
    with found.ranks.together():
        z = torch.cat([transform.centre.new_zeros(0, transform.d), *_rows(found, transform)])
    z = found.ranks.gather(z)
    values, vectors = torch.linalg.eigh(_gram([z.mT], z.new_zeros(len(z), len(z))))
    rank = int((values > 1e-13 * values[-1]).sum())
    values, vectors = values.flip(0)[:rank][:count], vectors.flip(1)[:, :rank][:, :count]
    return values / found.n, torch.linalg.qr((vectors.mT @ z).mT)[0]


def _from_passes(found: Survey, transform: Transform, count: int) -> tuple[Tensor, Tensor]:
    """The leading axes by block Lanczos iteration, one pass a step, with no matrix as large as the covariance."""
    d = transform.d
    generator = torch.Generator("cpu").manual_seed(0)
    block = torch.randn(d, count + 16, dtype=torch.float64, device="cpu", generator=generator).to(found.device)
    basis = images = block[:, :0]
    while True:
        for _ in range(2):  # once is not enough when little of the block is new
            block = torch.linalg.qr(block - basis @ (basis.mT @ block))[0]
        image = torch.zeros_like(block)
        with found.ranks.together():
            for z in _rows(found, transform):
                image.addmm_(z.mT, z @ block)
        image = found.ranks.total(image) / found.n
        basis, images = torch.cat([basis, block], 1), torch.cat([images, image], 1)
        values, vectors = (part.flip(-1)[..., :count] for part in torch.linalg.eigh(basis.mT @ images))
        axes = basis @ vectors
        errors = torch.linalg.vector_norm(images @ vectors - axes * values, dim=0)
        if found.ranks.agree(bool((errors <= 1e-9 * values + 1e-13 * values[0]).all())) or basis.shape[1] == d:
            return values.where(values > 1e-13 * values[0], 0.0), axes
        block = image[:, : d - basis.shape[1]]


def _spectrum(found: Survey, transform: Transform, count: int | None) -> tuple[Tensor, Tensor]:
    """Falling variances and their axes: all of them, or at least the first `count`."""
    size = min(found.tally.counted_rows, transform.d)
    if count is not None and 32 * count <= size and (size > _DIRECT or size * transform.d > 16 * _DIRECT**2):
        return _from_passes(found, transform, count)
    if size > _LARGEST:
        raise ValueError(
            f"This reduce= needs all {size:,} principal axes, at about {32 * size * transform.d / 1e9:.0f} GB. "
            f"Pass a number of components up to {size // 32} instead."
        )
    return _from_rows(found, transform, count) if size < transform.d else _from_covariance(found, transform)


def _measured_residual(found: Survey, transform: Transform) -> Tensor:
    """(1,) the rows' mean squared distance from the projection's subspace."""
    total = transform.centre.new_zeros(1)
    with found.ranks.together():
        for x, weight in found.counted_blocks():
            distances = transform.split(x)[1]
            total += distances.sum() if weight is None else weight @ distances
    return found.ranks.total(total) / found.n


def reduced(found: Survey, transform: Transform, reduce: float) -> tuple[Transform, Tensor, float]:
    """`transform` with its projection; the variances along the axes; and the weighted sum of the rows' log offsets."""
    columns, n = transform.columns.cpu().numpy(), found.n
    mean, variance = found.moments.mean[columns], found.moments.variance[columns]
    count = int(reduce) if reduce >= 1 else None
    values, axes = _spectrum(found, transform, count)

    relative = relative_noise(found.pool.draw(128)[0].cpu().double().numpy().take(columns, 1))
    spread, noise = (
        torch.from_numpy(part).to(found.device) / transform.scale.square()
        for part in (variance, noise_variance(relative, mean**2 + variance, variance))
    )
    axis_noise = noise @ axes.square()
    rounding = 1e-24 * values[0]  # a constant column has no noise of its own
    real = values > axis_noise + rounding
    values, axes, axis_noise = values[real], axes[:, real], axis_noise[real]
    if count is None:
        count = min(len(values), 1 + int((values.cumsum(0) < reduce * spread.sum()).sum()))
    rank, count = found.ranks.agree((len(values), count))
    if count > rank:
        raise ValueError(
            f"reduce={count} asks for more components than the {rank} directions in which x varies "
            f"({found.tally.counted_rows} rows, {transform.d} columns). Pass reduce={rank} or less."
        )
    axes = axes[:, :count]
    axes = axes * axes.take_along_dim(axes.abs().argmax(0, keepdim=True), 0).sign()
    transform = replace(transform, projection=found.ranks.agree(axes.cpu().contiguous()).to(found.device))

    residual = spread.new_zeros(1)
    if count < len(columns):
        residual += spread.sum() - values[:count].sum()
        if found.ranks.agree(bool(residual < 1e-3 * spread.sum())):  # the difference has lost digits
            residual = _measured_residual(found, transform)
        residual = found.ranks.agree(residual.cpu()).to(found.device)
        if found.ranks.agree(bool(residual > noise.sum() - axis_noise[:count].sum() + rounding)):
            transform = replace(transform, residual_variance=float(residual) / (len(columns) - count))
    return transform, values[:count], n * float(transform.projected_offset(residual))
