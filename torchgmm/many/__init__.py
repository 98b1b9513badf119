"""Many independent data sets as one batch: `fit_many`, and the bootstrap likelihood-ratio test."""
