"""A sampler asks an oracle about masks, a round at a time, and returns `Samples` for each stage."""
