"""The `torchgmm` command. Torch and pandas load only once the arguments are in order."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .arguments import parse
from .options import Settings, with_flags

__all__ = ["main"]


def _run(command: str, settings: Settings) -> None:
    try:
        import_module(f"{__name__}.{command}").run(settings)
    except ValueError as error:
        raise ValueError(with_flags(str(error))) from error


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    if argv is None:  # the process is ours: searching the libraries' objects for garbage would take most of a second
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    try:
        command, settings = parse(argv)
        _run(command, settings)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"torchgmm: {str(error) or 'Out of memory. Use fewer rows, columns or models.'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("torchgmm: Interrupted.", file=sys.stderr)
        return 130
    return 0
