"""This module defines what a worker is given for each image of a batch, and what it hands back.

It also holds the two steps that need no model: decoding an image, and recording what goes wrong
with an image. An error is recorded for the images that caused it, and the run goes on unless the
GPU itself has failed.

The label of a method or a metric is its name with its options, such as "mhe:preset=paper". An
image's label is its true class.
"""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from captum_common.runner import is_out_of_memory
from captum_common.warnings import FaithfulWarning

from ..datasets import Annotation, Sample
from ..datasets.samples import Corners, may_be_turned
from ..images import PixelRange
from ..models.preprocessing import Preprocessing
from .database import StoredMap
from .scoring import MetricResult

# After such an error, every later call to the GPU in this process fails too.
_GPU_ERROR = re.compile("(CUDA|HIP) error: ")


class _ThumbnailFormat(NamedTuple):
    longest_side: int
    jpeg_quality: int


_SMALL_THUMBNAIL = _ThumbnailFormat(longest_side=128, jpeg_quality=70)
_LARGE_THUMBNAIL = _ThumbnailFormat(longest_side=512, jpeg_quality=92)


class Item(NamedTuple):
    """An item is one row of the results, which is usually one image.

    Attributes:
        name: The name under which its results are stored.
        sample: The image in the data set.
        label: The label to explain. It is set only when the true classes of VOC are explained,
            where an image becomes one item for each of its labels.
        has_large_thumbnail: Whether its thumbnail is to be good enough for a figure.
    """

    name: str
    sample: Sample
    label: str | None = None
    has_large_thumbnail: bool = False


class ImageFacts(NamedTuple):
    """These are the facts about an image that do not depend on the method.

    Attributes:
        checksum: The checksum of the image's file.
        label: The true class as the model numbers it, if there is one.
        predicted: The class that the model predicts.
        target: The class that is explained.
        confidence: The model's confidence in the target.
        boxes: The boxes in the model's input, or None if they could not be placed there.
        thumbnail: A small JPEG of the model's input.
    """

    checksum: int
    label: int | None
    predicted: int
    target: int
    confidence: float
    boxes: Sequence[Corners] | None
    thumbnail: bytes


class MethodWork(NamedTuple):
    """This is what is left to do for one method on one image.

    Attributes:
        metrics: The labels of the metrics whose scores are missing.
        stored_map: The map from an earlier run, or None if it is still to be made.
    """

    metrics: Sequence[str]
    stored_map: StoredMap | None


class ImageWork(NamedTuple):
    """This is what is left to do for one image.

    Attributes:
        item: The image.
        methods: The work for each method, by the method's label.
        stored_facts: The facts from an earlier run, if there was one.
    """

    item: Item
    methods: Mapping[str, MethodWork]
    stored_facts: ImageFacts | None


class MapResult(NamedTuple):
    """This is a new map, with its cost and the numbers that its method reported.

    The cost is given in seconds and in queries. A query is one image passed through the model.
    """

    stored_map: StoredMap
    seconds: float
    queries: int
    diagnostics: Mapping[str, float]


class Problem(NamedTuple):
    """A problem is an error or a warning that came up in the work on one image.

    Attributes:
        method: The method's label, or None if the problem concerns the image itself.
        metric: The metric's label, or None if the problem concerns the image or the map.
        kind: Whether it was an error or a warning.
        message: Its text.
    """

    method: str | None
    metric: str | None
    kind: Literal["error", "warning"]
    message: str


@dataclass
class ImageResult:
    """This collects all that a worker has computed for one image.

    Attributes:
        name: The item's name.
        facts: The prediction and the other facts about the image, or None if the image failed.
        maps: The new maps, by the method's label.
        scores: The new scores, by the labels of the method and the metric.
        problems: The errors and warnings.
    """

    name: str
    facts: ImageFacts | None = None
    maps: dict[str, MapResult] = field(default_factory=dict)
    scores: dict[tuple[str, str], MetricResult] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def has_errors(self) -> bool:
        return any(problem.kind == "error" for problem in self.problems)


class Photo(NamedTuple):
    """A photo holds all that can be learned about an image without the model.

    Attributes:
        model_input: The preprocessed image, (C, H, W).
        size: The width and height of the image before it was preprocessed.
        annotation: Its labels and boxes.
        checksum: The checksum of the image's file.
        thumbnail: A small JPEG of the model's input.
    """

    model_input: np.ndarray
    size: tuple[int, int]
    annotation: Annotation
    checksum: int
    thumbnail: bytes


@dataclass
class DecodedImage:
    """A decoded image has a photo, or else a result that says why it could not be read."""

    result: ImageResult
    photo: Photo | None = None


