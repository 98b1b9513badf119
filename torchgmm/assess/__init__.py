"""Judging a clustering, and merging its components."""
