"""Boxes, taken through the resize and crop that the image goes through."""

from ..preprocessing import Preprocessing
from .samples import Annotation

Corners = tuple[float, float, float, float]
_SLACK = 2  # pixels


def boxes_as_seen(
    annotation: Annotation,
    label: str | None,
    image_size: tuple[int, int],
    preprocessing: Preprocessing,
) -> list[Corners]:
    """In the model's input: the label's boxes, or all if it has none. The crop may leave none."""
    boxes = [box for box in annotation.boxes if box.label == label] or annotation.boxes
    width, height = annotation.size or image_size
    beyond = (box.x1 > width + _SLACK or box.y1 > height + _SLACK for box in boxes)
    if annotation.boxes_must_fit and any(beyond):
        raise ValueError(
            f"A box reaches beyond this image of {width}x{height}. The CSV's boxes only fit the "
            "original files; for resized copies, use the XML annotations."
        )
    left, top, right, bottom = preprocessing.window(*image_size)
    rows, columns = preprocessing.size

    def across(x: float) -> float:
        return min(max((x * image_size[0] / width - left) / (right - left), 0), 1) * columns

    def down(y: float) -> float:
        return min(max((y * image_size[1] / height - top) / (bottom - top), 0), 1) * rows

    seen = [(across(box.x0), down(box.y0), across(box.x1), down(box.y1)) for box in boxes]
    return [(x0, y0, x1, y1) for x0, y0, x1, y1 in seen if x0 < x1 and y0 < y1]
