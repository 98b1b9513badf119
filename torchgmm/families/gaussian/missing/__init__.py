"""The pass over rows with missing cells: marginal densities, and expected complete-data statistics."""
