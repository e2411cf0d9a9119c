"""What tracing shows of a model, and how a method says that it cannot go on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from .tokens import TokenHints, TokenMap, find_token_map
from .tracing import Call


class UnsupportedModelError(Exception):
    """The model does something that a method is not defined for. The message says what."""


class Site(NamedTuple):
    """A layer, and where its tokens lie."""

    name: str
    module: nn.Module
    tokens: TokenMap

    def to_image(self, output: Tensor) -> Tensor:
        return self.tokens.to_image(self.tokens.to_tokens(output))


class Anatomy(NamedTuple):
    calls: Sequence[Call]
    names: Mapping[nn.Module, str]
    image_size: Sequence[int]
    hints: TokenHints

    def sites(self, *layers: Call) -> list[Site]:
        """The user's `grid_size` describes the first layer; a later stage has a grid of its own."""
        sites = []
        for layer in layers:
            like_first = layer.shape == layers[0].shape
            hints = self.hints if like_first else replace(self.hints, grid_size=None)
            tokens = find_token_map(layer, self.calls, self.image_size, hints)
            sites.append(Site(layer.name, layer.module, tokens))
        return sites
