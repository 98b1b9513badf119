"""Opening a saved file, whatever it holds."""

import os
from collections.abc import Callable
from typing import Any

from torchgmm.io.archive import Header, Tensors, read
from torchgmm.nn import GaussianMixture
from torchgmm.result import Result

_UNPACK: dict[str, Callable[[Tensors, Header], Any]] = {"mixture": GaussianMixture.unpack, "result": Result.unpack}


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote to `path`, on the CPU. No code from the file is run."""
    kind, tensors, header = read(path)
    if kind not in _UNPACK:
        raise ValueError(f"{path} holds a {kind!r}, which this torchgmm cannot open. Upgrade torchgmm.")
    try:
        return _UNPACK[kind](tensors, header)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy it again, or save the model again.") from error
