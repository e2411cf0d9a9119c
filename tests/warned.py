"""A warning fails a test, unless the test names it. These patterns match how each one begins."""

import pytest

ORDER_IGNORED = "The model gives the same answer when the image's pixels are shuffled"
COLLAPSED = "The confidence collapsed"
DISAGREEMENT = "The chains disagree"
POOR_MIXING = "The chains hardly moved"
EVEN_WEIGHTS = "The confidence hardly varies"
NOTHING_ACCEPTED = "(No smaller image keeps|The chains recorded no mask)"
BASELINE_SUFFICES = "The bare baseline gets about the same"
UNFITTED = "The map could not be fitted"
TRAINING_MODE = "The model is in training mode"
CONSTANT_MAP = "A constant map scores NaN"
NO_CLASS_NAMES = "The model has no class names"
FIRST_SEEN = r".*\(First for "  # what an evaluation passes on from a method or a metric
FAILURES = r"\d+ of \d+ images have failures"
# What a sampler says of a random model, or of a few dozen queries.
WEAK_EVIDENCE = (
    DISAGREEMENT,
    POOR_MIXING,
    EVEN_WEIGHTS,
    NOTHING_ACCEPTED,
    BASELINE_SUFFICES,
    UNFITTED,
)


def prints(*beginnings):
    """For a test of the command line, which shows these warnings to its user."""
    return pytest.mark.filterwarnings(*(f"always:{beginning}" for beginning in beginnings))
