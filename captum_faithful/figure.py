"""The figure of one image: a row of panels for each method."""

import io
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from torch import Tensor

from captum_common.attributions import soft_map, summed_map
from captum_common.classifier import Classifier
from captum_common.panels import PANEL_INCHES, Row, draw_row

from .runner import Outcome, Runner


class Entry(NamedTuple):
    row: Row
    photo: Tensor
    class_name: str
    model_name: str


def panels(runner: Runner, outcome: Outcome, image: Tensor, target: int) -> Row:
    """What to draw. For a method that returns only a map, the confidences are measured here."""
    if outcome.record is not None:
        return outcome.record._row(0)
    summed = summed_map(outcome.map[None], 1, image.shape[2:]).to(image.device)
    soft = soft_map(summed, "positive")
    model = Classifier(runner.model.module, image, output=runner.output, batch_size=1)
    with model.session():
        clean, explained = (
            model.score_clean(),
            model.score_masked(lambda _: soft, model.examples),
        )
    return Row(
        runner.display_name,
        heat=soft[0],
        mask=soft[0],
        evidence=summed[0],
        evidence_title="Raw values\npositive (red), negative (blue)",
        confidence=float(clean[0, target].sigmoid()),
        explained_confidence=float(explained[0, target].sigmoid()),
    )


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
