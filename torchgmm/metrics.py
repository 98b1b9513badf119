"""Measures of a clustering: its fit, stability, separation, and relation to known classes and other variables."""

from torchgmm.assess.directions import discriminant_directions
from torchgmm.assess.external import ari, confusion, mismatch
from torchgmm.assess.fit_table import fit_table
from torchgmm.assess.internal import fit_indices, silhouette
from torchgmm.assess.items import bivariate_residuals, goodness_of_fit
from torchgmm.assess.stability import stability
from torchgmm.assess.three_step import class_means, class_predictors
from torchgmm.many.likelihood_ratio import likelihood_ratio_test

__all__ = [
    "ari",
    "bivariate_residuals",
    "class_means",
    "class_predictors",
    "confusion",
    "discriminant_directions",
    "fit_indices",
    "fit_table",
    "goodness_of_fit",
    "likelihood_ratio_test",
    "mismatch",
    "silhouette",
    "stability",
]
