"""An anatomy holds what has been measured of a model's modules, for images of one shape.

It refuses layers from which no true map can be drawn: those whose tokens have no place in the
image, and those that some path from the image to the output goes round.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..seeding import seeded_globally
from .frames import WHOLE_IMAGE, Frame, measure_frame
from .hooks import on_outputs, skipping_bystanders
from .responses import Response, measure_responses, outputs_of
from .tokens import (
    Measurements,
    Site,
    TokenHints,
    TokenMap,
    channel_axis,
    check_hints,
    find_token_map,
)
from .tracing import (
    ModuleCall,
    RunModel,
    distance,
    probe_images,
    spatial_convolutions,
    stage_candidates,
    trace,
)
from .wiring import OUTPUT

# The test for cropping changes a border whose width is the image's size divided by this.
_BORDER_DIVISOR = 20
# An error suggests at most this many other layers.
_MOST_SUGGESTIONS = 6
# A path that causes less than this share of the change in the output may go round the layers.
_NEGLIGIBLE_LEAK = 0.05
# A token of a stem sees at least this many cells beyond its centre.
_LEAST_REACH = 0.5


class Anatomy:
    """The model is traced at once. A layer's tokens are measured when they are first asked for.

    Attributes:
        names: The name of each module.
        calls: What each module did in the trace.
        wiring: Which of them feed which.
        image_turns: What `hooks.skipping_bystanders` needs to know of this model.
    """

    def __init__(
        self,
        run: RunModel,
        names: Mapping[nn.Module, str],
        shape: Sequence[int],
        hints: TokenHints,
    ) -> None:
        self.names = names
        self.calls, self.wiring, self.image_turns, self._output_change = trace(run, names, shape)
        self._run = skipping_bystanders(run, self.image_turns)
        self._image_shape = shape
        self._aspect = shape[1] / shape[2]
        self._hints = hints
        # A measured layer has None here if its tokens have no fixed place in the image.
        self._token_maps: dict[ModuleCall, TokenMap | None] = {}

    def token_maps(self, layers: Sequence[ModuleCall]) -> dict[ModuleCall, TokenMap]:
        """Return the token maps of those layers whose tokens have a fixed place in the image.

        Measuring costs four or eight forward passes, whatever the number of layers.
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
            check_hints(layer, self._hints.for_layer(layer, layers[0]))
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
            if not token_maps[layer].frame.is_like(token_maps[layers[0]].frame):
                raise ValueError(
                    f"{layers[0].name!r} and {layer.name!r} cover different parts of the image, "
                    "since a branch of the model crops or pads it. Use MHE."
                )

        sites = [Site(layer.name, layer.module, token_maps[layer]) for layer in layers]
        if sites[0].tokens.frame == WHOLE_IMAGE:
            self._check_not_cropped(sites[0])
        windowed_sites = [site for site in sites if site.tokens.has_windows_in_batch]
        if windowed_sites:
            self._check_batch_order(windowed_sites[0])
        return sites

    def bypassing(self, layers: Collection[ModuleCall]) -> list[ModuleCall]:
        """Return the calls on the paths from the image to the output that avoid these layers."""
        nodes = self.wiring.bypassing({layer.node for layer in layers})
        return [call for call in self.calls if call.node in nodes]

    def is_cut_by(self, layers: Collection[ModuleCall]) -> bool:
        """Tell whether every path in the wiring crosses one of these layers."""
        return not self.wiring.bypassing({layer.node for layer in layers})

    def last_branch(self, calls: Sequence[ModuleCall]) -> list[ModuleCall]:
        """Return those of the calls that lie in line with the last one that holds tokens."""
        layers = [call for call in calls if call.may_hold_tokens]
        if not layers:
            return []
        # A side branch whose result is not explained, such as an auxiliary head, may run last.
        used_nodes = self.wiring.before(OUTPUT)
        tip = max(layers, key=lambda layer: (layer.node in used_nodes, layer.end)).node
        in_line = {tip} | self.wiring.before(tip) | self.wiring.after(tip)
        return [call for call in calls if call.node in in_line]

    def check_cut(self, layers: Sequence[ModuleCall]) -> None:
        """Refuse layers that leave out a branch of the model.

        The wiring shows a branch even if the probe images do not excite it. A measurement shows one
        that the wiring cannot follow, such as a branch in numpy.
        """
        if (
            not self.is_cut_by(layers)
            or self._leak(layers) > _NEGLIGIBLE_LEAK * self._output_change
        ):
            raise ValueError(
                f"A branch of the model goes round {layers[0].name!r}, so the map would leave out "
                "whatever that branch reads. Use MHE, which sees the whole model. CoIBA can follow "
                "several branches, if each of them has layers with a place in the image."
            )

    def _leak(self, layers: Sequence[ModuleCall]) -> float:
        """Return how far the output still follows the image while these layers are held still."""
        held_outputs: dict[ModuleCall, Tensor] = {}

        def hold(layer: ModuleCall, output: Tensor) -> Tensor:
            return held_outputs.setdefault(layer, output.clone()).clone()

        outputs = []
        with on_outputs({layer.module: partial(hold, layer) for layer in layers}):
            for image in probe_images(self._image_shape).split(1):
                with seeded_globally(0):
                    outputs.append(self._run(image))
        return distance(*outputs)

    def _measure(self, layers: Sequence[ModuleCall], hints: TokenHints) -> None:
        """Find the token maps of these layers, and remember them."""
        if not layers:
            return
        stems = {layer: self._stem_of(layer) for layer in layers}
        watched = list(dict.fromkeys([*layers, *filter(None, stems.values())]))
        modules = [call.module for call in watched]
        measurements: dict[ModuleCall, list[dict[int, Response]]] = {call: [] for call in watched}

        for seed in (1, 2):
            responses = measure_responses(self._run, modules, self._image_shape, seed)
            for call, response in zip(watched, responses, strict=True):
                measurements[call].append(response)
            views = {stem: self._view_from(stem, measurements) for stem in set(stems.values())}
            for layer in layers:
                layer_hints = hints.for_layer(layer, layers[0])
                self._token_maps[layer] = find_token_map(
                    layer, measurements[layer], self._aspect, layer_hints, *views[stems[layer]]
                )
            token_maps = [self._token_maps[layer] for layer in layers]
            if all(token_map is not None and token_map.is_conclusive for token_map in token_maps):
                return

    def _stem_of(self, layer: ModuleCall) -> ModuleCall | None:
        """Return the first module on the way to this layer that combines pixels, if any does."""
        on_the_way = self.wiring.before(layer.node) | {layer.node}
        for call in self.calls:
            module = call.module
            is_spatial = isinstance(module, nn.Conv2d) and max(module.kernel_size) > 1
            combines_pixels = is_spatial or isinstance(module, nn.Linear)
            if combines_pixels and call.may_hold_tokens and call.node in on_the_way:
                return call
        return None

    def _view_from(
        self, stem: ModuleCall | None, measurements: Mapping[ModuleCall, Measurements]
    ) -> tuple[Frame, set[tuple[int, ...]]]:
        """Return the frame of the layers after a stem, and the grids that probably lie row by row.

        A convolution keeps the order of its input. So if the stem is one, and gets the image
        upright, that probably holds for the grids of all the convolutions.
        """
        if stem is None or not measurements[stem][0]:
            return WHOLE_IMAGE, set()
        response_by_axis = measurements[stem][0]
        reaches = _reaches_of(stem.module)
        if isinstance(stem.module, nn.Conv2d) and stem.shape[0] == 1:
            row_by_row = torch.arange(stem.shape[2:].numel()).view(stem.shape[2:])
            frame = measure_frame(response_by_axis[1], row_by_row, reaches)
            if frame is not None:
                grids = {tuple(call.shape[2:]) for call in spatial_convolutions(self.calls)}
                return frame, grids - {(1, 1)}

        token_map = find_token_map(
            stem, measurements[stem], self._aspect, TokenHints(), WHOLE_IMAGE
        )
        if token_map is None:
            return WHOLE_IMAGE, set()
        patches = torch.tensor(token_map.patches).view(token_map.shape)
        frame = measure_frame(response_by_axis[channel_axis(token_map.axes)], patches, reaches)
        return frame or WHOLE_IMAGE, set()

    def _check_not_cropped(self, site: Site) -> None:
        """Refuse a model that crops its feature maps, which the stem's frame does not show."""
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
                f"The model crops its feature maps before {site.name!r}, whose tokens then cover "
                "an unknown part of the image. Use MHE."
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


def _reaches_of(stem: nn.Module) -> list[float]:
    """Return how many cells each token of a stem sees beyond its centre, down and across."""
    if not isinstance(stem, nn.Conv2d):
        return [_LEAST_REACH] * 2
    return [
        max(size * dilation / stride / 2, _LEAST_REACH)
        for size, dilation, stride in zip(stem.kernel_size, stem.dilation, stem.stride, strict=True)
    ]
