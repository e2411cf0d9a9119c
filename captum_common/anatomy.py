"""What a method learns of a model by tracing it, and how it says that it cannot go on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from .tokens import TokenGrid, TokenHints, find_grid
from .tracing import Call


class NoRuleError(Exception):
    """The model does something that a method is not defined for. The message says what."""


class Site(NamedTuple):
    """A layer, and where its tokens lie."""

    module: nn.Module
    grid: TokenGrid

    def to_image(self, output: Tensor) -> Tensor:
        return self.grid.to_image(self.grid.to_tokens(output))


@dataclass(frozen=True)
class Anatomy:
    """What tracing a model has shown."""

    calls: Sequence[Call]
    names: Mapping[nn.Module, str]
    image_size: Sequence[int]
    hints: TokenHints

    def site(self, layer: Call) -> Site:
        return Site(layer.module, find_grid(layer, self.calls, self.image_size, self.hints))
