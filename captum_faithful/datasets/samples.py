"""This module defines the records that every reader of a data set returns.

It also follows their boxes from the stored image to the model's input.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from PIL import ExifTags, Image
from torch import Tensor

from captum_common.storage import checksum_of

from ..images import PixelRange, read_image, stored_size
from ..models.preprocessing import Preprocessing, window

# These are x0, y0, x1 and y1 of a box, in pixels of the model's input.
Corners = tuple[float, float, float, float]

_Value = TypeVar("_Value")

# A box that the crop leaves thinner than this many pixels is dropped. We infer the crop by showing
# probe images to the transform, and the error of that stays below this.
_THINNEST_BOX = 0.25

# EXIF orientation 1 is upright. The others flip or turn the image, and 5 to 8 swap its sides.
_TURNED_ORIENTATIONS = range(2, 9)
_SIDEWAYS_ORIENTATIONS = range(5, 9)

# `looks_resized` opens about this many images, spread over the data set.
_IMAGES_PROBED = 40

# A box may pass its image's edge by this many pixels through rounding alone.
_EDGE_TOLERANCE = 2

# If more than this share of the images have a box beyond their edge, they have been scaled down.
_ALLOWED_SHARE_OF_OVERFLOWS = 0.2


class Box(NamedTuple):
    """A box surrounds one object, in pixels of the stored image.

    Pixels are counted from 0. The box includes (x0, y0) and excludes (x1, y1).
    """

    label: str
    x0: float
    y0: float
    x1: float
    y1: float


class Annotation(NamedTuple):
    """An annotation holds one image's labels and boxes.

    Attributes:
        labels: The classes in the image, as keys of `Dataset.classes`.
        boxes: The boxes around the objects.
        size: The width and height of the image that the boxes were drawn on, if that is known.
        may_be_turned: Whether the file has an EXIF rotation that the boxes may or may not follow.
    """

    labels: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    size: tuple[float, float] | None = None
    may_be_turned: bool = False


class ImageSource(Protocol):
    """An image source supplies an image that has no file, such as an item of a PyTorch Dataset."""

    def image(self) -> Image.Image | Tensor: ...

    def checksum(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Sample:
    """A sample is one image of a data set.

    Attributes:
        name: The image's path relative to the data set's folder of images.
        path: The image's file.
    """

    name: str
    path: Path
    # This is the annotation, or a function that reads it.
    _source: Annotation | Callable[[], Annotation] = field(default=Annotation(), repr=False)
    # If this is set, it supplies the image in place of the file.
    _entry: ImageSource | None = field(default=None, repr=False)

    def annotation(self) -> Annotation:
        """Return the labels and boxes.

        They are read on demand, so that a damaged annotation file fails only its own image.
        """
        if isinstance(self._source, Annotation):
            return self._source
        return self._source()

    def _image(self, upright: bool, pixel_range: PixelRange) -> Any:
        """Return a PIL image, or a tensor that has already been prepared for the model."""
        if self._entry is not None:
            return self._entry.image()
        return read_image(self.path, upright=upright, pixel_range=pixel_range)

    def _checksum(self) -> int:
        if self._entry is not None:
            return self._entry.checksum()
        return checksum_of(self.path)


class DatasetClass(NamedTuple):
    """This record describes one class of a data set.

    Attributes:
        position: Its index among the data set's classes, or None if their order is unknown.
        name: Its name in words.
    """

    position: int | None
    name: str


@dataclass(frozen=True, repr=False)
class Dataset:
    """A data set lists images and their classes. `read_dataset` returns one.

    Attributes:
        layout: The layout that was recognised, such as "imagenet" or "voc".
        root: The folder that was given.
        samples: The images, in a fixed order.
        classes: The position and the name of the class that each label stands for.
        split: The part that was read, if the data set has several.
        has_boxes: Whether any image has boxes.
        pixel_range: The values for black and white, as `read_image` takes them.
    """

    layout: str
    root: Path
    samples: Sequence[Sample]
    classes: Mapping[str, DatasetClass] = field(default_factory=dict)
    split: str | None = None
    has_boxes: bool = False
    pixel_range: PixelRange = None

    @property
    def class_names(self) -> list[str]:
        """Return the names in the data set's order. Folders are sorted, as by `ImageFolder`."""
        classes = sorted(self.classes.values(), key=lambda entry: entry.position or 0)
        return [entry.name for entry in classes]

    def __repr__(self) -> str:
        return f"Dataset({self.layout!r}, {len(self.samples)} images, {len(self.classes)} classes)"


