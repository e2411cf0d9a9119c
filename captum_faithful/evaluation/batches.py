"""What a worker is given for each image of a batch, and what it hands back.

Whatever goes wrong with a batch is laid at the door of the images that caused it.

From an image's file to all that is known of it without the model.
"""

import io
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from captum_common.runner import is_out_of_memory
from captum_common.warnings import FaithfulWarning, RunWarning, warn

from ..datasets import Annotation, Sample
from ..datasets.samples import Corners, may_be_turned
from ..images import PixelRange
from ..methods.table import CONTROLS
from ..models.preprocessing import Preprocessing
from .database import StoredMap
from .scoring import MetricResult


class Item(NamedTuple):
    """A row of the results: an image, or in VOC with true classes, an image and one of them."""

    name: str
    sample: Sample
    label: str | None = None
    sharp: bool = False  # its photo is stored at the model's size, for a figure


class Job(NamedTuple):
    method: str
    metrics: Sequence[str]  # those that are still missing
    stored: StoredMap | None  # None if the map is still to be made


class ImageInfo(NamedTuple):
    """About the image itself, whatever the method."""

    checksum: int
    label: int | None  # the true class, as the model numbers it
    predicted: int
    target: int
    confidence: float
    boxes: Sequence[Corners] | None  # None if they could not be placed
    thumbnail: bytes


class ImageWork(NamedTuple):
    item: Item
    jobs: Sequence[Job]
    known: ImageInfo | None  # if some of the image's work is done


class MapResult(NamedTuple):
    stored: StoredMap
    seconds: float
    queries: int
    diagnostics: Mapping[str, float]


class Problem(NamedTuple):
    method: str | None  # None if it concerns the whole image
    metric: str | None  # None if it concerns the map
    kind: str  # "error" or "warning"
    message: str


@dataclass
class ImageResult:
    name: str
    info: ImageInfo | None = None
    maps: dict[str, MapResult] = field(default_factory=dict)
    scores: dict[tuple[str, str], MetricResult] = field(
        default_factory=dict
    )  # by method and metric
    problems: list[Problem] = field(default_factory=list)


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


_THUMBNAIL_PIXELS, _SHARP_PIXELS = 128, 512
_MOST_DECODERS = 8


class Photo(NamedTuple):
    x: np.ndarray  # the model's input
    size: tuple[int, int]  # of the file's pixels
    annotation: Annotation
    checksum: int
    thumbnail: bytes


class Decoded(NamedTuple):
    done: ImageResult  # with any problem so far
    photo: Photo | None


@dataclass(frozen=True)
class Decoder:
    preprocessing: Preprocessing
    upright: bool
    pixel_range: PixelRange

    def __call__(self, items: Iterable[Item]) -> list[Decoded]:
        return [self._decoded(item) for item in items]

    def _decoded(self, item: Item) -> Decoded:
        done = ImageResult(item.name)
        (photo,) = attempt([done], None, None, lambda _: [self._photo(item)])
        return Decoded(done, photo)

    def input_of(self, sample: Sample) -> tuple[Tensor, Image.Image | None]:
        """With the photo that it was made of, if there is one."""
        own = self.preprocessing
        whole = sample._image(self.upright, self.pixel_range)
        if not isinstance(whole, Tensor):
            return own(whole), whole
        if whole.shape != (own.n_channels, *own.size):
            raise ValueError(
                f"A Dataset's tensor is the model's input, but has shape {tuple(whole.shape)} and "
                f"not {(own.n_channels, *own.size)}. Pass its size to load_model."
            )
        return whole.float(), None

    def _photo(self, item: Item) -> Photo:
        (x, whole), annotation = self.input_of(item.sample), item.sample.annotation()
        if whole is not None:
            annotation = annotation._replace(may_be_turned=may_be_turned(annotation, whole))
        size = self.preprocessing.size[::-1] if whole is None else whole.size
        return Photo(x.numpy(), size, annotation, item.sample._checksum(), self._thumbnail(x, item))

    def _thumbnail(self, x: Tensor, item: Item) -> bytes:
        step = math.ceil(max(x.shape) / (_SHARP_PIXELS if item.sharp else _THUMBNAIL_PIXELS))
        pixels = 255 * self.preprocessing.to_pixels(x[:, ::step, ::step])
        small = Image.fromarray(pixels.round().byte().permute(1, 2, 0).squeeze(2).numpy())
        small.save(buffer := io.BytesIO(), "JPEG", quality=92 if item.sharp else 70)
        return buffer.getvalue()


class _Batches(Dataset[list[Decoded]]):
    def __init__(self, batches: Sequence[Sequence[Item]], decoder: Decoder) -> None:
        self._batches, self._decoder = batches, decoder

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> list[Decoded]:
        return self._decoder(self._batches[index])


def decoded_ahead(
    batches: Sequence[Sequence[Item]], decoder: Decoder, n_processes: int
) -> Iterable[Any]:
    """Each batch's `Decoded`, in order. With its own generator, the loader leaves torch's alone."""
    options: dict[str, Any] = {"num_workers": n_processes, "generator": torch.Generator()}
    return DataLoader(_Batches(batches, decoder), batch_size=None, collate_fn=list, **options)


def default_decoders(device: torch.device) -> int:
    """On a CPU they would only take cores from the model. Off Linux, each would run the user's
    script again, unless that has a main guard."""
    busy = device.type != "cpu" and sys.platform == "linux" and sys.version_info < (3, 14)
    return min((os.cpu_count() or 1) // 2, _MOST_DECODERS) if busy else 0
