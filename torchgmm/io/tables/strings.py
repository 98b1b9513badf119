"""Questions put to whole columns of text at once."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()


def joined(columns: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
    """One column after the other, in one chunk."""
    chunks = [chunk for column in columns for chunk in column.chunks]
    return pa.chunked_array([pa.chunked_array(chunks, TEXT).combine_chunks()])


def matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy()


def is_one_of(text: pa.ChunkedArray, spellings: Iterable[str]) -> np.ndarray:
    """In any case, for spellings in lower case."""
    return pc.is_in(pc.ascii_lower(text), pa.array(list(spellings), TEXT)).to_numpy()
