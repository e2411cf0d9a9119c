"""What a worker is given for each image of a batch, and what it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..datasets import Sample
from ..datasets.boxes import Corners
from .scoring import MetricResult
from .stored_maps import StoredMap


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
