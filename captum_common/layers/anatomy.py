"""What tracing shows of a model, and how a method says that it cannot go on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .blocks import spatial_convolutions, stage_candidates
from .responses import Run, measure_answers, outputs_of
from .tokens import TokenHints, TokenMap, check_hints, find_token_map
from .tracing import Call, probe_images, trace

_FRAME = 20  # a model that ignores the outer twentieth on every side has cropped the image


class UnsupportedModelError(Exception):
    """The model does something that a method is not defined for. The message says what."""


class Site(NamedTuple):
    """A layer, and where its tokens lie."""

    name: str
    module: nn.Module
    tokens: TokenMap

    def to_image(self, output: Tensor) -> Tensor:
        return self.tokens.to_image(self.tokens.to_tokens(output))


class Anatomy:
    """A model's modules at one input shape. Each layer's tokens are measured once."""

    def __init__(
        self, run: Run, names: Mapping[nn.Module, str], shape: Sequence[int], hints: TokenHints
    ) -> None:
        self.names, self.calls = names, trace(run, names, shape)
        self._run, self._shape, self._hints = run, shape, hints
        self._measured: dict[Call, TokenMap | None] = {}

    def token_maps(self, layers: Sequence[Call]) -> dict[Call, TokenMap]:
        """Of those layers whose tokens have a place. Any number of them costs eight passes."""
        self._measure([layer for layer in layers if layer not in self._measured], TokenHints())
        return {layer: tokens for layer in layers if (tokens := self._measured[layer])}

    def sites(self, *layers: Call) -> list[Site]:
        """The user's `grid_size` describes the first layer; a later stage has a grid of its own."""
        for layer in layers:
            like_first = layer.shape == layers[0].shape
            check_hints(layer, self._hints if like_first else replace(self._hints, grid_size=None))
        if self._hints != TokenHints():
            self._measure(layers, self._hints)
        placed = self.token_maps(layers)
        for layer in layers:
            if layer not in placed:
                raise ValueError(
                    f"The tokens of {layer.name!r}, of shape {tuple(layer.shape)}, have no fixed "
                    "place in the image: they answer to all of it alike, as a detector's queries "
                    f"do, or their order changes from call to call. {self.remedy()}"
                )
        sites = [Site(layer.name, layer.module, placed[layer]) for layer in layers]
        self._check_whole_image(sites[0])
        for site in sites:
            if site.tokens.axes != "TBD" and site.tokens.layout[0] > 1:
                self._check_batch_order(site)
                break
        return sites

    def remedy(self) -> str:
        placed = list(self.token_maps(stage_candidates(self.calls)).items())[-6:]
        listed = ", ".join(f"{layer.name!r} {tokens.shape}" for layer, tokens in placed)
        return f"These layers have one: {listed}. Or use MHE." if placed else "Use MHE instead."

    def _measure(self, layers: Sequence[Call], hints: TokenHints) -> None:
        if not layers:
            return
        convolutions = spatial_convolutions(self.calls)
        modules = [layer.module for layer in [*layers, *convolutions[:1]]]
        twice = [measure_answers(self._run, modules, self._shape, seed) for seed in (1, 2)]
        answers, aspect = list(zip(*twice, strict=True)), self._shape[1] / self._shape[2]
        # Convolutions hand on the order of their input, if the first one got the image upright.
        stem = convolutions and find_token_map(convolutions[0], answers[-1], aspect, TokenHints())
        upright = stem and stem.cells == tuple(range(len(stem.cells)))
        convolved = {tuple(call.shape[2:]) for call in convolutions if upright} - {(1, 1)}
        for layer, own in zip(layers, answers, strict=False):
            given = hints if layer.shape == layers[0].shape else replace(hints, grid_size=None)
            self._measured[layer] = find_token_map(layer, own, aspect, given, convolved)

    def _tokens_at(self, site: Site, images: Tensor) -> Tensor:
        return site.tokens.to_tokens(outputs_of(self._run, [site.module], images, 0)[0])

    def _check_whole_image(self, site: Site) -> None:
        """The grid of a cropped image would be stretched over the whole of it."""
        image, other = probe_images(self._shape).split(1)
        rows, columns = (slice(n // _FRAME + 1, -(n // _FRAME + 1)) for n in self._shape[1:])
        framed = other.clone()
        framed[..., rows, columns] = image[..., rows, columns]
        clean = self._tokens_at(site, image)
        if torch.equal(clean, self._tokens_at(site, framed)):
            moved = site.tokens.to_image(self._tokens_at(site, other) != clean).any(1)
            if moved.all():  # as they would not, had the model blanked the frame
                raise ValueError(
                    f"The model crops the image before {site.name!r}, so its tokens cover only a "
                    "part of it. Crop the image before you explain it, or use MHE."
                )

    def _check_batch_order(self, site: Site) -> None:
        """Where windows are folded into the batch, an image's windows must follow each other."""
        images = probe_images(self._shape)
        alone, together = self._tokens_at(site, images[:1]), self._tokens_at(site, images)
        if (together[0] - alone).norm() > (together[1] - alone).norm() / 4:
            raise ValueError(f"{site.name!r} interleaves the images of a batch. {self.remedy()}")
