"""What the search does only for subspace models."""
