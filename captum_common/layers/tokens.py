"""This module tells where in the image each token of a layer lies.

A `TokenMap` holds the answer for one layer, and converts between that layer's output and an image.
It is found from the tokens' "responses" to faint changes of the image, which show where each token
looks (see `responses.py`).
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_choice, check_integer
from .frames import WHOLE_IMAGE, Frame
from .responses import Arrangement, GridSize, Response, arrange
from .tracing import ModuleCall

# These are the orders that the axes of a layer's output may have. B is the batch, T the tokens,
# D the channels, and H and W the rows and the columns of a grid.
AXES = ("BTD", "TBD", "BDT", "BHWD", "BDHW")
# `Arrangement.fit` rates an order of the tokens, up to 1. On a convolution's grid, the row-by-row
# order is given this rating without a test, so a measured order must reach it to win.
_PRESUMED_FIT = 0.85

# These are one or two independent measurements of a layer. Each maps an axis that may hold the
# channels, 1 or -1, to the tokens' response if it does.
Measurements = Sequence[Mapping[int, Response]]


@dataclass(frozen=True)
class TokenHints:
    """The hints are what the user has said about a layer's tokens. A None field is measured."""

    grid_size: GridSize | None = None
    n_prefix_tokens: int | None = None
    axes: str | None = None

    def __post_init__(self) -> None:
        if self.grid_size is not None:
            if not isinstance(self.grid_size, Sequence) or len(self.grid_size) != 2:
                raise ValueError(f"grid_size must be (rows, columns), not {self.grid_size!r}.")
            for length in self.grid_size:
                check_integer("grid_size", length)
        if self.n_prefix_tokens is not None:
            check_integer("n_prefix_tokens", self.n_prefix_tokens, minimum=0)
        if self.axes is not None:
            check_choice("axes", self.axes, AXES)

    def for_layer(self, layer: ModuleCall, first_layer: ModuleCall) -> "TokenHints":
        """Return the hints that apply to one of several layers.

        `grid_size` describes the first layer. A layer of another shape has a grid of its own.
        """
        if layer.shape == first_layer.shape:
            return self
        return replace(self, grid_size=None)


@dataclass(frozen=True)
class TokenMap:
    """A token map tells which cell of a grid over the image each of a layer's tokens stands for.

    Attributes:
        axes: The order of the axes of the layer's output, which is one of `AXES`.
        layout: The shape of that output for one image, without the axis of the channels.
        shape: The number of rows and of columns of the grid.
        cells: Each token's cell, where the cells are numbered in reading order. An extra token,
            such as a class token, has None.
        frame: The part of the image that the grid covers.
        is_conclusive: Whether the measurements have left no doubt of the order.
    """

    axes: str
    layout: tuple[int, ...]
    shape: GridSize
    cells: tuple[int | None, ...]
    frame: Frame = WHOLE_IMAGE
    is_conclusive: bool = True

    @cached_property
    def patches(self) -> list[int]:
        """Return the index of each cell's token, with the cells in reading order."""
        token_by_cell = {cell: token for token, cell in enumerate(self.cells)}
        return [token_by_cell[cell] for cell in range(math.prod(self.shape))]

    @property
    def n_prefix(self) -> int:
        """Return the number of class, distillation and register tokens before the patches."""
        return min(self.patches)

    @property
    def is_convolutional(self) -> bool:
        """Tell whether the layer's output has the axes (batch, channels, height, width)."""
        return self.axes == "BDHW"

    @property
    def has_windows_in_batch(self) -> bool:
        """Tell whether one image takes up several entries of the layer's batch axis."""
        return self.axes.startswith("B") and self.layout[0] > 1

    def to_tokens(self, output: Tensor) -> Tensor:
        """Return the layer's output as (batch, tokens, channels).

        A model with windowed attention may put each window of an image in a batch row of its own.
        Those rows are joined again, into one row per image.
        """
        if self.axes == "TBD":
            output = output.transpose(0, 1)
        output = output.movedim(channel_axis(self.axes), -1)
        return output.reshape(-1, len(self.cells), output.shape[-1])

    def from_tokens(self, tokens: Tensor) -> Tensor:
        """Undo `to_tokens`, and return a contiguous tensor in the layer's own layout."""
        if self.axes == "TBD":
            return tokens.transpose(0, 1).contiguous()
        output = tokens.reshape(-1, *self.layout[1:], tokens.shape[-1])
        return output.movedim(-1, channel_axis(self.axes)).contiguous()

    def to_image(self, tokens: Tensor) -> Tensor:
        """Turn (batch, tokens, channels) into (batch, channels, h, w), without the extra tokens."""
        return tokens[:, self.patches].mT.unflatten(2, self.shape)


