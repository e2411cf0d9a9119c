"""Warnings that come once a call, however many examples they concern."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

_LIBRARIES = ("captum", "contextlib", "torch")
_EXAMPLES_NAMED = 5


def warn(message: str | UserWarning) -> None:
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

    def add(self, message: str, examples: Sequence[int], where: Sequence[bool]) -> None:
        if any(where):
            self._examples[message].update(compress(examples, where))

    def emit(self) -> None:
        for message, examples in self._examples.items():
            warn_of(message, [example in examples for example in range(self._n_examples)])
        self._examples.clear()


def warn_of(message: str, where: Sequence[bool]) -> None:
    """Of some of a batch's examples, if any. `examples_of` tells which they were."""
    if not (examples := [example for example, concerned in enumerate(where) if concerned]):
        return
    named = ", ".join(map(str, examples[:_EXAMPLES_NAMED]))
    if len(examples) > _EXAMPLES_NAMED:
        named += f" and {len(examples) - _EXAMPLES_NAMED} more"
    warning = UserWarning(message if len(where) == 1 else f"{message} (Examples: {named}.)")
    vars(warning)["concerns"] = message, where
    warn(warning)


def examples_of(warning: Warning | str, n_examples: int) -> tuple[str, Sequence[bool]]:
    """Its text without the list of examples, and for each of a batch's whether it is meant."""
    message, where = getattr(warning, "concerns", (str(warning), ()))
    return message, where if len(where) == n_examples else [True] * n_examples
