"""This module shows explanations to people, as figures and as short pieces of text.

There are two kinds of figure. `draw_row` shows one explanation in four pictures. `draw_panels`
shows several maps of one photo, with a panel for each object, word or reference of a task.

matplotlib is slow to import, so it is imported only when a figure is drawn.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .arguments import Tensors, single
from .axes import Axes as Layout
from .axes import channels_first
from .maps import min_max

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

# These are the width of one picture, and the height of a row with its titles and colour bars.
PANEL_INCHES = 2.7
ROW_INCHES = 3.7
# The four pictures of a clip or a signal are wide, so they are stacked in a figure of this height.
_STACK_INCHES = 2.2 * ROW_INCHES
# A panel needs this much height beyond its photo, for its title and its colour bar.
_TEXT_INCHES = 0.95
# A panel's photo is drawn at most this many times as tall as it is wide.
_TALLEST_ASPECT = 2
# These limits keep a figure, and the repr of a record, narrow enough for a screen.
_MOST_PANELS_PER_LINE = 5
_MOST_FRAMES = 8
_MOST_VALUES_IN_REPR = 4
# About this many characters fit above one picture.
_LABEL_LENGTH = 32
_TITLE_LINE_LENGTH = 34
# Evidence for the target is red, and evidence against it is blue.
SIGNED_PALETTE = "RdBu_r"
# Boxes and regions are outlined in cyan, which none of the colour maps contains.
_OUTLINE_COLOUR = "#00e5ff"
_OUTLINE_WIDTH = 1.2
# A colour bar lies below its picture, at (left, bottom, width, height) in shares of the picture.
_COLOUR_BAR_BOUNDS = (0.06, -0.07, 0.88, 0.04)
# Channels that differ by less than this share, as a grey photo's do, differ only by rounding.
_ROUNDING = 3e-3


@dataclass(frozen=True, kw_only=True)
class Row:
    """A row holds what is drawn of one example's explanation. Its maps are channels-first.

    Attributes:
        method: The name of the method.
        heat: The map that is laid over the photo.
        inputs: The example as the model got it.
        explained_input: What the model got for `explained_confidence`. A bottleneck hides tokens
            and not pixels, so it has none, and `kept` is drawn in its place.
        kept: The share of each pixel's token that a bottleneck lets through, in [0, 1].
        evidence: The method's raw map, which may be signed or have a lower resolution.
        evidence_title: The title of the evidence's picture.
        confidence: The model's confidence in the target, for the clean input.
        explained_confidence: Its confidence for the explained image.
        explained_title: The title of the explained image.
        heat_unit: The label of the heat map's colour bar.
        evidence_unit: The label of the evidence's colour bar.
        two_sided: Whether the evidence can be negative.
        quantity: The word for the two confidences, which may be other values of the model.
        signed: Whether the user asked for the signed map. If so, the evidence is laid over the
            photo in the place of `heat`.
    """

    method: str
    heat: Tensor
    inputs: Tensor
    explained_input: Tensor | None = None
    kept: Tensor | None = None
    evidence: Tensor
    evidence_title: str
    confidence: float
    explained_confidence: float
    explained_title: str = "Explained image"
    heat_unit: str = "share of the pixel that is kept"
    evidence_unit: str = "\N{LEFTWARDS ARROW} against        for \N{RIGHTWARDS ARROW}"
    two_sided: bool = True
    quantity: str = "confidence"
    signed: bool = False


@dataclass(frozen=True)
class Panel:
    """A panel is one picture in a task's figure: a photo, and whatever is drawn over it.

    Attributes:
        photo: The photo, (C, H, W).
        title: The text above it.
        row: The explanation whose map is laid over the photo.
        boxes: The boxes to outline, (n, 4), as (left, top, right, bottom) in the photo's pixels.
        region: A boolean mask to outline.
    """

    photo: Tensor
    title: str
    row: Row | None = None
    boxes: Tensor | None = None
    region: Tensor | None = None


class Plottable:
    """This is the base class of the records that can draw themselves."""

    inputs: Tensors
    target: Tensor
    _axes: Layout

    def plot(
        self, example: int = 0, *, image: Tensor | None = None, label: str | None = None
    ) -> "Figure":
        """Draw one example as a pyplot figure, which a notebook shows and `plt.show()` opens.

        A volume is shown by its middle slice, a clip as a strip of frames, and a signal as lines.

        Args:
            example: The example's position in the batch.
            image: Its photo in [0, 1], as (C, H, W), or a clip or a volume in the inputs' layout.
                None draws the input, rescaled.
            label: The name of its class. None shows the target's number.
        """
        from matplotlib import pyplot

        photo = self._photo_to_draw(example, image)
        row = self._row(example)
        layout = self._axes or ""
        is_signal = photo.ndim == 2
        is_clip = photo.ndim == 4 and "T" in layout
        if is_clip:
            time_axis = _time_axis(layout)
            photo = _film_strip(photo, time_axis)
            row = _as_film_strips(row, time_axis)

        width = 4 * PANEL_INCHES
        if is_clip or is_signal:
            figure, axes = pyplot.subplots(4, figsize=(width, _STACK_INCHES), layout="constrained")
        else:
            figure, axes = pyplot.subplots(1, 4, figsize=(width, ROW_INCHES), layout="constrained")

        label = label or self._default_label(example, row.quantity)
        if is_signal:
            _draw_signal(axes, row, photo, label)
        else:
            draw_row(axes, row, photo, label)
        return figure

    def _default_label(self, example: int, quantity: str) -> str:
        noun = "column" if quantity == "value" else "class"
        return f"{noun} {int(self.target[example])}"

    def _photo_to_draw(self, example: int, image: Tensor | None) -> Tensor:
        """Return the user's image, or else the example's input, with its channels first."""
        if image is None:
            return self._channels_first_example(self.inputs, example)
        is_clip_or_volume = image.ndim == 4
        if is_clip_or_volume:
            return self._channels_first_example(image[None], 0)
        return image

    def _channels_first_example(self, batch: Tensors, example: int) -> Tensor:
        """Return one example of a tensor in the inputs' layout, with its channels first."""
        return channels_first(single(batch, "inputs"), self._axes)[example]

    def _row(self, example: int) -> Row:
        """Return what is drawn of this example."""
        raise NotImplementedError

    def _map_on_grid(self) -> Tensor:
        """Return the attribution as it was before it was enlarged to the size of the inputs."""
        raise NotImplementedError


