"""Batched EM for any family of components: the E-step, the loop, and when to stop."""
