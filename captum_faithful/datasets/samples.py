"""What every reader returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from captum_common.identity import checksum_of

from ..images import PixelRange, read_image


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
