"""Gaussian components: the 14 covariance models and the subspace models."""
