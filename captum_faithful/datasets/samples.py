"""What every reader returns.

Boxes, taken through the resize and crop that the image goes through.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from captum_common.storage import checksum_of

from ..images import PixelRange, read_image, stored_size
from ..models.preprocessing import Preprocessing, window


class Box(NamedTuple):
    """In pixels of the stored image, counted from 0 and half-open."""

    label: str
    x0: float
    y0: float
    x1: float
    y1: float


class Annotation(NamedTuple):
    """One image's labels, which are keys of `Dataset.classes`, and its boxes."""

    labels: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    size: tuple[float, float] | None = None
    """The width and height that the boxes refer to, if the annotation says."""
    may_be_turned: bool = False
    """Whether the file has an EXIF rotation, which the boxes may or may not follow."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One image. Its name is its path below the data set's images."""

    name: str
    path: Path
    _source: Annotation | Callable[[], Annotation] = field(default=Annotation(), repr=False)
    _entry: Any = field(default=None, repr=False)  # of a PyTorch Dataset, in place of the file

    def annotation(self) -> Annotation:
        """Read on demand, so that a damaged file concerns this image alone."""
        return self._source if isinstance(self._source, Annotation) else self._source()

    def _image(self, upright: bool, pixel_range: PixelRange) -> Any:
        """A photo, or a tensor that is the model's input already."""
        if self._entry:
            return self._entry.image()
        return read_image(self.path, upright=upright, pixel_range=pixel_range)

    def _checksum(self) -> int:
        return self._entry.checksum() if self._entry else checksum_of(self.path)


class DatasetClass(NamedTuple):
    position: int | None  # among all the data set's classes, if that is beyond doubt
    name: str


@dataclass(frozen=True, repr=False)
class Dataset:
    """What `read_dataset` returns.

    Attributes:
        layout: What it was recognised as, such as "imagenet" or "voc".
        root: The folder that was given.
        samples: In a fixed order.
        classes: For each label, its position and its name.
        split: The part that was read, if the data set has several.
        has_boxes: Whether any were found.
        pixel_range: As for `read_image`.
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
        """The names in the data set's own order. Folders are sorted, as `ImageFolder` does."""
        entries = sorted(self.classes.values(), key=lambda entry: entry.position or 0)
        return [entry.name for entry in entries]

    def __repr__(self) -> str:
        return f"Dataset({self.layout!r}, {len(self.samples)} images, {len(self.classes)} classes)"


def name_below(folder: Path, path: Path) -> str:
    """The same on every system, and fit for a database even if the bytes are not UTF-8."""
    return "/".join(path.parts[len(folder.parts) :]).encode(errors="backslashreplace").decode()


Corners = tuple[float, float, float, float]
_SLACK = 2  # pixels
_THINNEST = 0.25  # pixels: the window is measured to less than that
_IMAGES_PROBED = 40


def boxes_as_seen(
    annotation: Annotation,
    image_size: tuple[int, int],
    preprocessing: Preprocessing,
) -> list[Corners]:
    """In the model's input: clipped to it, and without those that the crop leaves nothing of."""
    if not (boxes := annotation.boxes):
        return []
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
    left, top, right, bottom = window(preprocessing, *image_size)
    rows, columns = preprocessing.size

    def across(x: float) -> float:
        return min(max((x * image_size[0] / width - left) / (right - left), 0), 1) * columns

    def down(y: float) -> float:
        return min(max((y * image_size[1] / height - top) / (bottom - top), 0), 1) * rows

    seen = [(across(box.x0), down(box.y0), across(box.x1), down(box.y1)) for box in boxes]
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in seen if min(x1 - x0, y1 - y0) > _THINNEST]


def may_be_turned(annotation: Annotation, image: Image.Image) -> bool:
    """Only an annotation's size can tell which frame it is in, and only for a quarter turn."""
    turn = image.getexif().get(ExifTags.Base.Orientation) if annotation.boxes else None
    told = turn in range(5, 9) and annotation.size and image.width != image.height
    return turn in range(2, 9) and not told


def looks_resized(dataset: Dataset) -> bool:
    """Whether the images are too small for boxes that do not say which size they are for.

    One image cannot tell, since a box well inside the original may fit a copy too.
    """
    beyond = []
    for sample in dataset.samples[:: max(len(dataset.samples) // _IMAGES_PROBED, 1)]:
        with suppress(OSError, ValueError):
            annotation = sample.annotation()
            if annotation.boxes and annotation.size is None:
                width, height = stored_size(sample.path)
                excess = max(max(box.x1 - width, box.y1 - height) for box in annotation.boxes)
                beyond.append(excess > _SLACK)
    # A few of CUB's own boxes pass the edge; none of ImageNet's does.
    return sum(beyond) > max(0.2 * len(beyond), dataset.layout != "imagenet")