def draw_row(axes: Sequence["Axes"], row: Row, image: Tensor, label: str) -> None:
    """Draw the photo, the heat map, the explained image and the evidence on four axes."""
    photo_axis, heat_axis, explained_axis, evidence_axis = axes
    photo = _as_rgb(image)
    photo_axis.imshow(photo)
    _draw_heat(heat_axis, row, photo, row.heat_unit)
    explained_axis.imshow(_explained_photo(row, photo))
    _draw_evidence(evidence_axis, row, photo, two_sided=row.two_sided, opacity=0.85)
    for axis in axes:
        axis.set(xticks=[], yticks=[])
    _set_titles(axes, row, label)


def draw_panels(figure: "Figure", groups: Sequence[Sequence[Panel]]) -> "Figure":
    """Resize the figure and fill it with the panels. Each group starts on a new line."""
    lines = []
    for group in groups:
        for start in range(0, len(group), _MOST_PANELS_PER_LINE):
            lines.append(group[start : start + _MOST_PANELS_PER_LINE])

    n_columns = max(len(line) for line in lines)
    first_panel = lines[0][0]
    height, width = first_panel.photo.shape[-2:]
    line_inches = PANEL_INCHES * min(height / width, _TALLEST_ASPECT) + _TEXT_INCHES
    figure.set_size_inches(n_columns * PANEL_INCHES, len(lines) * line_inches)

    for line_number, line in enumerate(lines):
        # matplotlib numbers the places in a grid from 1, in reading order.
        first_place = line_number * n_columns + 1
        for place, panel in enumerate(line, start=first_place):
            _draw_panel(figure.add_subplot(len(lines), n_columns, place), panel)
    return figure


def draw_signed_map(axis: "Axes", image: Tensor, evidence: Tensor, largest: float) -> None:
    """Lay signed evidence over a grey image, both channels-first, on a scale of +-`largest`."""
    extent = _draw_in_grey(axis, _as_rgb(image)).get_extent()
    plane = _as_plane(evidence)
    axis.imshow(plane, SIGNED_PALETTE, vmin=-largest, vmax=largest, alpha=0.7, extent=extent)
    axis.set(xticks=[], yticks=[])


