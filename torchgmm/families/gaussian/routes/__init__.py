"""Fast ways to the densities and moments of complete rows."""
