"""Whatever goes wrong with a batch is laid at the door of the images that caused it."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from captum_common.chunks import is_out_of_memory
from captum_common.warnings import FaithfulWarning, RunWarning, warn

from ..methods.table import CONTROLS
from .messages import ImageResult, Problem

Result = TypeVar("Result")
_STICKY = re.compile("(CUDA|HIP) error: ")  # every later call would fail too


def attempt(
    images: Sequence[ImageResult],
    method: str | None,
    metric: str | None,
    work: Callable[[Sequence[ImageResult]], Sequence[Result]],
    together: bool = True,
) -> list[Result | None]:
    """A result for each image, or None where it failed. A batch that fails is done image by image.

    Errors and warnings are added to the images' problems, and not raised, unless the GPU is lost.
    """
    if len(images) == 1 or (together and images):
        cause, results = None, []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                results = [*work(images)]
            except Exception as error:
                if _has_lost_the_gpu(error):
                    raise OSError(
                        f"The GPU failed on the batch of {images[0].name}, and cannot go on in "
                        f"this process ({str(error).splitlines()[0]}). The same command resumes."
                    ) from error
                cause = (isinstance(error, ValueError | OSError) and str(error)) or repr(error)
        if cause is None or len(images) == 1:
            said = [_text_and_images(warning.message, len(images)) for warning in caught]
            for place, done in enumerate(images):
                own = dict.fromkeys(text for text, where in said if where[place])
                done.problems += [Problem(method, metric, "error", cause)] if cause else []
                done.problems += [Problem(method, metric, "warning", text) for text in own]
            return [*results] or [None]
    return [attempt([done], method, metric, work)[0] for done in images]


def _text_and_images(warning: Warning | str, n_images: int) -> tuple[str, Sequence[bool]]:
    """Return a warning's text, and for each image of the batch whether it is meant."""
    every_image = [True] * n_images
    if not isinstance(warning, FaithfulWarning):
        return str(warning), every_image
    return warning.text, warning.concerns if len(warning.concerns) == n_images else every_image


def _has_lost_the_gpu(error: Exception) -> bool:
    is_sticky = isinstance(error, RuntimeError) and _STICKY.search(str(error)) is not None
    return is_sticky and not is_out_of_memory(error)


def tell_new_warnings(batch: Sequence[ImageResult], told: set[str]) -> None:
    """Each kind once, whatever numbers it holds. The controls' are no news."""
    for done in batch:
        for method, _, kind, message in done.problems:
            wording = re.sub(r"[-\d.]+", "", message)
            if kind == "warning" and method not in CONTROLS and wording not in told:
                told.add(wording)
                warn(
                    RunWarning(
                        f"{message} (First for {done.name}{f', with {method}' if method else ''}.)"
                    )
                )
