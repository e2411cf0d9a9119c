"""This module draws the effects of one example: bars for a table, and coloured words for a text.

A tuple of inputs gets a panel for each tensor, and all of them share one scale. matplotlib is slow
to import, so it is imported only when a figure is drawn.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from .packing import Segment, one_for_each
from .plotting import SIGNED_PALETTE, draw_signed_map, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

Names = Sequence[str] | tuple[Sequence[str] | None, ...] | None

_WIDTH_INCHES = 8.0
# The title and the colour bar need this much height, and the axis of a chart the second number.
_FRAME_INCHES = 1.1
_AXIS_INCHES = 0.5
_LINE_INCHES = 0.28
_PICTURE_INCHES = 3.0
_MOST_BARS = 20
_LONGEST_NAME = 36
# Words are set in a font of fixed width, so that a line can be broken by counting characters.
_FONT_SIZE = 10
_CHARACTERS_PER_LINE = 88
# A word's text is white if its colour is further from neutral than this share of the scale.
_DARK_SHARE = 0.6


class _Chart(Protocol):
    """A chart shows one tensor of one example."""

    @property
    def inches(self) -> float:
        """Return the height that it needs."""

    def draw(self, axis: "Axes", colours: "ScalarMappable") -> None:
        """Draw it, with these colours for the effects."""


def draw_items(
    segments: Sequence[Segment],
    inputs: Sequence[Tensor],
    effects: Sequence[Tensor],
    errors: Sequence[Tensor],
    *,
    names: Names,
    title: str,
    unit: str,
) -> "Figure":
    """Return a pyplot figure of one example. The first four arguments have an entry per tensor."""
    from matplotlib import pyplot
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    each_names: Sequence[Any] = [names]
    if len(segments) > 1:
        each_names = one_for_each(names, "names", len(segments))
    effects = list(map(_effect_of_each_place, segments, effects))
    errors = list(map(_effect_of_each_place, segments, errors))
    charts = list(map(_chart, segments, inputs, effects, errors, each_names))
    # A colour scale needs a range, even if every effect is zero.
    largest = max(float(each.abs().max()) for each in effects) or 1.0
    colours = ScalarMappable(Normalize(-largest, largest), SIGNED_PALETTE)

    heights = [chart.inches for chart in charts]
    size = (_WIDTH_INCHES, sum(heights) + _FRAME_INCHES)
    figure, axes = pyplot.subplots(
        len(charts), figsize=size, height_ratios=heights, layout="constrained", squeeze=False
    )
    for axis, chart in zip(axes[:, 0], charts, strict=True):
        chart.draw(axis, colours)
    # Names may hold dollar signs, which matplotlib would take for a formula.
    figure.suptitle(title, fontsize=_FONT_SIZE + 1, parse_math=False)
    figure.colorbar(colours, ax=axes[-1], location="bottom", aspect=40, shrink=0.6, label=unit)
    return figure


def _effect_of_each_place(segment: Segment, values: Tensor) -> Tensor:
    """Add up what the channels of each place were credited with, and for an image its pixels."""
    if segment.channel_axis is None:
        return values.reshape(-1)
    if len(segment.shape) == 2:
        return values.sum(segment.channel_axis)
    places = segment.places(grid_size=None)
    sums = places.bincount(values.flatten())
    return sums[places].view(segment.shape)


def _chart(
    segment: Segment, values: Tensor, effects: Tensor, errors: Tensor, names: Sequence[str] | None
) -> _Chart:
    """Return the chart that suits one tensor."""
    if segment.channel_axis is not None and len(segment.shape) > 2:
        axis = segment.channel_axis
        return _Picture(values.movedim(axis, 0), effects.movedim(axis, 0))
    if names is not None and (isinstance(names, str) or len(names) != len(effects)):
        raise ValueError(
            f"names must be a list of {len(effects)} names, one for each column or token, padding "
            "included. For tokens, pass tokenizer.convert_ids_to_tokens(ids[example])."
        )
    is_sequence = segment.channel_axis is not None
    if is_sequence and names is None:
        return _Steps(effects)
    if is_sequence or (segment.vocabulary is not None and len(effects) > 1):
        words = values.tolist() if names is None else names
        return _Words.laid_out([str(word) for word in words], effects)
    columns = [f"column {number}" for number in range(len(effects))] if names is None else names
    return _Bars([str(name) for name in columns], values.reshape(-1), effects, errors)


class _Bars(NamedTuple):
    """This chart has a bar for each of the columns with the largest effects."""

    names: list[str]
    values: Tensor
    effects: Tensor
    errors: Tensor

    @property
    def inches(self) -> float:
        return _AXIS_INCHES + _LINE_INCHES * min(len(self.names), _MOST_BARS)

    def draw(self, axis: "Axes", colours: "ScalarMappable") -> None:
        order = self.effects.abs().argsort(descending=True, stable=True)[:_MOST_BARS]
        effects = self.effects[order].numpy()
        errors = self.errors[order].numpy()
        rows = range(len(order))
        axis.barh(
            rows,
            effects,
            xerr=errors if errors.any() else None,
            color=colours.to_rgba(effects),
            edgecolor="0.4",
            linewidth=0.5,
        )
        labels = [
            f"{shortened(self.names[column], _LONGEST_NAME)} = {self.values[column].item():.4g}"
            for column in order.tolist()
        ]
        axis.set_yticks(rows, labels, parse_math=False)
        axis.set_ylim(len(order) - 0.5, -0.5)
        axis.axvline(0, color="0.3", linewidth=0.8)
        axis.spines[["top", "right"]].set_visible(False)
        if len(self.names) > len(order):
            axis.set_xlabel(f"the {len(order)} largest of {len(self.names)} columns")


class _Word(NamedTuple):
    """A word stands on a line, where it starts after so many characters."""

    text: str
    effect: float
    line: int
    start: int


class _Words(NamedTuple):
    """This chart is a text in which each word lies on the colour of its effect."""

    words: list[_Word]

    @classmethod
    def laid_out(cls, texts: list[str], effects: Tensor) -> "_Words":
        """Break the text into lines, and leave out the padding at its end."""
        n_shown = len(texts)
        while n_shown > 1 and effects[n_shown - 1] == 0 and texts[n_shown - 1] == texts[-1]:
            n_shown -= 1
        if n_shown == len(texts) - 1:
            # A single last token without an effect may be a real word.
            n_shown += 1
        words = []
        line = 0
        start = 0
        for text, effect in zip(texts[:n_shown], effects.tolist(), strict=False):
            text = shortened(text.replace("\n", "\\n"), _LONGEST_NAME)
            if start + len(text) > _CHARACTERS_PER_LINE:
                line += 1
                start = 0
            words.append(_Word(text, effect, line, start))
            start += len(text) + 1
        return cls(words)

    @property
    def inches(self) -> float:
        return _LINE_INCHES * (self.words[-1].line + 2)

    def draw(self, axis: "Axes", colours: "ScalarMappable") -> None:
        axis.set(xlim=(0, _CHARACTERS_PER_LINE), ylim=(self.words[-1].line + 1, -1))
        axis.set_axis_off()
        _, largest = colours.get_clim()
        for word in self.words:
            axis.text(
                word.start,
                word.line,
                word.text,
                color="white" if abs(word.effect) > _DARK_SHARE * largest else "black",
                bbox={"facecolor": colours.to_rgba(np.array(word.effect)), "lw": 0, "pad": 2},
                family="monospace",
                fontsize=_FONT_SIZE,
                verticalalignment="center",
                parse_math=False,
                in_layout=False,
            )


class _Steps(NamedTuple):
    """This chart has a bar for each step of a sequence whose steps have no names."""

    effects: Tensor

    @property
    def inches(self) -> float:
        return _PICTURE_INCHES / 2

    def draw(self, axis: "Axes", colours: "ScalarMappable") -> None:
        effects = self.effects.numpy()
        axis.bar(range(len(effects)), effects, color=colours.to_rgba(effects))
        axis.set_xlabel("position")


class _Picture(NamedTuple):
    """This chart lays the effects over an image. Both are channels-first."""

    image: Tensor
    effects: Tensor

    @property
    def inches(self) -> float:
        return _PICTURE_INCHES

    def draw(self, axis: "Axes", colours: "ScalarMappable") -> None:
        _, largest = colours.get_clim()
        draw_signed_map(axis, self.image, self.effects, largest)
