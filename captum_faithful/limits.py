"""Limits on what is read, kept apart so that `--help` can state them without importing much."""

MOST_PIXELS = 120_000_000
