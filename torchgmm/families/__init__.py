"""The distributions that a mixture's components can have."""
