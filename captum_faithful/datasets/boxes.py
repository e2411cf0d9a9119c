"""Boxes, taken through the resize and crop that the image goes through."""

from contextlib import suppress

from PIL import ExifTags, Image

from ..images import stored_size
from ..models.preprocessing import Preprocessing, window
from .samples import Annotation, Dataset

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
