"""Refusing rows that seem to hold no-data codes, when nobody has said whether they do."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from torchgmm.data.arrays import cell_label
from torchgmm.data.codes import evidence, looks_like_code, may_have_codes, missing_codes, spelt

if TYPE_CHECKING:
    from torchgmm.data.survey import Survey

_BLOCK_CELLS = 2**22  # columns are judged one at a time, so blocks are long


def _suspects(found: "Survey") -> list[int]:
    """Columns with an extreme that looks like a code, and which a few rows do not suffice to clear."""
    if (extremes := found.tally.extremes) is None:
        return []
    columns = np.flatnonzero(looks_like_code(extremes).any(0)).tolist()
    return [column for column in columns if may_have_codes(found.glance[:, column], extremes[:, column])]


def _read(found: "Survey", columns: list[int]) -> tuple[list[np.ndarray], dict[tuple[int, float], int]]:
    """One pass: each column's evidence on this rank, and the first row of each (column, value like a code)."""
    seen, first, start = [np.empty(0)] * len(columns), dict[tuple[int, float], int](), 0
    for x, weight in found.reader.blocks(found.device, max(_BLOCK_CELLS // found.width, 16)):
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


def refuse_codes(found: "Survey") -> None:
    """Raise on every rank if some column holds a code. Only a column under suspicion is read again."""
    if not (columns := _suspects(found)):
        return
    with found.ranks.together():
        own = _read(found, columns)
    seen, firsts = zip(*found.ranks.collect(own), strict=True)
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
        f"{f'On rank {rank}: ' if found.ranks.size > 1 else ''}x has {spelt([code])} at "
        f"{cell_label(found.names, row, column)}, far from that column's other values. If that marks a missing cell, "
        f"pass missing={spelt(sorted(code for _, code in codes))}; if it is a measurement, pass missing=()."
    )
