"""This module chooses the layers at which a method works.

The user may name them. Otherwise they are searched for in the model's trace, among two kinds of
part. A block is one attention and its feed-forward network in a transformer. A stage is a part of
the model that works at one resolution, as in a CNN or a hierarchical transformer.

The layers that are found must cut every path from the image to the output. So in a model with
parallel branches, the search is repeated in each branch.

The trace is a list of `ModuleCall`s, one for each module that ran, and layers are returned as such
calls. In this file a "site" is one of the three places in a block that `SITES` names.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import nn

from ..checks import check_block, check_choice
from .anatomy import Anatomy
from .responses import GridSize
from .tracing import ModuleCall, outermost, stage_candidates

# The user may give a layer as a module or by its name, and may give one layer or several.
Layer = nn.Module | str
Layers = Layer | Sequence[Layer]

# Within a block, a method may work at the attention's norm, at the MLP's norm, or at the output.
SITES = ("attention", "mlp", "block")
# The default layers lie within this many stages of the end, where features are about classes.
_N_LATE_STAGES = 2
# An error suggests at most this many layers.
_MOST_SUGGESTIONS = 8


class UnsupportedModelError(Exception):
    """The model does something that a method is not defined for. The message says what."""


class _Parts(NamedTuple):
    """These are the blocks or the stages of one branch, in the order in which they run.

    Attributes:
        parts: The blocks, or the layers that end the stages.
        layers: The layer that a method would work on in each of them.
        default: The numbers of the parts that are used unless the user says otherwise.
    """

    parts: Sequence[ModuleCall]
    layers: Sequence[ModuleCall]
    default: range

    def cut_at(self, numbers: Sequence[int]) -> list[ModuleCall]:
        """Return each of these layers, followed by its part.

        The residual stream goes round a block's norm, but is read through it. So a block stands in
        for its norm when paths are counted.
        """
        return [calls[number] for number in numbers for calls in (self.layers, self.parts)]


@dataclass(frozen=True)
class Placement:
    """A placement holds the user's choice of layers, or the options that steer the search for them.

    Attributes:
        layer: The layers that the user has named. The next three options must then be None.
        site: The place within each block, which is one of `SITES`.
        first_block: The number of the first block or stage. A negative one counts from the end.
        last_block: The number of the last one, which is included.
        single: Whether the method takes only one layer, as IBA does. The search then returns the
            layer in the first of the selected blocks, and `site` defaults to "block".
        is_last: Whether that one layer should lie in the last block or stage, as a CAM's does.
    """

    layer: Layers | None = None
    site: str | None = None
    first_block: int | None = None
    last_block: int | None = None
    single: bool = False
    is_last: bool = False

    def __post_init__(self) -> None:
        if self.site is not None:
            check_choice("site", self.site, SITES)
        if self.layer is None:
            return
        search_options = (self.site, self.first_block, self.last_block)
        if any(option is not None for option in search_options):
            raise ValueError("Pass either layer, or site and the blocks' numbers, but not both.")
        if not self.named_layers:
            raise ValueError("layer is empty. Leave it out to have the layers found.")
        if not all(isinstance(layer, nn.Module | str) for layer in self.named_layers):
            raise TypeError(f"layer must be modules or their names, not {self.layer!r}.")

    @property
    def named_layers(self) -> list[Layer]:
        """Return `layer` as a list, which is empty if the user has named none."""
        if self.layer is None:
            return []
        if isinstance(self.layer, list | tuple):
            return list(self.layer)
        return [cast(Layer, self.layer)]

    def choose(self, anatomy: Anatomy) -> list[ModuleCall]:
        """Return the layers, in the order in which they run."""
        if self.layer is None:
            return self._search_one(anatomy) if self.single else self._search_all(anatomy)

        calls = set()
        for layer in self.named_layers:
            module = _module_named(layer, anatomy) if isinstance(layer, str) else layer
            calls.update(_calls_of(module, anatomy))
        if self.single and len(calls) > 1:
            raise ValueError(f"IBA takes one layer, not {len(calls)}. CoIBA takes several.")
        return sorted(calls, key=lambda call: call.end)

    def _search_all(self, anatomy: Anatomy) -> list[ModuleCall]:
        """Return layers in one branch after another, until no path goes round them."""
        layers: list[ModuleCall] = []
        cut: list[ModuleCall] = []
        choices = self._first_choices(anatomy)
        while choices:
            branch = choices[0]
            numbers = self._select(branch)
            layers += [branch.layers[number] for number in numbers]
            cut += branch.cut_at(numbers)
            choices = self._choices_among(anatomy.bypassing(cut), anatomy)
        anatomy.check_cut(cut)
        return sorted(layers, key=lambda call: call.end)

    def _search_one(self, anatomy: Anatomy) -> list[ModuleCall]:
        """Return the layer in the first selected part, or the next best if a path goes round it."""
        choices = self._first_choices(anatomy)
        cuts = [choices[0].cut_at(self._select(choices[0])[:1])]
        user_has_chosen = self.first_block is not None or self.last_block is not None
        if not user_has_chosen:
            for branch in choices:
                selected = self._select(branch)[0]
                cuts += [branch.cut_at([number]) for number in range(selected, -1, -1)]
        cut = next(filter(anatomy.is_cut_by, cuts), cuts[0])
        anatomy.check_cut(cut)
        return cut[:1]

    def _first_choices(self, anatomy: Anatomy) -> list[_Parts]:
        choices = self._choices_among(anatomy.calls, anatomy)
        if not choices:
            raise ValueError(
                "Found no layer whose tokens have a place in the image. Use MHE, or pass layer= as "
                f"modules or their names. Likely layers: {_likely_layers(anatomy.calls)}."
            )
        return choices

    def _choices_among(self, calls: Sequence[ModuleCall], anatomy: Anatomy) -> list[_Parts]:
        """Return the last branch's transformer blocks if its late stages have any, then its stages.

        Only blocks and stages whose tokens have a fixed place in the image are considered.
        """
        grid_by_block, grid_by_stage = _blocks_and_stages(anatomy.last_branch(calls), anatomy)
        blocks = list(grid_by_block)
        block_grids = list(grid_by_block.values())
        stages = list(grid_by_stage)

        # The last layer must lie in the last stage, so blocks in the stage before do not count.
        wants_last = self.is_last or self.first_block == -1
        n_late_stages = 1 if wants_last else _N_LATE_STAGES
        late_grids = list(grid_by_stage.values())[-n_late_stages:]
        if not late_grids:
            late_grids = block_grids

        choices = []
        has_late_blocks = any(grid in late_grids for grid in block_grids)
        user_wants_blocks = self.site is not None
        if has_late_blocks or (blocks and user_wants_blocks):
            default_site = "block" if self.single and not self.is_last else "attention"
            layers = [site_in(block, self.site or default_site, anatomy.calls) for block in blocks]
            choices.append(_Parts(blocks, layers, _default_blocks(block_grids, late_grids)))
        if stages and self.site in (None, "block"):
            first_late_stage = max(len(stages) - _N_LATE_STAGES, 0)
            choices.append(_Parts(stages, stages, range(first_late_stage, len(stages))))
        if stages and not choices:
            raise ValueError(f"site={self.site!r} needs a transformer, and this model is a CNN.")
        return choices

    def _select(self, branch: _Parts) -> range:
        """Return the numbers of the parts from `first_block` to `last_block`.

        An end that the user has left open is taken from the branch's default.
        """
        n_parts = len(branch.parts)
        first = n_parts - 1 if self.is_last else branch.default[0]
        if self.first_block is not None:
            first = check_block(self.first_block, n_parts)
        last = max(branch.default[-1], first)
        if self.last_block is not None:
            last = check_block(self.last_block, n_parts)
        if first > last:
            raise ValueError(f"last_block is {last}, before the first, {first}. Set first_block.")
        return range(first, last + 1)


def transformer_blocks(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return the smallest modules that hold an attention, and a norm on their residual stream."""
    layers = [call for call in calls if call.may_hold_tokens]
    attentions = [layer for layer in layers if is_attention(layer)]
    with_norm = [layer for layer in layers if _stream_norms(layer, layers)]
    candidates = [layer for layer in with_norm if layer not in attentions]

    blocks = [layer for layer in candidates if _contains_any(layer, attentions)]
    if not blocks:
        # No attention was recognised by its name. So accept any numbered module, such as
        # "blocks.3", that has a norm and returns a sequence of tokens.
        blocks = [layer for layer in candidates if len(layer.shape) == 3 and _is_numbered(layer)]
    smallest_blocks = [block for block in blocks if not _contains_any(block, blocks)]

    # In some models each attention holds its own norm, and no module pairs it with an MLP. The
    # whole stack then looks like one block, and the attentions are the real blocks.
    normed_attentions = [layer for layer in with_norm if layer in attentions]
    outer_attentions = [
        layer for layer in normed_attentions if not _is_inside_any(layer, normed_attentions)
    ]
    if len(smallest_blocks) <= 1 and len(outer_attentions) > 1:
        return outer_attentions
    return smallest_blocks