def sample_name(folder: Path, path: Path) -> str:
    """Return an image's path relative to the folder, with forward slashes on every system.

    Bytes that are not UTF-8 are escaped, so that the name can be stored in a database.
    """
    relative_path = "/".join(path.parts[len(folder.parts) :])
    return relative_path.encode(errors="backslashreplace").decode()


def distinct(values: Iterable[_Value]) -> tuple[_Value, ...]:
    """Return the values in their order, without repeats."""
    return tuple(dict.fromkeys(values))


def boxes_in_input(
    annotation: Annotation,
    image_size: tuple[int, int],
    preprocessing: Preprocessing,
) -> list[Corners]:
    """Return the boxes in pixels of the model's input, after the image's resize and crop.

    The boxes are clipped to the input, and those that the crop removes are left out.

    Args:
        annotation: The image's annotation.
        image_size: The width and height of the image in its file.
        preprocessing: The model's preprocessing.
    """
    if not annotation.boxes:
        return []
    _check_same_orientation(annotation, image_size)
    image_width, image_height = image_size
    # The file may be a resized copy of the image that was annotated.
    annotated_width, annotated_height = annotation.size or image_size
    left, top, right, bottom = window(preprocessing, image_width, image_height)
    input_height, input_width = preprocessing.size

    def to_input_x(annotated_x: float) -> float:
        image_x = annotated_x * image_width / annotated_width
        return _share_of_interval(image_x, left, right) * input_width

    def to_input_y(annotated_y: float) -> float:
        image_y = annotated_y * image_height / annotated_height
        return _share_of_interval(image_y, top, bottom) * input_height

    visible_boxes = []
    for box in annotation.boxes:
        x0 = to_input_x(box.x0)
        y0 = to_input_y(box.y0)
        x1 = to_input_x(box.x1)
        y1 = to_input_y(box.y1)
        if min(x1 - x0, y1 - y0) > _THINNEST_BOX:
            visible_boxes.append((x0, y0, x1, y1))
    return visible_boxes


def may_be_turned(annotation: Annotation, image: Image.Image) -> bool:
    """Tell whether the boxes could have been drawn either before or after an EXIF rotation."""
    if not annotation.boxes:
        return False
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    # If the rotation changes the image's size, the size in the annotation settles the question.
    changes_size = orientation in _SIDEWAYS_ORIENTATIONS and image.width != image.height
    if changes_size and annotation.size:
        return False
    return orientation in _TURNED_ORIENTATIONS


def looks_resized(dataset: Dataset) -> bool:
    """Tell whether the images seem to be smaller copies of those that the boxes were drawn on.

    This concerns annotations that do not state their image's size. Several images are opened,
    since a box near the top left corner of the original fits into a smaller copy too.
    """
    step = max(len(dataset.samples) // _IMAGES_PROBED, 1)
    overflows = []
    for sample in dataset.samples[::step]:
        with suppress(OSError, ValueError):  # A damaged file is reported when it is evaluated.
            annotation = sample.annotation()
            if annotation.boxes and annotation.size is None:
                overflows.append(_any_box_overflows(annotation.boxes, stored_size(sample.path)))
    # One overflow is tolerated, since a few of CUB's original boxes pass the edge. ImageNet's
    # boxes never do, so there a single one is proof.
    n_always_allowed = 0 if dataset.layout == "imagenet" else 1
    return sum(overflows) > max(_ALLOWED_SHARE_OF_OVERFLOWS * len(overflows), n_always_allowed)


def _check_same_orientation(annotation: Annotation, image_size: tuple[int, int]) -> None:
    """Refuse boxes that were, or may have been, drawn on a rotated view of the stored image."""
    if annotation.may_be_turned:
        raise ValueError(
            "The image has an EXIF rotation, and nothing says whether its boxes were drawn before "
            "or after it. Save the image as it was annotated, without the EXIF field."
        )
    width, height = annotation.size or image_size
    if width != height and (height, width) == image_size:
        raise ValueError(
            f"The annotation is for {width:g}x{height:g} pixels, and the file holds them the other "
            "way round. Save the image with its EXIF rotation applied."
        )


def _share_of_interval(value: float, start: float, end: float) -> float:
    """Return how far the value lies from `start` towards `end`, clipped to [0, 1]."""
    share = (value - start) / (end - start)
    return min(max(share, 0), 1)


def _any_box_overflows(boxes: Sequence[Box], image_size: tuple[int, int]) -> bool:
    width, height = image_size
    return any(max(box.x1 - width, box.y1 - height) > _EDGE_TOLERANCE for box in boxes)
