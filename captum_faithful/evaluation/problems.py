"""Whatever goes wrong with a batch is laid at the door of the images that caused it."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from captum_common.notices import examples_of

from .messages import ImageResult, Problem

Result = TypeVar("Result")


def attempt(
    images: Sequence[ImageResult],
    method: str | None,
    metric: str | None,
    work: Callable[[Sequence[ImageResult]], Sequence[Result]],
    together: bool = True,
) -> list[Result | None]:
    """A result for each image, or None where it failed. A batch that fails is done image by image.

    Errors and warnings are added to the images' problems, and never raised.
    """
    if len(images) == 1 or (together and images):
        cause, results = None, []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                results = [*work(images)]
            except Exception as error:
                cause = (isinstance(error, ValueError | OSError) and str(error)) or repr(error)
        if cause is None or len(images) == 1:
            said = [examples_of(warning.message, len(images)) for warning in caught]
            for place, done in enumerate(images):
                own = dict.fromkeys(text for text, where in said if where[place])
                done.problems += [Problem(method, metric, "error", cause)] if cause else []
                done.problems += [Problem(method, metric, "warning", text) for text in own]
            return [*results] or [None]
    return [attempt([done], method, metric, work)[0] for done in images]