def is_attention(call: ModuleCall) -> bool:
    """Tell whether the module is an attention, by its class's name or by its own."""
    class_name = type(call.module).__name__
    if class_name.endswith(("Block", "Layer")):
        # An "AttentionBlock" holds an attention, but is not one.
        return False
    names = f"{class_name} {call.attribute_name}"
    return re.search("attn|attention", names, re.IGNORECASE) is not None


def site_in(block: ModuleCall, site: str, calls: Sequence[ModuleCall]) -> ModuleCall:
    """Return the block itself, or the norm that belongs to its attention or to its MLP."""
    if site == "block":
        return block
    norms = _stream_norms(block, calls)
    # Any norms that are nested more deeply sit inside the attention.
    least_depth = min(norm.depth for norm in norms)
    outer_norms = [norm for norm in norms if norm.depth == least_depth]
    if site == "attention":
        return outer_norms[0]
    if len(outer_norms) < 2:
        raise ValueError(f"{block.name} has no second normalisation. Use another site, or layer=.")
    return outer_norms[1]


def convolutional_stages(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return the outermost module at each resolution above 1x1 that a convolution puts out."""
    feature_maps = [call for call in calls if call.sees_image and len(call.shape) == 4]
    sizes = {call.shape[2:] for call in feature_maps if isinstance(call.module, nn.Conv2d)}
    stages = []
    for size in sizes - {(1, 1)}:
        stages.append(outermost([call for call in feature_maps if call.shape[2:] == size]))
    return sorted(stages, key=lambda call: call.end)


def _blocks_and_stages(
    calls: Sequence[ModuleCall], anatomy: Anatomy
) -> tuple[dict[ModuleCall, GridSize], dict[ModuleCall, GridSize]]:
    """Return the blocks and the stages whose tokens have a place, in order, each with its grid.

    A stage is represented by the layer that ends it.
    """
    first_norms = {block: site_in(block, "attention", calls) for block in transformer_blocks(calls)}
    candidates = stage_candidates(calls)
    # The blocks and the stages are measured in one call, so that they share its forward passes.
    token_maps = anatomy.token_maps([*first_norms.values(), *candidates])

    grid_by_block = {
        block: token_maps[norm].shape for block, norm in first_norms.items() if norm in token_maps
    }

    candidates_by_grid: dict[GridSize, list[ModuleCall]] = {}
    for candidate in candidates:
        if candidate in token_maps:
            candidates_by_grid.setdefault(token_maps[candidate].shape, []).append(candidate)
    stages = [_end_of_stage(layers, calls) for layers in candidates_by_grid.values()]
    stages.sort(key=lambda call: call.end)
    grid_by_stage = {stage: token_maps[stage].shape for stage in stages}
    return grid_by_block, grid_by_stage


def _end_of_stage(layers: Sequence[ModuleCall], calls: Sequence[ModuleCall]) -> ModuleCall:
    """Return the layer that ends a stage, among layers that share the stage's grid.

    The next stage may begin on the same grid, before it shrinks the image. So a layer inside a
    numbered module, such as "layer3", is taken only if there is no other.
    """
    numbered_modules = [call for call in calls if _is_numbered(call)]
    outer_layers = [layer for layer in layers if not _is_inside_any(layer, numbered_modules)]
    if outer_layers:
        return max(outer_layers, key=lambda call: call.end)
    return outermost(layers)


def _default_blocks(block_grids: Sequence[GridSize], late_grids: Sequence[GridSize]) -> range:
    """Return the numbers of the blocks that are used unless the user says otherwise.

    In a plain ViT, whose blocks all share a grid, these are the last two thirds. Otherwise they are
    the blocks of the late stage that has the most. If stages tie, the later one wins.
    """
    n_blocks = len(block_grids)
    if len(set(block_grids)) == 1:
        return range(n_blocks // 3, n_blocks)

    def preference(grid: GridSize) -> tuple[bool, int]:
        return grid in late_grids, block_grids.count(grid)

    # `max` returns the first of equals, so the reversal makes the later stage win a tie.
    best_grid = max(reversed(block_grids), key=preference)
    numbers = [number for number, grid in enumerate(block_grids) if grid == best_grid]
    return range(numbers[0], numbers[-1] + 1)


def _stream_norms(block: ModuleCall, calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return the norms inside the block that act on the stream of tokens that the block returns."""
    inner_calls = [call for call in calls if block.contains(call) and call.sees_image]
    norms = [call for call in inner_calls if _is_token_norm(call.module)]
    return [norm for norm in norms if _holds_same_tokens(norm.shape, block.shape)]


def _holds_same_tokens(norm_shape: torch.Size, block_shape: torch.Size) -> bool:
    """Tell whether a norm's output could be the block's tokens in another layout.

    The block may have its channels first or last. It may also cut the tokens into windows before
    the norm. Windows add padding tokens, but are assumed never to double the number of tokens.
    """
    has_same_channels = norm_shape[-1] in (block_shape[1], block_shape[-1])
    return has_same_channels and 1 <= norm_shape.numel() / block_shape.numel() < 2


def _is_token_norm(module: nn.Module) -> bool:
    """Tell whether the module normalises over the last axis, as a transformer's norms do."""
    class_name = type(module).__name__
    is_norm = re.search("LayerNorm|RMSNorm", class_name, re.IGNORECASE) is not None
    return is_norm and not class_name.endswith("2d")


def _is_numbered(call: ModuleCall) -> bool:
    """Tell whether the module's name ends in a digit, as "blocks.3" and "layer4" do."""
    return call.name[-1:].isdigit()


def _contains_any(call: ModuleCall, inner_calls: Sequence[ModuleCall]) -> bool:
    return any(call.contains(inner) for inner in inner_calls)


def _is_inside_any(call: ModuleCall, outer_calls: Sequence[ModuleCall]) -> bool:
    return any(outer.contains(call) for outer in outer_calls)


def _module_named(name: str, anatomy: Anatomy) -> nn.Module:
    """Return the module of this name. The name may leave out the wrappers round the model."""
    paths = anatomy.names
    matches = [module for module, path in paths.items() if path == name]
    if not matches:
        matches = [module for module, path in paths.items() if path.endswith(f".{name}")]
    if len(matches) != 1:
        how_many = len(matches) if matches else "No"
        raise ValueError(
            f"{how_many} modules are named {name!r}. "
            f"Likely layers: {_likely_layers(anatomy.calls)}."
        )
    return matches[0]


def _calls_of(module: nn.Module, anatomy: Anatomy) -> list[ModuleCall]:
    """Return the calls that a module stands for, or refuse it if no method can work there."""
    call = next((call for call in anatomy.calls if call.module is module), None)
    if call is not None and call.sees_image:
        return [call]

    if call is None and isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 0:
        # A list, or a slice of a Sequential, is never called itself. It stands for its items.
        calls = []
        for item in module:
            calls += _calls_of(item, anatomy)
        return calls

    if call is None:
        problem = "never ran in the forward pass, or returned no tensor"
    elif call.n_image_runs > 1:
        problem = f"runs {call.n_image_runs} times in a forward pass"
    else:
        problem = "does not depend on the image"
    raise ValueError(
        f"The layer {anatomy.names[module]!r} {problem}. Choose another, or leave layer out. "
        f"Likely layers: {_likely_layers(anatomy.calls)}."
    )


def _likely_layers(calls: Sequence[ModuleCall]) -> str:
    """List the last few layers that may hold tokens, for an error message. Norms are preferred."""
    layers = [call for call in calls if call.may_hold_tokens]
    if not layers:
        return "none"
    norms = [layer for layer in layers if _is_token_norm(layer.module)]
    suggestions = norms if norms else layers
    return ", ".join(
        f"{layer.name!r} {tuple(layer.shape)}" for layer in suggestions[-_MOST_SUGGESTIONS:]
    )
