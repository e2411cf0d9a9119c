"""Warnings that come once a call, however many examples they concern."""

import inspect
import warnings
from collections import defaultdict

_LIBRARIES = ("captum", "contextlib", "torch")
_EXAMPLES_NAMED = 5


def warn(message: str) -> None:
    """Warn, pointing at the user's line and not at one of ours or Captum's."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


class Notices:
    """Collects what is wrong with single examples, to be said once at the end of a call."""

    def __init__(self, n_examples: int) -> None:
        self._n_examples = n_examples
        self._examples: dict[str, set[int]] = defaultdict(set)

    def add(self, message: str, example: int) -> None:
        self._examples[message].add(example)

    def emit(self) -> None:
        for message, examples in self._examples.items():
            named = ", ".join(map(str, sorted(examples)[:_EXAMPLES_NAMED]))
            if len(examples) > _EXAMPLES_NAMED:
                named += f" and {len(examples) - _EXAMPLES_NAMED} more"
            warn(message if self._n_examples == 1 else f"{message} (Examples: {named}.)")
        self._examples.clear()
