"""Run these from the repository's root, as `python -m benchmarks.NAME --help`."""
