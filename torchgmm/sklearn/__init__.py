"""scikit-learn estimators."""

from torchgmm.sklearn.classifier import MixtureClassifier
from torchgmm.sklearn.clustering import ModelBasedClustering
from torchgmm.sklearn.gaussian_mixture import GaussianMixture

__all__ = ["GaussianMixture", "MixtureClassifier", "ModelBasedClustering"]
