"""Questions put to whole columns of text at once."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
SHORT = 1000  # cells: with fewer, a call costs more than its work
_PADDING = " \t\n\r\0\u00a0\u200b\u202f\u3000\ufeff"


def letters_of(chunk: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Views of where the cells of a chunk start and end, and of the bytes that those offsets point into."""
    _, offsets, letters = chunk.buffers()
    ends = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
    return ends, np.frombuffer(letters, np.int8, ends[-1])


def respelled(chunk: pa.Array, old: bytes, new: bytes) -> pa.Array:
    """Each of the `old` letters as the `new` one in its place."""
    ends, letters = letters_of(chunk)
    letters = pa.py_buffer(letters[ends[0] :].tobytes().translate(bytes.maketrans(old, new)))
    return pa.LargeStringArray.from_buffers(len(chunk), pa.py_buffer(ends - ends[0]), letters)


def as_floats(chunk: pa.Array, present: np.ndarray | None) -> np.ndarray | None:
    """The `present` cells, by default those that are not empty, and NaN for the rest. None if one is no number."""
    ends, letters = letters_of(chunk)
    if not (present := ends[1:] > ends[:-1] if present is None else present).all():
        buffers = ends, letters, np.packbits(present, bitorder="little")
        chunk = pa.LargeStringArray.from_buffers(len(chunk), *map(pa.py_buffer, buffers))
    try:
        return chunk.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def trimmed(column: pa.ChunkedArray, filled: np.ndarray) -> pa.ChunkedArray:
    """The cells without their padding. `filled` is set to which of them are then not empty."""
    chunks, start = [], 0
    for chunk in column.chunks:
        ends, letters = letters_of(chunk)
        # As signed bytes, whatever is not ASCII lies below the space.
        if letters[ends[0] :].min(initial=127) <= ord(" "):
            chunk = pc.utf8_trim(chunk, _PADDING)
            ends = letters_of(chunk)[0]
        np.greater(ends[1:], ends[:-1], out=filled[start : start + len(chunk)])
        chunks.append(chunk)
        start += len(chunk)
    return pa.chunked_array(chunks, TEXT)


def joined(columns: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
    """One column after the other. Short ones are copied into one chunk."""
    text = pa.chunked_array([chunk for column in columns for chunk in column.chunks], TEXT)
    return pa.chunked_array([text.combine_chunks()]) if len(text) < SHORT * text.num_chunks else text


def distinct(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Each value once, and every cell's place among them."""
    coded = text.dictionary_encode().combine_chunks()
    return pa.chunked_array([coded.dictionary]), coded.indices.to_numpy()


def _which(test: Callable[[pa.ChunkedArray], pa.ChunkedArray], text: pa.ChunkedArray) -> np.ndarray:
    """Where values repeat, as classes do, each is tested once."""
    if len(text) > SHORT > 2 * len(text[:SHORT].unique()):
        values, places = distinct(text)
        return test(values).to_numpy()[places]
    return test(text).to_numpy()


def matches(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return _which(lambda values: pc.match_substring_regex(values, pattern), text)


def is_one_of(text: pa.ChunkedArray, spellings: Iterable[str]) -> np.ndarray:
    """In any case, for spellings in lower case."""
    return _which(lambda values: pc.is_in(pc.ascii_lower(values), pa.array(list(spellings), TEXT)), text)
