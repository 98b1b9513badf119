"""Opening a saved file, whatever it holds."""

import os
from typing import Any

from torchgmm.io.archive import read
from torchgmm.nn import GaussianMixture
from torchgmm.nn.mixed import MixedTypeMixture
from torchgmm.result import Result

_KINDS: dict[str, Any] = {"mixture": GaussianMixture, "mixed": MixedTypeMixture, "result": Result}


def load(path: str | os.PathLike[str]) -> GaussianMixture | Result:
    """Open a saved mixture or result. No code from the file is run.

    Args:
        path: A file that `GaussianMixture.save`, `Result.save` or `torchgmm fit --out` wrote.

    Returns:
        The `GaussianMixture`, `MixedTypeMixture` or `Result`, on the CPU.

    Raises:
        ValueError: The file is damaged, is not torchgmm's, or has a newer format.

    Example:
        >>> import torchgmm
        >>> torchgmm.GaussianMixture(3, 4, "VVI").save("model.safetensors")
        >>> torchgmm.load("model.safetensors").model
        'VVI'
    """
    kind, tensors, header = read(path)
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a {kind!r}, which this torchgmm cannot open. Upgrade torchgmm.")
    try:
        return _KINDS[kind].unpack(tensors, header)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy it again, or save the model again.") from error
