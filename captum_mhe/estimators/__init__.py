"""An estimator turns one example's `Samples` into an `Estimate`."""
