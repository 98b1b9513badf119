"""How the mixing weights are estimated, whatever the components are."""

from abc import ABC, abstractmethod

from torch import Tensor

from torchgmm.core.layout import Layout


class Mixing(ABC):
    @abstractmethod
    def m_step(self, layout: Layout, n_k: Tensor) -> Tensor:
        """(C,) the weights, from each component's summed responsibilities."""


class FreeWeights(Mixing):
    def m_step(self, layout: Layout, n_k: Tensor) -> Tensor:
        return n_k / layout.pool(n_k)


class EqualWeights(Mixing):
    def m_step(self, layout: Layout, n_k: Tensor) -> Tensor:
        return layout.spread(layout.offsets.diff()).double().reciprocal_()


def mixing_for(equal_weights: bool) -> Mixing:
    return EqualWeights() if equal_weights else FreeWeights()