def brief(values: Tensor) -> str:
    """Return the first few values as text, for a repr that fits on a line."""
    shown = values[:_MOST_VALUES_IN_REPR].tolist()
    texts = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in shown]
    if len(values) > _MOST_VALUES_IN_REPR:
        texts.append("...")
    return f"[{', '.join(texts)}]"


def first_to_last(names: Sequence[str]) -> str:
    """Describe a run of layers by its ends, as in "blocks.4 to blocks.11"."""
    if names[0] == names[-1]:
        return names[0]
    return f"{names[0]} to {names[-1]}"


def shortened(text: str, width: int) -> str:
    """Cut a text that is longer than `width` characters, and end it with dots."""
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def _explained_photo(row: Row, photo: np.ndarray) -> np.ndarray:
    """Return the explained input in the photo's colours, (H, W, 3).

    A record does not know the normalisation, which decides whether zero is black or grey. So the
    linear map from the input's channels to the photo's is measured on the pair itself.
    """
    if row.explained_input is None:
        assert row.kept is not None
        return 0.5 + _as_plane(row.kept)[..., None] * (photo - 0.5)
    inputs = _as_2d_on_cpu(row.inputs).flatten(1).T.numpy()
    explained_input = _as_2d_on_cpu(row.explained_input).flatten(1).T.numpy()
    # The offset is as large as the inputs, so that it never counts as rounding.
    offset = np.full(len(inputs), np.abs(inputs).max())
    inputs_and_offset = np.column_stack([inputs, offset])
    coefficients = np.linalg.lstsq(inputs_and_offset, photo.reshape(-1, 3), rcond=_ROUNDING)[0]
    change = (explained_input - inputs) @ coefficients[:-1]
    return (photo + change.reshape(photo.shape)).clip(0, 1)


def _draw_signal(axes: Sequence["Axes"], row: Row, signal: Tensor, label: str) -> None:
    """Draw the four pictures of `draw_row` as curves, for a signal of shape (C, T)."""
    assert row.explained_input is not None, "only the MHE family explains signals"
    # A map is the same in every channel, so only its first channel is drawn.
    pictures = (signal, row.heat[:1], row.explained_input, row.evidence[:1])
    for axis, curves in zip(axes, pictures, strict=True):
        axis.plot(curves.detach().cpu().float().T.numpy(), linewidth=1)
    _set_titles(axes, row, label)


def _draw_panel(axis: "Axes", panel: Panel) -> None:
    photo = _as_rgb(panel.photo)
    height, width = photo.shape[:2]
    if panel.row is None:
        axis.imshow(photo)
    else:
        _draw_heat(axis, panel.row, photo, f"{panel.row.method}: {panel.row.heat_unit}")
    if panel.boxes is not None:
        _outline_boxes(axis, panel.boxes)
    if panel.region is not None:
        _outline_region(axis, panel.region, height, width)
    _set_title(axis, textwrap.fill(panel.title, _TITLE_LINE_LENGTH, max_lines=3, placeholder="..."))
    # An outline that leaves the photo must not widen the view.
    axis.set(xticks=[], yticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))


def _outline_boxes(axis: "Axes", boxes: Tensor) -> None:
    # A box counts from the corner of the first pixel, and matplotlib from that pixel's centre.
    for left, top, right, bottom in (boxes - 0.5).tolist():
        corners_x = [left, right, right, left, left]
        corners_y = [top, top, bottom, bottom, top]
        axis.plot(corners_x, corners_y, color=_OUTLINE_COLOUR, linewidth=_OUTLINE_WIDTH)


def _outline_region(axis: "Axes", region: Tensor, height: int, width: int) -> None:
    """Draw the border of a boolean mask, (h, w), stretched over a photo of this size.

    The mask may have leading axes of length 1.
    """
    axis.contour(
        _as_plane(region.squeeze()[None]),
        levels=[0.5],
        colors=_OUTLINE_COLOUR,
        linewidths=_OUTLINE_WIDTH,
        extent=(0, width, 0, height),
    )


def _draw_heat(axis: "Axes", row: Row, photo: np.ndarray, unit: str) -> None:
    """Lay the map that the user asked for over a greyscale copy of the photo."""
    if row.signed:
        _draw_evidence(axis, row, photo, two_sided=True, opacity=0.7)
        return
    extent = _draw_in_grey(axis, photo).get_extent()
    overlay = axis.imshow(_as_plane(row.heat), "inferno", alpha=0.65, extent=extent)
    _add_colour_bar(axis, overlay, unit)


