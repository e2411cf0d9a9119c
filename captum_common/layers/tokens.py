"""Where a layer's tokens lie in the image, and in what order its axes come."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..checks import check_choice, check_integer
from .responses import Answer, Arrangement, arrange
from .tracing import ModuleCall

# B: batch, T: tokens, D: channels, H and W: the grid.
AXES = ("BTD", "TBD", "BDT", "BHWD", "BDHW")
_PRESUMED_FIT = 0.85


@dataclass(frozen=True)
class TokenHints:
    """What the user said; None is left to be found."""

    grid_size: tuple[int, int] | None = None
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


@dataclass(frozen=True)
class TokenMap:
    """The one answer to "where is this token?", for every method that looks inside."""

    axes: str
    layout: tuple[int, ...]  # of one image's output, with the channels moved last and left out
    shape: tuple[int, int]  # of the grid
    cells: tuple[int | None, ...]  # each token's, in reading order; a class token has none

    @cached_property
    def patches(self) -> list[int]:
        """Each cell's token."""
        tokens = {cell: token for token, cell in enumerate(self.cells)}
        return [tokens[cell] for cell in range(math.prod(self.shape))]

    @property
    def n_prefix(self) -> int:
        """The class, distillation and register tokens before the patches."""
        return min(self.patches)

    def to_tokens(self, output: Tensor) -> Tensor:
        """The layer's output as (batch, tokens, channels). Windows may be folded into the batch."""
        output = output.transpose(0, 1) if self.axes == "TBD" else output
        output = output.movedim(self._channel_axis, -1)
        return output.reshape(-1, len(self.cells), output.shape[-1])

    def from_tokens(self, tokens: Tensor) -> Tensor:
        if self.axes == "TBD":
            return tokens.transpose(0, 1).contiguous()
        output = tokens.reshape(-1, *self.layout[1:], tokens.shape[-1])
        return output.movedim(-1, self._channel_axis).contiguous()

    def to_image(self, tokens: Tensor) -> Tensor:
        """(batch, tokens, channels) -> (batch, channels, h, w), without the extra tokens."""
        return tokens[:, self.patches].mT.unflatten(2, self.shape)

    @property
    def _channel_axis(self) -> int:
        return _channel_axis(self.axes)


def _channel_axis(axes: str) -> int:
    return -1 if axes.endswith("D") else 1


def check_hints(layer: ModuleCall, hints: TokenHints) -> None:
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
    n_tokens, n_prefix = math.prod(_layout(layer, hints.axes or "BTD")), hints.n_prefix_tokens or 0
    if len(shape) == 3 and n_prefix + math.prod(hints.grid_size or (1, 1)) > n_tokens:
        raise ValueError(
            f"{layer.name!r} has {n_tokens} tokens, too few for a grid of {hints.grid_size} after "
            f"{n_prefix} prefix tokens. Check grid_size and n_prefix_tokens, or leave them out."
        )


def find_token_map(
    layer: ModuleCall,
    measurements: Sequence[Mapping[int, Answer]],
    aspect: float,
    hints: TokenHints,
    convolved: Collection[Sequence[int]] = (),
) -> TokenMap | None:
    """Under the order of axes that fits best. None if the tokens have no fixed place.

    Late in a CNN every token sees most of the image, and its place is hard to measure. So a grid
    that is among the `convolved` ones lies row by row, unless the answers clearly say otherwise.
    """
    found: dict[str, Arrangement] = {}
    for axes in _possible_axes(layer, hints):
        layout = _layout(layer, axes)
        answers = [by_axis.get(_channel_axis(axes)) for by_axis in measurements]
        whole = [one for one in answers if one and len(one.weights) == math.prod(layout)]
        known = (
            ((layout[1], layout[2]), 0)
            if len(axes) == 4
            else (hints.grid_size, hints.n_prefix_tokens)
        )
        if len(whole) == len(answers) and (best := arrange(whole, aspect, *known)):
            found[axes] = best
        if layout[0] == 1 and layout[1:] in convolved:
            plain = Arrangement(_PRESUMED_FIT, torch.arange(math.prod(layout)).view(layout[1:]))
            found[axes] = max(found.get(axes, plain), plain, key=lambda one: one.fit)
    if not found:
        return None
    axes = max(found, key=lambda axes: found[axes].fit)
    patches, layout = found[axes].patches, _layout(layer, axes)
    cells = {token: cell for cell, token in enumerate(patches.flatten().tolist())}
    shape = (patches.shape[0], patches.shape[1])
    return TokenMap(axes, layout, shape, tuple(map(cells.get, range(math.prod(layout)))))


def _possible_axes(layer: ModuleCall, hints: TokenHints) -> list[str]:
    if hints.axes and len(hints.axes) == len(layer.shape):
        return [hints.axes]
    if len(layer.shape) == 4:
        return ["BDHW", "BHWD"]
    return ["TBD"] if layer.shape[1] == 1 < layer.shape[0] else ["BTD", "BDT"]


def _layout(layer: ModuleCall, axes: str) -> tuple[int, ...]:
    sizes = list(layer.shape)
    del sizes[_channel_axis(axes)]
    return tuple(sizes)
