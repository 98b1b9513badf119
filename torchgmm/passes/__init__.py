"""The pass: rows and parameters in, log-likelihoods and additive statistics out."""