class Site(NamedTuple):
    """A site is a layer at which a method works, together with the map of its tokens."""

    name: str
    module: nn.Module
    tokens: TokenMap

    def to_image(self, output: Tensor) -> Tensor:
        """Return the layer's output as (batch, channels, h, w)."""
        return self.tokens.to_image(self.tokens.to_tokens(output))


def check_hints(layer: ModuleCall, hints: TokenHints) -> None:
    """Refuse a layer that has no tokens, or whose shape contradicts the hints."""
    shape = tuple(layer.shape)
    if len(shape) not in (3, 4):
        raise ValueError(
            f"{layer.name!r} returns shape {shape} for one image, which has no positions to "
            "map. Choose a layer before the pooling."
        )
    if hints.axes and len(hints.axes) != len(shape):
        raise ValueError(
            f"{layer.name!r} returns shape {shape} for one image, which is not {hints.axes}. "
            f"Leave axes out to have them measured, or pass one of {AXES}."
        )
    if len(shape) == 4:
        # A feature map shows its own grid, so the other two hints do not apply to it.
        return
    n_tokens = math.prod(_layout(layer, hints.axes or "BTD"))
    n_prefix = hints.n_prefix_tokens or 0
    n_cells = math.prod(hints.grid_size) if hints.grid_size else 1
    if n_prefix + n_cells > n_tokens:
        raise ValueError(
            f"{layer.name!r} has {n_tokens} tokens, too few for a grid of {hints.grid_size} after "
            f"{n_prefix} prefix tokens. Check grid_size and n_prefix_tokens, or leave them out."
        )


def find_token_map(
    layer: ModuleCall,
    measurements: Measurements,
    aspect: float,
    hints: TokenHints,
    frame: Frame,
    convolved_grids: Collection[Sequence[int]] = (),
) -> TokenMap | None:
    """Return the token map that agrees best with the measurements, or None if none agrees.

    Late in a CNN every token sees most of the image, so its place is hard to measure. A grid whose
    size is among `convolved_grids` is therefore presumed to lie row by row (see `_PRESUMED_FIT`).
    `aspect` is the image's height divided by its width.
    """
    measurements = [
        {axis: frame.within(response) for axis, response in response_by_axis.items()}
        for response_by_axis in measurements
    ]
    aspect *= frame.down.length / frame.across.length
    candidates: list[tuple[str, Arrangement]] = []
    for axes in _possible_axes(layer, hints):
        layout = _layout(layer, axes)
        measured = _measured_arrangement(axes, layout, measurements, aspect, hints)
        if measured is not None:
            candidates.append((axes, measured))
        if layout[0] == 1 and layout[1:] in convolved_grids:
            row_by_row = torch.arange(math.prod(layout)).view(layout[1:])
            candidates.append((axes, Arrangement(_PRESUMED_FIT, row_by_row)))
    if not candidates:
        return None

    axes, arrangement = max(candidates, key=lambda candidate: candidate[1].fit)
    layout = _layout(layer, axes)
    cells: list[int | None] = [None] * math.prod(layout)
    for cell, token in enumerate(arrangement.patches.flatten().tolist()):
        cells[token] = cell
    n_rows, n_columns = arrangement.patches.shape
    return TokenMap(
        axes, layout, (n_rows, n_columns), tuple(cells), frame, arrangement.is_conclusive
    )


def _measured_arrangement(
    axes: str,
    layout: tuple[int, ...],
    measurements: Measurements,
    aspect: float,
    hints: TokenHints,
) -> Arrangement | None:
    """Return the arrangement that fits best if the layer has these axes, or None if none fits."""
    responses = []
    for response_by_axis in measurements:
        response = response_by_axis.get(channel_axis(axes))
        if response is None or len(response.weights) != math.prod(layout):
            # The number of tokens changes from image to image.
            return None
        responses.append(response)
    if len(axes) == 4:
        _, n_rows, n_columns = layout
        return arrange(responses, aspect, (n_rows, n_columns), n_prefix=0)
    return arrange(responses, aspect, hints.grid_size, hints.n_prefix_tokens)


def _possible_axes(layer: ModuleCall, hints: TokenHints) -> list[str]:
    """Return the orders of axes that agree with the layer's shape for one image."""
    if hints.axes and len(hints.axes) == len(layer.shape):
        return [hints.axes]
    if len(layer.shape) == 4:
        return ["BDHW", "BHWD"]
    batch_comes_second = layer.shape[0] > 1 and layer.shape[1] == 1
    return ["TBD"] if batch_comes_second else ["BTD", "BDT"]


def _layout(layer: ModuleCall, axes: str) -> tuple[int, ...]:
    """Return the shape of the layer's output without the axis of the channels."""
    lengths = list(layer.shape)
    del lengths[channel_axis(axes)]
    return tuple(lengths)


def channel_axis(axes: str) -> int:
    return -1 if axes.endswith("D") else 1
