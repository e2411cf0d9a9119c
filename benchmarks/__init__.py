"""Run the benchmarks from the repository's root, as `python -m benchmarks.NAME --help`."""
