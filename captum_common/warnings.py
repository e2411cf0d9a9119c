"""The classes of our warnings. Filter them as any others, with `warnings.filterwarnings`.

A warning comes once a call, however many examples it concerns, and lists them.
"""

import inspect
import warnings
from collections.abc import Sequence

_LIBRARIES = ("captum", "contextlib", "torch")
_EXAMPLES_NAMED = 5


class FaithfulWarning(UserWarning):
    """Every warning of this product is one of these.

    Attributes:
        text: The message, without the list of examples.
        concerns: For each example of the batch, whether it is meant. It is empty if the warning
            is about the whole call.
    """

    def __init__(self, text: str, concerns: Sequence[bool] = ()) -> None:
        super().__init__(text)
        self.text = text
        self.concerns = tuple(concerns)

    def __str__(self) -> str:
        if len(self.concerns) < 2:
            return self.text
        examples = [example for example, is_meant in enumerate(self.concerns) if is_meant]
        named = ", ".join(map(str, examples[:_EXAMPLES_NAMED]))
        if len(examples) > _EXAMPLES_NAMED:
            named += f" and {len(examples) - _EXAMPLES_NAMED} more"
        return f"{self.text} (Examples: {named}.)"


class NoSignalWarning(FaithfulWarning):
    """No place in the input matters more than another, so the map says little or nothing."""


class NoisyMapWarning(FaithfulWarning):
    """The map rests on too little evidence to be read in detail."""


class UnfittedWarning(FaithfulWarning):
    """The explained image does not keep the model's confidence."""


class CalibrationWarning(FaithfulWarning):
    """The statistics of CoIBA or IBA were made up, do not fit, or could not be cached."""


class IgnoredArgumentWarning(FaithfulWarning):
    """An argument is taken so that a script for another method runs, and has no effect."""


class TrainingModeWarning(FaithfulWarning):
    """The model is in training mode, and is run in eval mode for this call."""


class UndefinedScoreWarning(FaithfulWarning):
    """A metric has no value for some maps, and gives NaN."""


class RunWarning(FaithfulWarning):
    """An evaluation, an inspection or a command has something to say about its data or its work."""


def warn(warning: FaithfulWarning, concerns: Sequence[bool] = ()) -> None:
    """Issue a warning at the user's line. One that concerns none of the examples is dropped."""
    if concerns and not any(concerns):
        return
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
        level += 1
    # A copy, since the warning may be a module's constant, and a filter may raise it.
    warnings.warn(type(warning)(warning.text, concerns), stacklevel=level)
