"""The model table, and parameters and statistics as plain tensors."""
