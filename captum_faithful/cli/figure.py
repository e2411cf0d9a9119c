"""The figure of one image: a row of panels for each method."""

import io
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from torch import Tensor

from captum_common.forward import Forward
from captum_common.maps import soft_map, summed_map
from captum_common.panels import Panel, draw_panels
from captum_common.plotting import PANEL_INCHES, ROW_INCHES, Row, draw_row, shortened

from ..methods.runner import Maps, Runner


class Entry(NamedTuple):
    row: Row
    photo: Tensor
    class_name: str
    model_name: str


def panels(runner: Runner, maps: Maps, image: Tensor, target: int) -> Row:
    """What to draw. For a method that returns only a map, the confidences are measured here."""
    if maps.record is not None:
        return maps.record._row(0)
    summed = summed_map(maps.map[None], 1, image.shape[2:]).to(image.device)
    soft = soft_map(summed, "positive")
    with Forward(runner.model.module, image, target=[target], output=runner.output) as forward:
        clean, explained = (
            forward.read_clean(),
            forward.read_masked(lambda _: soft, forward.examples),
        )
    return Row(
        runner.display_name,
        heat=soft[0],
        mask=soft[0],
        evidence=summed[0],
        evidence_title="Raw values",
        quantity=forward.quantity,
        confidence=float(clean.value),
        explained_confidence=float(explained.value),
    )


def draw_png(entries: Sequence[Entry]) -> bytes:
    size = (4 * PANEL_INCHES + 0.3, len(entries) * ROW_INCHES)
    figure = Figure(figsize=size, layout="constrained")
    for axes, entry in zip(figure.subplots(len(entries), 4, squeeze=False), entries, strict=True):
        draw_row(axes, entry.row, entry.photo, shortened(entry.class_name, 32))
        axes[0].set_ylabel(textwrap.fill(entry.model_name, 36), fontsize=9, parse_math=False)
    return _as_png(figure)


def draw_task_png(groups: Sequence[Sequence[Panel]]) -> bytes:
    return _as_png(draw_panels(Figure(layout="constrained"), groups))


def _as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
