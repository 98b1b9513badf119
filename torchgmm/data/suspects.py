"""Refusing data that seem to hold no-data codes such as -9999, when the user has not passed `missing=`."""

import numpy as np
import torch

from torchgmm.data.arrays import cell_label
from torchgmm.data.codes import evidence, looks_like_code, missing_codes, spelt
from torchgmm.data.summary import DataSummary

_BLOCK_CELLS = 2**22  # columns are judged one at a time, so blocks are long


def _read_columns(summary: DataSummary, columns: list[int]) -> tuple[list[np.ndarray], dict[tuple[int, float], int]]:
    """One pass: each column's `evidence` on this rank, and the first row of each (column, code-like value)."""
    seen, first, start = [np.empty(0)] * len(columns), dict[tuple[int, float], int](), 0
    for x, weight in summary.reader.blocks(summary.device, max(_BLOCK_CELLS // summary.width, 16)):
        block = x[:, columns].double()
        if weight is not None:
            block = block.where(weight[:, None] > 0, torch.nan)
        for place, values in enumerate(block.T.contiguous().cpu().numpy()):
            own = evidence(values)
            for code in own[looks_like_code(own)].tolist():
                first.setdefault((columns[place], code), start + int((values == code).argmax()))
            seen[place] = evidence(np.r_[seen[place], own])
        start += len(x)
    return seen, first


def refuse_codes(summary: DataSummary) -> None:
    """Raise on every rank if some column holds a code. Only those whose range ends at a customary one are read."""
    if not (columns := np.flatnonzero(looks_like_code(summary.extremes).any(0)).tolist()):
        return
    with summary.ranks.together():
        own = _read_columns(summary, columns)
    seen, firsts = zip(*summary.ranks.collect(own), strict=True)
    codes = [
        (column, code)
        for column, parts in zip(columns, zip(*seen, strict=True), strict=True)
        for code in missing_codes(np.concatenate(parts))
    ]
    if not codes:
        return
    rank, row, (column, code) = min(
        (r, first[key], key) for r, first in enumerate(firsts) for key in codes if key in first
    )
    raise ValueError(
        f"{f'On rank {rank}: ' if summary.ranks.size > 1 else ''}x has {spelt([code])} at "
        f"{cell_label(summary.names, row, column)}, far from that column's other values. If that marks a missing cell, "
        f"pass missing={spelt(sorted(code for _, code in codes))}; if it is a measurement, pass missing=()."
    )
