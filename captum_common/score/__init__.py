"""A score says what a model's output means, and turns that output into a `Reading`."""
