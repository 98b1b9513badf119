"""Model-based clustering on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchgmm import metrics, plot
    from torchgmm import sklearn as sklearn
    from torchgmm.assess.merging import merge_components
    from torchgmm.bayes.prior import Prior
    from torchgmm.comparison import compare
    from torchgmm.io.tables import read_table
    from torchgmm.many.fitting import fit_many
    from torchgmm.nn import GaussianMixture
    from torchgmm.nn.embed import embed
    from torchgmm.result import Result
    from torchgmm.selection import fit_select
    from torchgmm.storage import load

# Names load on first use, so that `torchgmm --help` does not wait for torch.
_HOMES = {
    "fit_select": "selection",
    "fit_many": "many.fitting",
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

# Without "sklearn": a star import must not hide scikit-learn.
__all__ = [
    "GaussianMixture",
    "Prior",
    "Result",
    "compare",
    "embed",
    "fit_many",
    "fit_select",
    "load",
    "merge_components",
    "metrics",
    "plot",
    "read_table",
]

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
