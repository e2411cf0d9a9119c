"""This module tells where in the image each token of a layer lies.

A `TokenMap` holds the answer for one layer, and converts between that layer's output and an image.
An `Anatomy` measures the token maps of a model's layers, and refuses a layer whose tokens cannot be
drawn in their true places. It measures by `responses.py`: a token's "response" to faint changes of
the image shows where that token looks.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_choice, check_integer
from .responses import Arrangement, GridSize, Response, arrange, measure_responses, outputs_of
from .tracing import (
    ModuleCall,
    RunModel,
    probe_images,
    spatial_convolutions,
    stage_candidates,
    trace,
)

# These are the orders that the axes of a layer's output may have. B is the batch, T the tokens,
# D the channels, and H and W the rows and the columns of a grid.
AXES = ("BTD", "TBD", "BDT", "BHWD", "BDHW")
# `Arrangement.fit` rates an order of the tokens, up to 1. On a convolution's grid, the row-by-row
# order is given this rating without a test, so a measured order must reach it to win.
_PRESUMED_FIT = 0.85
# The test for cropping changes a border whose width is the image's size divided by this.
_BORDER_DIVISOR = 20
# An error suggests at most this many other layers.
_MOST_SUGGESTIONS = 6

# These are two independent measurements of a layer. Each maps an axis that may hold the channels,
# 1 or -1, to the tokens' response if it does.
_Measurements = Sequence[Mapping[int, Response]]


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
    """

    axes: str
    layout: tuple[int, ...]
    shape: GridSize
    cells: tuple[int | None, ...]

    @cached_property
    def patches(self) -> list[int]:
        """Return the index of each cell's token, with the cells in reading order."""
        token_by_cell = {cell: token for token, cell in enumerate(self.cells)}
        return [token_by_cell[cell] for cell in range(math.prod(self.shape))]

    @property
    def n_prefix(self) -> int:
        """Return the number of class, distillation and register tokens before the patches."""
        return min(self.patches)

    def to_tokens(self, output: Tensor) -> Tensor:
        """Return the layer's output as (batch, tokens, channels).

        A model with windowed attention may put each window of an image in a batch row of its own.
        Those rows are joined again, into one row per image.
        """
        if self.axes == "TBD":
            output = output.transpose(0, 1)
        output = output.movedim(_channel_axis(self.axes), -1)
        return output.reshape(-1, len(self.cells), output.shape[-1])

    def from_tokens(self, tokens: Tensor) -> Tensor:
        """Undo `to_tokens`, and return a contiguous tensor in the layer's own layout."""
        if self.axes == "TBD":
            return tokens.transpose(0, 1).contiguous()
        output = tokens.reshape(-1, *self.layout[1:], tokens.shape[-1])
        return output.movedim(-1, _channel_axis(self.axes)).contiguous()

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


