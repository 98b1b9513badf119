"""scikit-learn estimators."""

from torchgmm.sklearn.clustering import ModelBasedClustering

__all__ = ["ModelBasedClustering"]
