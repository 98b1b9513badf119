"""The mixture as a torch.nn.Module."""

from torchgmm.nn.mixture import GaussianMixture

__all__ = ["GaussianMixture"]
