"""This module measures which part of the image a model's grids cover, and draws maps there.

A model may crop or pad the image before its first layer. Its grids then cover less or more than the
image, and a map that is stretched over the whole image would be misplaced. Deep tokens look at too
much of the image to show that. So it is measured at the *stem*, which is the first layer that
combines pixels. The later grids cover what the stem's grid does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..maps import along_axes, resize
from .responses import Response

# A row of cells counts if its tokens have responded this strongly on average (see `Response`).
_LEAST_WEIGHT = 0.05
# Two frames are alike if no edge differs by more than this share of the image.
_ALIKE = 0.03
# Places that differ by under this share of their whole range show the same row of the image.
_SAME_PLACE = 1e-3


class Span(NamedTuple):
    """A span says where a grid starts and stops along one axis. The image runs from 0 to 1."""

    start: float = 0.0
    stop: float = 1.0

    @property
    def length(self) -> float:
        return self.stop - self.start


class Frame(NamedTuple):
    """A frame is the rectangle that a grid covers. By default, that is exactly the image."""

    down: Span = Span()
    across: Span = Span()

    def is_like(self, other: "Frame") -> bool:
        return bool((torch.tensor(self) - torch.tensor(other)).abs().max() <= _ALIKE)

    def within(self, response: Response) -> Response:
        """Return the response with places that run from -1 to 1 across the frame."""
        starts, stops = response.places.new_tensor(self).T
        places = (response.places + 1 - starts - stops) / (stops - starts)
        return response._replace(places=places)

    def on_pixels(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Enlarge maps, (B, C, h, w), onto an image. What lies outside the frame gets zero."""
        height, width = size
        top, bottom = (round(edge * height) for edge in self.down)
        left, right = (round(edge * width) for edge in self.across)
        enlarged = resize(maps, (bottom - top, right - left))
        # A negative margin cuts off what the model has padded.
        return functional.pad(enlarged, (left, width - right, top, height - bottom))

    def on_cells(self, maps: Tensor) -> Tensor:
        """Return maps, (B, C, h, w), on cells of about the same size that cover just the image."""
        if self == WHOLE_IMAGE:
            return maps
        overlaps = list(map(_overlaps, self, maps.shape[2:]))
        return along_axes(maps.flatten(0, 1), overlaps).unflatten(0, maps.shape[:2])


WHOLE_IMAGE = Frame()


def measure_frame(response: Response, patches: Tensor, reaches: Sequence[float]) -> Frame | None:
    """Return the frame of a stem's grid, or None if its places do not rise evenly along it.

    Args:
        response: Where the stem's tokens look.
        patches: The index of each cell's token, (rows, columns).
        reaches: How many cells a token sees beyond its centre, down and across. An edge that lies
            so near to the image's counts as the image's, since no pixel is left out.
    """
    weights = response.weights[patches]
    y, x = response.places[patches].unbind(-1)
    down = _span((y + 1) / 2, weights, reaches[0])
    across = _span((x.T + 1) / 2, weights.T, reaches[1])
    if down is None or across is None:
        return None
    return Frame(down, across)


def _span(places: Tensor, weights: Tensor, reach: float) -> Span | None:
    """Return the span of a grid's rows, from its cells' places along that axis and weights."""
    n_rows = len(places)
    (rows,) = torch.where(weights.mean(1) >= _LEAST_WEIGHT * weights.mean(1).max())
    row_places = (weights * places).sum(1)[rows] / weights.sum(1)[rows]
    if len(rows) < 2 or not row_places.isfinite().all():
        return Span()

    # Padding may mirror the image or repeat its edge. The image itself lies between the last row
    # that shows its top, and the first that shows its bottom.
    lowest, highest = row_places.aminmax()
    margin = _SAME_PLACE * (highest - lowest)
    first = int(torch.where(row_places <= lowest + margin)[0][-1])
    last = int(torch.where(row_places >= highest - margin)[0][0])
    if last <= first:
        return None
    # The rows at either end see a part of the image only, which pulls their places inwards.
    n_partial = min(round(reach), (last - first - 1) // 4)
    inner = slice(first + n_partial, last + 1 - n_partial)

    centres = rows[inner] + 0.5
    design = torch.stack([torch.ones_like(centres), centres], 1).to(row_places)
    line = torch.linalg.lstsq(design, row_places[inner, None]).solution[:, 0]
    start, cell_length = line.tolist()
    tolerance = reach * cell_length
    if (design @ line - row_places[inner]).abs().mean() > tolerance:
        return None
    stop = start + n_rows * cell_length
    return Span(
        start=0.0 if abs(start) <= tolerance else start,
        stop=1.0 if abs(stop - 1) <= tolerance else stop,
    )


def _overlaps(span: Span, n_cells: int) -> Tensor:
    """Return the share of each of the image's cells that each of the span's cells covers."""
    n_image_cells = max(round(n_cells / span.length), 1)
    image_edges = torch.linspace(0, 1, n_image_cells + 1)[:, None]
    edges = torch.linspace(span.start, span.stop, n_cells + 1)
    stops = torch.minimum(image_edges[1:], edges[1:])
    starts = torch.maximum(image_edges[:-1], edges[:-1])
    return (stops - starts).clamp(min=0) * n_image_cells
