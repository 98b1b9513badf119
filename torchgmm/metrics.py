"""Measures of a clustering: its fit, stability, separation, and agreement with known classes."""

from torchgmm.assess.directions import discriminant_directions
from torchgmm.assess.external import ari, confusion, mismatch
from torchgmm.assess.internal import fit_indices, silhouette
from torchgmm.assess.stability import stability

__all__ = ["ari", "confusion", "discriminant_directions", "fit_indices", "mismatch", "silhouette", "stability"]
