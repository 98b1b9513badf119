"""Measures of a clustering: its fit, stability, separation, and agreement with known classes."""

from torchgmm.assess.external import ari, confusion, mismatch

__all__ = ["ari", "confusion", "mismatch"]