@dataclass(frozen=True)
class Decoder:
    """A decoder reads images for the model. It holds no model, so it can go to other processes.

    Attributes:
        preprocessing: What turns an image into the model's input.
        upright: Whether an image's EXIF rotation is applied.
        pixel_range: The values of black and white, in files of more than 8 bits.
    """

    preprocessing: Preprocessing
    upright: bool
    pixel_range: PixelRange

    def decode(self, items: Iterable[Item]) -> list[DecodedImage]:
        """Read a batch of images. An error is recorded in the image's result, and not raised."""
        return [self._decode_item(item) for item in items]

    def input_of(self, sample: Sample) -> tuple[Tensor, Image.Image | None]:
        """Return the model's input, (C, H, W), and the image that it was made of.

        There is no such image if a PyTorch `Dataset` gives the model's input itself.
        """
        content = sample._image(self.upright, self.pixel_range)
        if not isinstance(content, Tensor):
            return self.preprocessing(content), content
        input_shape = (self.preprocessing.n_channels, *self.preprocessing.size)
        if content.shape != input_shape:
            raise ValueError(
                f"A Dataset's tensor is the model's input, but has shape {tuple(content.shape)} "
                f"and not {input_shape}. Pass its size to load_model."
            )
        return content.float(), None

    def _decode_item(self, item: Item) -> DecodedImage:
        decoded = DecodedImage(ImageResult(item.name))

        def read(_: Sequence[ImageResult]) -> None:
            decoded.photo = self._read_photo(item)

        attempt(read, [decoded.result])
        return decoded

    def _read_photo(self, item: Item) -> Photo:
        model_input, image = self.input_of(item.sample)
        annotation = item.sample.annotation()
        if image is None:
            height, width = self.preprocessing.size
        else:
            width, height = image.size
            annotation = annotation._replace(may_be_turned=may_be_turned(annotation, image))
        thumbnail_format = _LARGE_THUMBNAIL if item.has_large_thumbnail else _SMALL_THUMBNAIL
        return Photo(
            model_input=model_input.numpy(),
            size=(width, height),
            annotation=annotation,
            checksum=item.sample._checksum(),
            thumbnail=self._thumbnail(model_input, thumbnail_format),
        )

    def _thumbnail(self, model_input: Tensor, thumbnail_format: _ThumbnailFormat) -> bytes:
        stride = math.ceil(max(model_input.shape) / thumbnail_format.longest_side)
        pixels = self.preprocessing.to_pixels(model_input[:, ::stride, ::stride])
        channels_last = (255 * pixels).round().byte().permute(1, 2, 0)
        image = Image.fromarray(channels_last.squeeze(2).numpy())  # Grey has no axis of channels.
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=thumbnail_format.jpeg_quality)
        return buffer.getvalue()


# A step does some work on a batch of images, and adds what it computes to their results.
Step = Callable[[Sequence[ImageResult]], None]


def attempt(
    step: Step,
    results: Sequence[ImageResult],
    *,
    method: str | None = None,
    metric: str | None = None,
    together: bool = True,
) -> None:
    """Run a step on some images, and add its errors and warnings to their problems.

    If the step fails on the whole batch, it is run again on each image alone, so that only the
    images which cause the error fail.

    Args:
        step: The work to do.
        results: The results of the images to do it on.
        method: The label of the method that any problems concern.
        metric: The label of the metric that any problems concern.
        together: Whether the step can take several images at once.

    Raises:
        OSError: If the GPU has failed for good.
    """
    if together and len(results) > 1:
        outcome = _run_step(step, results)
        if outcome.error is None:
            _add_problems(outcome, results, method, metric)
            return
    for result in results:
        outcome = _run_step(step, [result])
        _add_problems(outcome, [result], method, metric)


class _Outcome(NamedTuple):
    """An outcome holds the text of a step's error, if there was one, and the step's warnings."""

    error: str | None
    warnings: Sequence[Warning | str]


def _run_step(step: Step, results: Sequence[ImageResult]) -> _Outcome:
    error_text = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            step(results)
        except Exception as error:
            if _has_lost_the_gpu(error):
                raise OSError(
                    f"The GPU failed on the batch of {results[0].name}, and cannot go on in "
                    f"this process ({str(error).splitlines()[0]}). The same command resumes."
                ) from error
            error_text = _describe_error(error)
    return _Outcome(error_text, [warning.message for warning in caught])


def _has_lost_the_gpu(error: Exception) -> bool:
    is_gpu_error = isinstance(error, RuntimeError) and _GPU_ERROR.search(str(error)) is not None
    return is_gpu_error and not is_out_of_memory(error)


def _describe_error(error: Exception) -> str:
    """Return the text to record for an error.

    A ValueError or an OSError usually has a message that is written for the user. Any other error
    is recorded with its type too.
    """
    if isinstance(error, ValueError | OSError) and str(error):
        return str(error)
    return repr(error)


def _add_problems(
    outcome: _Outcome, results: Sequence[ImageResult], method: str | None, metric: str | None
) -> None:
    for index, result in enumerate(results):
        if outcome.error is not None:
            result.problems.append(Problem(method, metric, "error", outcome.error))
        for text in _warnings_about(index, len(results), outcome):
            result.problems.append(Problem(method, metric, "warning", text))


def _warnings_about(index: int, n_images: int, outcome: _Outcome) -> list[str]:
    """Return the texts of the warnings that concern one image of the batch, each once."""
    texts = []
    for warning in outcome.warnings:
        if not isinstance(warning, FaithfulWarning):
            texts.append(str(warning))
            continue
        # `concerns` has a flag for each image, unless the warning is about the whole call.
        says_which_images = len(warning.concerns) == n_images
        if not says_which_images or warning.concerns[index]:
            texts.append(warning.text)
    return list(dict.fromkeys(texts))