def _draw_evidence(
    axis: "Axes", row: Row, photo: np.ndarray, *, two_sided: bool, opacity: float
) -> None:
    """Lay the evidence over a greyscale photo: red for the target, and blue against it."""
    evidence = _as_plane(row.evidence)
    highest = float(np.abs(evidence).max())
    if highest == 0:
        # A colour scale needs a range, even for a map of zeros.
        highest = 1.0
    lowest = -highest if two_sided else 0.0
    palette = SIGNED_PALETTE if two_sided else "Reds"
    extent = _draw_in_grey(axis, photo).get_extent()
    overlay = axis.imshow(
        evidence, palette, vmin=lowest, vmax=highest, alpha=opacity, extent=extent
    )
    _add_colour_bar(axis, overlay, row.evidence_unit)


def _draw_in_grey(axis: "Axes", photo: np.ndarray) -> "AxesImage":
    return axis.imshow(photo.mean(-1), cmap="gray", vmin=0, vmax=1)


def _add_colour_bar(axis: "Axes", overlay: "AxesImage", unit: str) -> None:
    bar_axis = axis.inset_axes(_COLOUR_BAR_BOUNDS)
    bar = axis.figure.colorbar(overlay, cax=bar_axis, orientation="horizontal")
    bar.set_label(unit, fontsize=8, labelpad=1)
    bar.ax.tick_params(labelsize=7, pad=1, length=2)
    bar.ax.locator_params(nbins=4)


def _set_titles(axes: Sequence["Axes"], row: Row, label: str) -> None:
    """Give each of a row's four pictures its title."""
    number_format = ".3f" if row.quantity == "confidence" else ".4g"
    titles = (
        f"{shortened(label, _LABEL_LENGTH)}\n{row.quantity} {row.confidence:{number_format}}",
        row.method,
        f"{row.explained_title}\n{row.quantity} {row.explained_confidence:{number_format}}",
        row.evidence_title,
    )
    for axis, title in zip(axes, titles, strict=True):
        _set_title(axis, title)


def _set_title(axis: "Axes", title: str) -> None:
    # A class's name may hold dollar signs, which matplotlib would take for a formula.
    axis.set_title(title, fontsize=10, parse_math=False)


def _time_axis(layout: str) -> int:
    """Return the axis of time in one channels-first example of a layout such as "BTCHW"."""
    spatial_letters = layout.replace("B", "").replace("C", "")
    return 1 + spatial_letters.index("T")


def _as_film_strips(row: Row, time_axis: int) -> Row:
    assert row.explained_input is not None, "only the MHE family explains clips"
    return replace(
        row,
        heat=_film_strip(row.heat, time_axis),
        inputs=_film_strip(row.inputs, time_axis),
        explained_input=_film_strip(row.explained_input, time_axis),
        evidence=_film_strip(row.evidence, time_axis),
    )


def _film_strip(clip: Tensor, time_axis: int) -> Tensor:
    """Return evenly spaced frames of a clip side by side, as one wide image."""
    frames = clip.unbind(time_axis)
    n_shown = min(len(frames), _MOST_FRAMES)
    indices = torch.linspace(0, len(frames) - 1, n_shown).round().long()
    return torch.cat([frames[index] for index in indices], dim=-1)


def _as_rgb(image: Tensor) -> np.ndarray:
    """Return a channels-first image as matplotlib takes it, (H, W, 3) in [0, 1]."""
    image = _as_2d_on_cpu(image)
    if len(image) != 3:
        image = image.mean(0, keepdim=True).expand(3, -1, -1)
    if image.min() < 0 or image.max() > 1:
        image = min_max(image[None])[0]
    return image.permute(1, 2, 0).numpy()


def _as_plane(values: Tensor) -> np.ndarray:
    """Return the mean over the channels of a channels-first map, (H, W)."""
    return _as_2d_on_cpu(values).mean(0).numpy()


def _as_2d_on_cpu(values: Tensor) -> Tensor:
    """Return an image, or the middle slice of a volume, as float32 of shape (C, H, W)."""
    values = values.detach().cpu().float()
    if values.ndim == 4:
        depth = values.shape[1]
        return values[:, depth // 2]
    return values
