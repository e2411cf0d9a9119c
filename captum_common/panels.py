"""A picture of several maps of one photo: a panel for each object, word or reference."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from .plotting import PANEL_INCHES, Row, as_photo, draw_heat, plane

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PER_LINE, _MARK = 5, "#00e5ff"
_TEXT_INCHES = 0.95


@dataclass(frozen=True)
class Panel:
    photo: Tensor
    title: str
    row: Row | None = None  # whose map lies over the photo
    boxes: Tensor | None = None  # (n, 4), in the photo's pixels
    region: Tensor | None = None  # boolean, to outline


def draw_panels(figure: "Figure", groups: Sequence[Sequence[Panel]]) -> "Figure":
    """Each group starts a line of its own."""
    lines = [g[i : i + _PER_LINE] for g in groups for i in range(0, len(g), _PER_LINE)]
    n_columns, (height, width) = max(map(len, lines)), lines[0][0].photo.shape[-2:]
    line_inches = PANEL_INCHES * min(height / width, 2) + _TEXT_INCHES
    figure.set_size_inches(n_columns * PANEL_INCHES, len(lines) * line_inches)
    for y, line in enumerate(lines):
        for x, panel in enumerate(line):
            _draw(figure.add_subplot(len(lines), n_columns, y * n_columns + x + 1), panel)
    return figure


def _draw(axis: "Axes", panel: Panel) -> None:
    photo = as_photo(panel.photo)
    height, width = photo.shape[:2]
    if panel.row is None:
        axis.imshow(photo)
    else:
        draw_heat(axis, panel.row, photo, f"{panel.row.method}: {panel.row.heat_unit}")
    for x0, y0, x1, y1 in [] if panel.boxes is None else (panel.boxes - 0.5).tolist():
        axis.plot([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], color=_MARK, linewidth=1.2)
    if panel.region is not None:
        inside = plane(panel.region.reshape(1, *panel.region.squeeze().shape))
        axis.contour(inside, [0.5], colors=_MARK, linewidths=1.2, extent=(0, width, 0, height))
    title = textwrap.fill(panel.title, 34, max_lines=3, placeholder="...")
    axis.set_title(title, fontsize=10, parse_math=False)
    axis.set(xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
