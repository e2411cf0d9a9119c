"""Choosing the layers that a method works on.

Finding a model's transformer blocks, their normalisations, and a CNN's stages in a trace.

What tracing shows of a model, and how a method says that it cannot go on.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checks import check_block, check_choice
from .responses import Run, measure_answers, outputs_of
from .tokens import TokenHints, TokenMap, check_hints, find_token_map
from .tracing import ModuleCall, probe_images, trace

SITES = ("attention", "mlp", "block")


def is_token_norm(module: nn.Module) -> bool:
    """Whether it normalises over the last axis, as a transformer's norms do."""
    name = type(module).__name__
    return bool(re.search("LayerNorm|RMSNorm", name, re.IGNORECASE)) and not name.endswith("2d")


def is_attention(call: ModuleCall) -> bool:
    kind, attribute = type(call.module).__name__, call.name.rpartition(".")[2]
    named_so = re.search("attn|attention", f"{kind} {attribute}", re.IGNORECASE)
    return bool(named_so) and not kind.endswith(("Block", "Layer"))


def transformer_blocks(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """The smallest modules that hold an attention and a norm of the stream that they return."""
    calls = [call for call in calls if call.sees_image and len(call.shape) in (3, 4)]
    attentions = [call for call in calls if is_attention(call)]
    normed = [call for call in calls if call not in attentions and _stream_norms(call, calls)]
    blocks = [call for call in normed if any(map(call.contains, attentions))]
    if not blocks:  # attention under another name: settle for the numbered modules on tokens
        blocks = [call for call in normed if len(call.shape) == 3 and call.name[-1:].isdigit()]
    innermost = [block for block in blocks if not any(map(block.contains, blocks))]
    # Where each attention holds its own norm, and no module pairs it with an MLP, the whole stack
    # looks like one block.
    normed = [call for call in attentions if _stream_norms(call, calls)]
    normed = [call for call in normed if not any(other.contains(call) for other in normed)]
    return normed if len(innermost) <= 1 < len(normed) else innermost


def site_in(block: ModuleCall, site: str, calls: Sequence[ModuleCall]) -> ModuleCall:
    """The block itself, or the norm that belongs to its attention or its feed-forward network."""
    if site == "block":
        return block
    norms = _stream_norms(block, calls)
    depth = min(norm.name.count(".") for norm in norms)  # deeper ones sit inside the attention
    outer = [norm for norm in norms if norm.name.count(".") == depth]
    if site == "mlp" and len(outer) < 2:
        raise ValueError(f"{block.name} has no second normalisation. Use another site, or layer=.")
    return outer[0 if site == "attention" else 1]


def _stream_norms(block: ModuleCall, calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    inside = (call for call in calls if block.contains(call) and call.sees_image)
    return [c for c in inside if is_token_norm(c.module) and _same_stream(c.shape, block.shape)]


def _same_stream(norm: torch.Size, block: torch.Size) -> bool:
    """The same tokens, perhaps with the channels moved or cut into windows, which pads them."""
    return norm[-1] in (block[1], block[-1]) and 1 <= norm.numel() / block.numel() < 2


def convolutional_stages(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """For each resolution above 1x1, the outermost module that ends on it."""
    maps = [call for call in calls if call.sees_image and len(call.shape) == 4]
    convolved = {call.shape[2:] for call in maps if isinstance(call.module, nn.Conv2d)}
    stages = []
    for size in convolved - {(1, 1)}:
        stages.append(outermost([call for call in maps if call.shape[2:] == size]))
    return sorted(stages, key=lambda call: call.end)


def spatial_convolutions(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Those that take the whole of an image's grid for one. A 1x1 convolution works on any list."""
    whole = (call for call in calls if call.sees_image and call.shape[0] == 1)
    return [c for c in whole if isinstance(c.module, nn.Conv2d) and min(c.module.kernel_size) > 1]


def stage_candidates(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """For each shape that a numbered module returns, or that has a convolution's grid, the
    outermost, last module that returns it. That leaves out attention matrices."""
    maps = [call for call in calls if call.sees_image and len(call.shape) in (3, 4)]
    grids = {call.shape[2:] for call in spatial_convolutions(calls)}
    shapes = {c.shape for c in maps if c.shape[2:] in grids or c.name.split(".")[-1].isdigit()}
    found = (outermost([call for call in maps if call.shape == shape]) for shape in shapes)
    return sorted(found, key=lambda call: call.end)


def end_of_stage(on_grid: Sequence[ModuleCall], calls: Sequence[ModuleCall]) -> ModuleCall:
    """The last of a grid's layers, but for those with which the next numbered stage begins."""
    numbered = [call for call in calls if call.name[-1:].isdigit()]
    whole = [layer for layer in on_grid if not any(call.contains(layer) for call in numbered)]
    return max(whole, key=lambda call: call.end) if whole else outermost(on_grid)


def outermost(calls: Sequence[ModuleCall]) -> ModuleCall:
    return max(calls, key=lambda call: (-call.name.count("."), call.end))


def likely_layers(calls: Sequence[ModuleCall], most: int = 8) -> str:
    """For error messages: late modules whose output has positions."""
    spatial = [call for call in calls if call.sees_image and len(call.shape) in (3, 4)]
    likely = [call for call in spatial if is_token_norm(call.module)] or spatial
    return ", ".join(f"{call.name!r} {tuple(call.shape)}" for call in likely[-most:]) or "none"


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
        self._measured: dict[ModuleCall, TokenMap | None] = {}

    def token_maps(self, layers: Sequence[ModuleCall]) -> dict[ModuleCall, TokenMap]:
        """Of those layers whose tokens have a place. Any number of them costs eight passes."""
        self._measure([layer for layer in layers if layer not in self._measured], TokenHints())
        return {layer: tokens for layer in layers if (tokens := self._measured[layer])}

    def sites(self, *layers: ModuleCall) -> list[Site]:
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

    def _measure(self, layers: Sequence[ModuleCall], hints: TokenHints) -> None:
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


Layers = nn.Module | str | Sequence[nn.Module | str]


@dataclass(frozen=True)
class Placement:
    """What the user asked for: either `layer`, or any of the three that steer the search."""

    layer: Layers | None = None
    site: str | None = None
    first_block: int | None = None
    last_block: int | None = None
    single: bool = False  # IBA: only the first of the blocks, and on its output by default

    def __post_init__(self) -> None:
        if self.site is not None:
            check_choice("site", self.site, SITES)
        if self.layer is not None and (self.site, self.first_block, self.last_block) != (None,) * 3:
            raise ValueError("Pass either layer, or site and the blocks' numbers, but not both.")
        entries = self.entries()
        if self.layer is not None and not entries:
            raise ValueError("layer is empty. Leave it out to have the layers found.")
        if not all(isinstance(entry, nn.Module | str) for entry in entries):
            raise TypeError(f"layer must be modules or their names, not {self.layer!r}.")

    def entries(self) -> list[Any]:
        if self.layer is None:
            return []
        return list(self.layer) if isinstance(self.layer, list | tuple) else [self.layer]

    def choose(self, anatomy: Anatomy) -> list[ModuleCall]:
        """The layers, in the order in which they run."""
        if self.layer is None:
            found = self._search(anatomy)
            return found[:1] if self.single else found
        calls, names = anatomy.calls, anatomy.names
        given = {call for entry in self.entries() for call in _calls_of(entry, calls, names)}
        if self.single and len(given) > 1:
            raise ValueError(f"IBA takes one layer, not {len(given)}. CoIBA takes several.")
        return sorted(given, key=lambda call: call.end)

    def _search(self, anatomy: Anatomy) -> list[ModuleCall]:
        """Blocks, if the late stages have any whose tokens have a place; else those stages."""
        calls, site = anatomy.calls, self.site or ("block" if self.single else "attention")
        n_late = 1 if self.first_block == -1 else 2  # the last layer is in the last stage
        norms = {block: site_in(block, "attention", calls) for block in transformer_blocks(calls)}
        ends = stage_candidates(calls)
        grids = {c: t.shape for c, t in anatomy.token_maps([*norms.values(), *ends]).items()}
        by_grid = ([c for c in ends if grids.get(c) == grid] for grid in set(grids.values()))
        stages = sorted((end_of_stage(own, calls) for own in by_grid if own), key=lambda c: c.end)
        blocks = [block for block, norm in norms.items() if norm in grids]
        block_grids = [grids[norms[block]] for block in blocks]
        late = [grids[stage] for stage in stages[-n_late:]] or block_grids
        if any(grid in late for grid in block_grids) or (blocks and self.site):
            span = self._span(_default_span(block_grids, late), blocks)
            return [site_in(blocks[i], site, calls) for i in span]
        if not stages:
            raise ValueError(
                "Found no layer whose tokens have a place in the image. Use MHE, or pass layer= as "
                f"modules or their names. Likely layers: {likely_layers(calls)}."
            )
        if self.site not in (None, "block"):
            raise ValueError(f"site={self.site!r} needs a transformer, and this model is a CNN.")
        return [stages[i] for i in self._span(range(len(stages))[-2:], stages)]

    def _span(self, default: range, blocks: Sequence[ModuleCall]) -> range:
        n = len(blocks)
        first = default[0] if self.first_block is None else check_block(self.first_block, n)
        last = max(default[-1], first)
        if self.last_block is not None:
            last = check_block(self.last_block, n)
        if first > last:
            raise ValueError(f"last_block is {last}, before the first, {first}. Set first_block.")
        return range(first, last + 1)


def _default_span(grids: Sequence[tuple[int, int]], late: Sequence[tuple[int, int]]) -> range:
    """The last two thirds of a plain ViT, or else the late stage with the most blocks."""
    longest = max(reversed(grids), key=lambda grid: (grid in late, grids.count(grid)))
    if grids.count(longest) == len(grids):
        return range(len(grids) // 3, len(grids))
    return range(grids.index(longest), len(grids) - grids[::-1].index(longest))


def _calls_of(
    entry: nn.Module | str, calls: Sequence[ModuleCall], names: Mapping[nn.Module, str]
) -> Iterator[ModuleCall]:
    module = _module_named(entry, calls, names) if isinstance(entry, str) else entry
    call = next((call for call in calls if call.module is module), None)
    if call is None and isinstance(module, nn.ModuleList | nn.Sequential) and len(module):
        for child in module:  # a list, or a slice of a Sequential, is never called itself
            yield from _calls_of(child, calls, names)
        return
    if call is None:
        problem = "never ran in the forward pass, or returned no tensor"
    elif call.n_calls > 1:
        problem = f"runs {call.n_calls} times in a forward pass"
    elif not call.sees_image:
        problem = "does not depend on the image"
    else:
        yield call
        return
    raise ValueError(
        f"The layer {names[module]!r} {problem}. Choose another, or leave layer out. "
        f"Likely layers: {likely_layers(calls)}."
    )


def _module_named(
    name: str, calls: Sequence[ModuleCall], names: Mapping[nn.Module, str]
) -> nn.Module:
    """A name may leave out the wrappers that lead to the model."""
    matches = [module for module, own in names.items() if own == name]
    matches = matches or [module for module, own in names.items() if own.endswith(f".{name}")]
    if len(matches) != 1:
        raise ValueError(
            f"{len(matches) or 'No'} modules are named {name!r}. "
            f"Likely layers: {likely_layers(calls)}."
        )
    return matches[0]
