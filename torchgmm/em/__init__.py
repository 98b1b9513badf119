"""The batched EM trainer, its starts and the search."""
