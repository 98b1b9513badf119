"""The E-step on rows with missing cells: marginal densities, and expected complete-data statistics."""
