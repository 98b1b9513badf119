# mypy: disable-error-code="no-untyped-def"
"""The kernels. They compile once per dtype and number of columns, and every offset that can be large has 64 bits.

Grids have one axis, since the others end at 65,535.
"""

import triton
import triton.language as tl


@triton.jit
def _components(rows, first, last, m, inside, BK: tl.constexpr):
    """Pointers to the next BK components' cells of some rows, which of them exist, and their values."""
    c = first + tl.arange(0, BK)
    cells, exists = rows[None, :] + c[:, None] * m, (c < last)[:, None] & inside[None, :]
    return cells, exists, tl.load(cells, exists, float("-inf"))


@triton.jit(do_not_specialize=["m", "components", "fits", "weight_slab", "weight_fit"])
def softmax(
    joint, bounds, weight, logs, m, components, fits, weight_slab, weight_fit,
    WEIGHTED: tl.constexpr, NORMALISE: tl.constexpr, BK: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Turn base-2 logs `joint` (slabs, components, m) into responsibilities; sum `logs` (slabs, fits, blocks, 2)."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(m, BN)
    fit, slab = program // blocks % fits, program // blocks // fits
    i = program % blocks * BN + tl.arange(0, BN)
    inside, rows = i < m, joint + slab * components * m + i
    first, last = tl.load(bounds + fit), tl.load(bounds + fit + 1)

    cells, exists, head = _components(rows, first, last, m, inside, BK)
    top = tl.where(inside, tl.max(head, 0), 0.0)
    for c in range(first + BK, last, BK):
        top = tl.maximum(top, tl.max(_components(rows, c, last, m, inside, BK)[2], 0))
    head = tl.exp2(head - top[None, :])
    mass = tl.where(inside, tl.sum(head, 0), 1.0)
    for c in range(first + BK, last, BK):
        mass += tl.sum(tl.exp2(_components(rows, c, last, m, inside, BK)[2] - top[None, :]), 0)

    scale = inside.to(top.dtype)
    if WEIGHTED:
        scale = tl.load(weight + slab * weight_slab + fit * weight_fit + i, inside, 0.0)
    tl.store(logs + 2 * program, tl.sum((scale * top).to(tl.float64)))
    tl.store(logs + 2 * program + 1, tl.sum((scale * tl.log2(mass)).to(tl.float64)))
    if NORMALISE:
        share = (scale / mass)[None, :]
        tl.store(cells, head * share, exists)
        for c in range(first + BK, last, BK):
            others, present, values = _components(rows, c, last, m, inside, BK)
            tl.store(others, tl.exp2(values - top[None, :]) * share, present)


@triton.jit
def _block(matrix, i, j, rows, D: tl.constexpr):
    """Rows i and columns j of a matrix with D columns, with zeros outside it."""
    return tl.load(matrix + i[:, None] * D + j[None, :], (i < rows)[:, None] & (j < D)[None, :], 0.0)


@triton.jit(do_not_specialize=["m", "components", "stride"], do_not_specialize_on_alignment=["out"])
def distances(
    x, roots, peaks, out, m, components, stride,
    D: tl.constexpr, DOT: tl.constexpr, GROUP: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """out[c, i] = peaks[c] - |[1, x_i] roots[c]|², for roots (D + 1, D) that are upper triangular if D > BD."""
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(components, GROUP)
    rows, columns = program // groups * BN + tl.arange(0, BN), tl.arange(0, BD)
    if D <= BD:
        whole = _block(x, rows, columns, m, D)
    first = program % groups * GROUP
    for c in range(first, tl.minimum(first + GROUP, components)):
        root = roots + c * ((D + 1) * D)
        total = tl.zeros([BN], x.dtype.element_ty)
        for j in range(0, D, BD):
            y = tl.zeros([BN, BD], x.dtype.element_ty)
            if D <= BD:
                y = tl.dot(whole, _block(root + D, columns, columns, D, D), y, input_precision=DOT, out_dtype=y.dtype)
            else:
                for i in range(0, tl.minimum(j + BD, D), 32):
                    inner = i + tl.arange(0, 32)
                    left, right = _block(x, rows, inner, m, D), _block(root + D, inner, j + columns, D, D)
                    y = tl.dot(left, right, y, input_precision=DOT, out_dtype=y.dtype)
            y += tl.load(root + j + columns, j + columns < D, 0.0)[None, :]
            total += tl.sum(y * y, 1)
        tl.store(out + c * stride + rows, tl.load(peaks + c) - total, rows < m)


@triton.jit(do_not_specialize=["m", "shares"])
def scatter(
    x, r, origin, cells, bounds, out, m, shares,
    D: tl.constexpr, DOT: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    """out (components, shares, 1 + D + D²): moments about `origin`, each over a share of a component's listed cells."""
    blocks: tl.constexpr = (D + BD - 1) // BD
    program = tl.program_id(0).to(tl.int64)
    down, across, part = program // blocks % blocks, program % blocks, program // (blocks * blocks)
    if across <= down:
        c = part // shares
        a, b = down * BD + tl.arange(0, BD), across * BD + tl.arange(0, BD)
        origin_a, origin_b = tl.load(origin + c * D + a, a < D, 0.0), tl.load(origin + c * D + b, b < D, 0.0)
        mass, first = tl.zeros([BN], x.dtype.element_ty), tl.zeros([BN, BD], x.dtype.element_ty)
        second = tl.zeros([BD, BD], x.dtype.element_ty)
        end = tl.load(bounds + c + 1)
        for start in range(tl.load(bounds + c) + part % shares * BN, end, shares * BN):
            places = start + tl.arange(0, BN)
            listed = tl.load(cells + places, places < end, c * m)
            share, rows = tl.load(r + listed, places < end, 0.0), listed - c * m
            left = (_block(x, rows, a, m, D) - origin_a[None, :]) * share[:, None]
            right = _block(x, rows, b, m, D) - origin_b[None, :]
            second = tl.dot(tl.trans(left), right, second, input_precision=DOT, out_dtype=second.dtype)
            mass += share
            first += left
        sums, inside = out + part * (1 + D + D * D), (a < D)[:, None] & (b < D)[None, :]
        tl.store(sums + 1 + D + a[:, None] * D + b[None, :], second, inside)
        if across < down:
            tl.store(sums + 1 + D + a[:, None] + b[None, :] * D, second, inside)
        if across == 0:
            tl.store(sums + 1 + a, tl.sum(first, 0), a < D)
            if down == 0:
                tl.store(sums, tl.sum(mass))
