"""Model-based clustering on PyTorch."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `torchgmm --help` does not wait for torch.
_HOMES = {
    "fit_select": "selection",
    "Result": "result",
    "Prior": "bayes.prior",
    "compare": "comparison",
    "read_table": "io.tables",
    "GaussianMixture": "nn",
    "embed": "nn.embed",
    "load": "storage",
    "merge_components": "assess.merging",
}
_SUBMODULES = ("metrics", "plot", "sklearn")

__all__ = [name for name in (*_HOMES, *_SUBMODULES) if name != "sklearn"]  # a star import must not hide scikit-learn


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
