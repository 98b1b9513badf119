"""Student's t components, on top of the Gaussian family's covariance models and routes."""
