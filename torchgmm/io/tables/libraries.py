"""The libraries that read other programs' files."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


@contextmanager
def reading(kind: str, library: str, extra: str) -> Iterator[ModuleType]:
    """Import a format's library, and turn whatever it raises on a damaged file into one error."""
    try:
        module = import_module(library)
    except ImportError as error:
        raise ImportError(
            f"Reading {kind} files needs {library}, which is in the extra '{extra}'. Run pip install {library} "
            f"(or pip install '.[{extra}]' in a clone of torchgmm)."
        ) from error
    try:
        yield module
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"This does not read as {kind} ({error}). Export it again, or save it as CSV.") from error
