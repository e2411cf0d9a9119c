"""Each kind of warning has a class, which `warnings.filterwarnings` accepts as a category.

A warning is issued once per call, however many examples it concerns, and it lists those examples.
"""

import inspect
import warnings
from collections.abc import Sequence
from types import FrameType

# Code in modules whose names begin like this is not the user's. "captum" covers our packages too.
_LIBRARY_PREFIXES = ("captum", "contextlib", "torch")
# A message lists at most this many examples, so that it stays short for a large batch.
_MOST_EXAMPLES_LISTED = 5


class FaithfulWarning(UserWarning):
    """This is the base class of every warning that captum-faithful issues.

    Attributes:
        text: The message, without the list of examples.
        concerns: One flag for each example of the batch, which is true if the warning applies to
            that example. It is empty if the warning is about the whole call.
    """

    def __init__(self, text: str, concerns: Sequence[bool] = ()) -> None:
        super().__init__(text)
        self.text = text
        self.concerns = tuple(concerns)

    def __str__(self) -> str:
        if len(self.concerns) < 2:
            return self.text
        examples = [example for example, applies in enumerate(self.concerns) if applies]
        listing = ", ".join(map(str, examples[:_MOST_EXAMPLES_LISTED]))
        if len(examples) > _MOST_EXAMPLES_LISTED:
            listing += f" and {len(examples) - _MOST_EXAMPLES_LISTED} more"
        return f"{self.text} (Examples: {listing}.)"


class NoSignalWarning(FaithfulWarning):
    """No place in the input matters more than another, so the map says little or nothing."""


class NoisyMapWarning(FaithfulWarning):
    """The map rests on too little evidence to be read in detail."""


class UnfittedWarning(FaithfulWarning):
    """The explained image does not keep the model's confidence."""


class CalibrationWarning(FaithfulWarning):
    """The noise of CoIBA or IBA does not suit the model or the input."""


class IgnoredArgumentWarning(FaithfulWarning):
    """An argument has no effect. It is accepted so that a script for another method still runs."""


class TrainingModeWarning(FaithfulWarning):
    """The model is in training mode, and is run in eval mode for this call."""


class UndefinedScoreWarning(FaithfulWarning):
    """A metric has no value for some maps, and gives NaN."""


class RunWarning(FaithfulWarning):
    """An evaluation, an inspection or a command has noticed a problem with its data or its work."""


def warn(warning: FaithfulWarning, concerns: Sequence[bool] = ()) -> None:
    """Issue a warning that points at the user's own line of code.

    Args:
        warning: The warning to issue.
        concerns: One flag for each example. If all of them are false, nothing is issued.
    """
    if concerns and not any(concerns):
        return

    frame = inspect.currentframe()
    stack_level = 1
    while frame and frame.f_back and _is_library_code(frame):
        frame = frame.f_back
        stack_level += 1

    # The warning may be a module's constant. A filter that raises it would attach a traceback to
    # that constant, so a copy is issued.
    copy = type(warning)(warning.text, concerns)
    warnings.warn(copy, stacklevel=stack_level)


def _is_library_code(frame: FrameType) -> bool:
    module_name = frame.f_globals.get("__name__", "")
    return module_name.startswith(_LIBRARY_PREFIXES)
