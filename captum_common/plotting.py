"""Showing a record: as a row of panels, or as a line of text.

A picture of several maps of one photo: a panel for each object, word or reference.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .batch import Axes as InputAxes
from .batch import channels_first
from .maps import min_max

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

PANEL_INCHES, ROW_INCHES = 2.7, 3.7
_SHOWN, _FRAMES = 4, 8


@dataclass(frozen=True)
class Row:
    """One example's explanation. Maps are channels-first."""

    method: str
    heat: Tensor
    mask: Tensor  # in [0, 1]: what the explained image keeps
    evidence: Tensor  # signed, or at the method's own resolution
    evidence_title: str
    confidence: float
    explained_confidence: float
    explained_title: str = "Explained image"
    heat_unit: str = "share of the pixel that is kept"
    evidence_unit: str = "\N{LEFTWARDS ARROW} against        for \N{RIGHTWARDS ARROW}"
    two_sided: bool = True
    quantity: str = "confidence"
    signed: bool = False  # the evidence is the map that was asked for


def draw_row(axes: Sequence["Axes"], row: Row, image: Tensor, label: str) -> None:
    """Draw the photo, the overlay, the explained image and the evidence on four axes."""
    photo = as_photo(image)
    height, width = photo.shape[:2]
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    grey = photo.mean(-1)
    axes[0].imshow(photo)
    draw_heat(axes[1], row, photo, row.heat_unit)
    axes[2].imshow(0.5 + plane(row.mask)[..., None] * (photo - 0.5))
    values = plane(row.evidence)
    limit = float(np.abs(values).max()) or 1.0
    axes[3].imshow(grey, cmap="gray", vmin=0, vmax=1)
    # One-sided values get half of the palette, so that red always means "for".
    low, palette = (-limit, "RdBu_r") if row.two_sided else (0.0, "Reds")
    evidence = axes[3].imshow(values, palette, vmin=low, vmax=limit, alpha=0.85, extent=extent)
    _colour_bar(axes[3], evidence, row.evidence_unit)
    for axis in axes:
        axis.set(xticks=[], yticks=[])
    _set_titles(axes, row, label)


def draw_heat(axis: "Axes", row: Row, photo: np.ndarray, unit: str) -> None:
    extent = axis.imshow(photo.mean(-1), cmap="gray", vmin=0, vmax=1).get_extent()
    if row.signed:
        values = plane(row.evidence)
        limit = float(np.abs(values).max()) or 1.0
        drawn = axis.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, alpha=0.7, extent=extent)
    else:
        drawn = axis.imshow(plane(row.heat), "inferno", alpha=0.65, extent=extent)
    _colour_bar(axis, drawn, row.evidence_unit if row.signed else unit)


def _draw_signal(axes: Sequence["Axes"], row: Row, signal: Tensor, label: str) -> None:
    lines = signal, row.heat[:1], row.mask * signal, row.evidence[:1]
    for axis, values in zip(axes, lines, strict=True):
        axis.plot(values.detach().cpu().float().T.numpy(), linewidth=1)
    _set_titles(axes, row, label)


def _set_titles(axes: Sequence["Axes"], row: Row, label: str) -> None:
    form = ".3f" if row.quantity == "confidence" else ".4g"
    titles = (
        f"{shortened(label, 32)}\n{row.quantity} {row.confidence:{form}}",
        row.method,
        f"{row.explained_title}\n{row.quantity} {row.explained_confidence:{form}}",
        row.evidence_title,
    )
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title, fontsize=10, parse_math=False)  # a class name may hold dollar signs


def _colour_bar(axis: "Axes", drawn: "AxesImage", unit: str) -> None:
    bar = axis.figure.colorbar(
        drawn, cax=axis.inset_axes((0.06, -0.07, 0.88, 0.04)), orientation="horizontal"
    )
    bar.set_label(unit, fontsize=8, labelpad=1)
    bar.ax.tick_params(labelsize=7, pad=1, length=2)
    bar.ax.locator_params(nbins=4)


class Plottable:
    """A record that can draw itself."""

    inputs: Tensor
    target: Tensor
    _axes: InputAxes

    def plot(
        self, example: int = 0, *, image: Tensor | None = None, label: str | None = None
    ) -> "Figure":
        """Draw one example as a pyplot figure, which a notebook shows and `plt.show()` opens.

        `image` is its photo in [0, 1], (C, H, W), or a clip or volume in the inputs' layout, and
        `label` its class. A volume is shown by its middle slice, a clip as a strip of frames, and a
        signal as lines.
        """
        from matplotlib import pyplot

        image = self._of(image[None], 0) if image is not None and image.ndim == 4 else image
        photo, row = self._of(self.inputs, example) if image is None else image, self._row(example)
        if is_clip := photo.ndim == 4 and "T" in (self._axes or ""):
            time = (self._axes or "").replace("C", "").index("T")
            heat, evidence, photo = (_strip(one, time) for one in (row.heat, row.evidence, photo))
            row = replace(row, heat=heat, mask=heat, evidence=evidence)
        shape, height = (
            ((4, 1), 2.2 * ROW_INCHES) if is_clip or photo.ndim == 2 else ((1, 4), ROW_INCHES)
        )
        figure, axes = pyplot.subplots(
            *shape, figsize=(4 * PANEL_INCHES, height), layout="constrained"
        )
        kind = "column" if row.quantity == "value" else "class"
        draw = _draw_signal if photo.ndim == 2 else draw_row
        draw(axes, row, photo, label or f"{kind} {int(self.target[example])}")
        return figure

    def _of(self, batch: Tensor, example: int) -> Tensor:
        """One example of a tensor of the record, channels-first."""
        return channels_first(batch, self._axes)[example]

    def _row(self, example: int) -> Row:
        raise NotImplementedError

    def _own_map(self) -> Tensor:
        """The attribution, on the method's own grid if it is the upsampling of one."""
        raise NotImplementedError


def brief(values: Tensor) -> str:
    """The first few values, for a repr that fits on a line."""
    shown = [f"{v:.3g}" if isinstance(v, float) else str(v) for v in values[:_SHOWN].tolist()]
    return f"[{', '.join(shown)}{', ...' if len(values) > _SHOWN else ''}]"


def first_to_last(names: Sequence[str]) -> str:
    """A run of layers by its ends, or the one name if there is only one."""
    return " to ".join(dict.fromkeys((names[0], names[-1])))


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _strip(clip: Tensor, time: int) -> Tensor:
    """Evenly spaced frames, side by side."""
    frames = clip.unbind(time)
    shown = torch.linspace(0, len(frames) - 1, min(len(frames), _FRAMES)).round().long()
    return torch.cat([frames[index] for index in shown], -1)


def _flat(values: Tensor) -> Tensor:
    """A volume is shown by its middle slice."""
    values = values.detach().cpu().float()
    return values[:, values.shape[1] // 2] if values.ndim == 4 else values


def plane(values: Tensor) -> np.ndarray:
    return _flat(values).mean(0).numpy()


def as_photo(image: Tensor) -> np.ndarray:
    image = _flat(image)
    if len(image) != 3:
        image = image.mean(0, keepdim=True).expand(3, -1, -1)
    if image.min() < 0 or image.max() > 1:
        image = min_max(image[None])[0]
    return image.permute(1, 2, 0).numpy()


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
