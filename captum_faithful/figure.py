"""The figure of one image: a row of panels for each method."""

import io
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from torch import Tensor

from captum_common.panels import PANEL_INCHES, Row, draw_row


class Entry(NamedTuple):
    row: Row
    photo: Tensor
    class_name: str
    model_name: str


def draw_png(entries: Sequence[Entry]) -> bytes:
    size = (4 * PANEL_INCHES + 0.3, len(entries) * (PANEL_INCHES + 0.5))
    figure = Figure(figsize=size, layout="constrained")
    for axes, entry in zip(figure.subplots(len(entries), 4, squeeze=False), entries, strict=True):
        draw_row(axes, entry.row, entry.photo, shortened(entry.class_name, 32))
        axes[0].set_ylabel(textwrap.fill(entry.model_name, 36), fontsize=9, parse_math=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