class Anatomy:
    """An anatomy holds what is known of a model's modules, for images of one shape.

    The model is traced at once. A layer's tokens are measured when they are first asked for.

    Attributes:
        names: The name of each module.
        calls: The trace of the model.
    """

    def __init__(
        self,
        run: RunModel,
        names: Mapping[nn.Module, str],
        shape: Sequence[int],
        hints: TokenHints,
    ) -> None:
        self.names = names
        self.calls = trace(run, names, shape)
        self._run = run
        self._image_shape = shape
        self._aspect = shape[1] / shape[2]
        self._hints = hints
        # A measured layer has None here if its tokens have no fixed place in the image.
        self._token_maps: dict[ModuleCall, TokenMap | None] = {}

    def token_maps(self, layers: Sequence[ModuleCall]) -> dict[ModuleCall, TokenMap]:
        """Return the token maps of those layers whose tokens have a fixed place in the image.

        Measuring costs eight forward passes, whatever the number of layers.
        """
        unmeasured = [layer for layer in layers if layer not in self._token_maps]
        self._measure(unmeasured, TokenHints())
        token_maps = {}
        for layer in layers:
            token_map = self._token_maps[layer]
            if token_map is not None:
                token_maps[layer] = token_map
        return token_maps

    def sites(self, *layers: ModuleCall) -> list[Site]:
        """Return the layers as sites, or raise an error if a map of them would be misplaced."""
        for layer in layers:
            _check_hints(layer, self._hints.for_layer(layer, layers[0]))
        if self._hints != TokenHints():
            # Any earlier measurement of these layers was made without the user's hints.
            self._measure(layers, self._hints)

        token_maps = self.token_maps(layers)
        for layer in layers:
            if layer not in token_maps:
                raise ValueError(
                    f"The tokens of {layer.name!r}, of shape {tuple(layer.shape)}, have no fixed "
                    "place in the image: they answer to all of it alike, as a detector's queries "
                    f"do, or their order changes from call to call. {self._remedy()}"
                )

        sites = [Site(layer.name, layer.module, token_maps[layer]) for layer in layers]
        self._check_not_cropped(sites[0])
        windowed_sites = [site for site in sites if _has_windows_in_batch(site.tokens)]
        if windowed_sites:
            self._check_batch_order(windowed_sites[0])
        return sites

    def _measure(self, layers: Sequence[ModuleCall], hints: TokenHints) -> None:
        """Find the token maps of these layers, and remember them."""
        if not layers:
            return
        # The model's first convolution is measured along with them, if it has one.
        convolutions = spatial_convolutions(self.calls)
        watched = [*layers, *convolutions[:1]]
        modules = [call.module for call in watched]
        first = measure_responses(self._run, modules, self._image_shape, seed=1)
        second = measure_responses(self._run, modules, self._image_shape, seed=2)
        measurements = dict(zip(watched, zip(first, second, strict=True), strict=True))

        # A convolution keeps the order of its input. So if the first one gets the image upright,
        # the grids of all the convolutions probably lie row by row.
        convolved_grids = set()
        if convolutions and self._is_upright(convolutions[0], measurements[convolutions[0]]):
            convolved_grids = {tuple(call.shape[2:]) for call in convolutions} - {(1, 1)}

        for layer in layers:
            layer_hints = hints.for_layer(layer, layers[0])
            self._token_maps[layer] = _find_token_map(
                layer, measurements[layer], self._aspect, layer_hints, convolved_grids
            )

    def _is_upright(self, layer: ModuleCall, measurements: _Measurements) -> bool:
        """Tell whether the layer's tokens are exactly the cells of its grid, in reading order."""
        token_map = _find_token_map(layer, measurements, self._aspect, TokenHints())
        if token_map is None:
            return False
        return token_map.cells == tuple(range(len(token_map.cells)))

    def _check_not_cropped(self, site: Site) -> None:
        """Refuse a model that crops the image, since its grid would be stretched over all of it."""
        image, other_image = probe_images(self._image_shape).split(1)
        _, height, width = self._image_shape
        border_rows = height // _BORDER_DIVISOR + 1
        border_columns = width // _BORDER_DIVISOR + 1
        inside = (..., slice(border_rows, -border_rows), slice(border_columns, -border_columns))
        with_other_border = other_image.clone()
        with_other_border[inside] = image[inside]

        tokens = self._tokens_at(site, image)
        ignores_border = torch.equal(tokens, self._tokens_at(site, with_other_border))
        if not ignores_border:
            return
        # A model may also overwrite the border with a constant, which is harmless. Its grid still
        # covers the whole image, and so has cells at the border that no image changes.
        has_changed = self._tokens_at(site, other_image) != tokens
        cell_has_changed = site.tokens.to_image(has_changed).any(dim=1)
        if cell_has_changed.all():
            raise ValueError(
                f"The model crops the image before {site.name!r}, so its tokens cover only a "
                "part of it. Crop the image before you explain it, or use MHE."
            )

    def _check_batch_order(self, site: Site) -> None:
        """Refuse a layer in whose batch the windows of one image do not follow each other."""
        images = probe_images(self._image_shape)
        first_alone = self._tokens_at(site, images[:1])
        in_batch = self._tokens_at(site, images)
        # The first image's tokens must be much the same alone as in a batch. Rounding moves them a
        # little, so the distance to the second image's tokens serves as the scale.
        distance_to_itself = (in_batch[0] - first_alone).norm()
        distance_to_second = (in_batch[1] - first_alone).norm()
        if distance_to_itself > distance_to_second / 4:
            raise ValueError(f"{site.name!r} interleaves the images of a batch. {self._remedy()}")

    def _tokens_at(self, site: Site, images: Tensor) -> Tensor:
        """Run the model, and return the site's output as (batch, tokens, channels)."""
        (output,) = outputs_of(self._run, [site.module], images, seed=0)
        return site.tokens.to_tokens(output)

    def _remedy(self) -> str:
        """Return the end of an error message, which suggests layers whose tokens have a place."""
        token_maps = self.token_maps(stage_candidates(self.calls))
        if not token_maps:
            return "Use MHE instead."
        suggestions = [f"{layer.name!r} {tokens.shape}" for layer, tokens in token_maps.items()]
        return f"These layers have one: {', '.join(suggestions[-_MOST_SUGGESTIONS:])}. Or use MHE."


def _check_hints(layer: ModuleCall, hints: TokenHints) -> None:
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


def _find_token_map(
    layer: ModuleCall,
    measurements: _Measurements,
    aspect: float,
    hints: TokenHints,
    convolved_grids: Collection[Sequence[int]] = (),
) -> TokenMap | None:
    """Return the token map that agrees best with the measurements, or None if none agrees.

    Late in a CNN every token sees most of the image, so its place is hard to measure. A grid whose
    size is among `convolved_grids` is therefore presumed to lie row by row (see `_PRESUMED_FIT`).
    `aspect` is the image's height divided by its width.
    """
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
    return TokenMap(axes, layout, (n_rows, n_columns), tuple(cells))


def _measured_arrangement(
    axes: str,
    layout: tuple[int, ...],
    measurements: _Measurements,
    aspect: float,
    hints: TokenHints,
) -> Arrangement | None:
    """Return the arrangement that fits best if the layer has these axes, or None if none fits."""
    responses = []
    for response_by_axis in measurements:
        response = response_by_axis.get(_channel_axis(axes))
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


def _has_windows_in_batch(token_map: TokenMap) -> bool:
    """Tell whether one image takes up several entries of the layer's batch axis."""
    return token_map.axes.startswith("B") and token_map.layout[0] > 1


def _layout(layer: ModuleCall, axes: str) -> tuple[int, ...]:
    """Return the shape of the layer's output without the axis of the channels."""
    lengths = list(layer.shape)
    del lengths[_channel_axis(axes)]
    return tuple(lengths)


def _channel_axis(axes: str) -> int:
    return -1 if axes.endswith("D") else 1
