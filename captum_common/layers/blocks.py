"""Finding a model's transformer blocks, their normalisations, and a CNN's stages in a trace."""

import re
from collections.abc import Sequence

import torch
from torch import nn

from .tracing import Call

SITES = ("attention", "mlp", "block")


def is_token_norm(module: nn.Module) -> bool:
    """Whether it normalises over the last axis, as a transformer's norms do."""
    name = type(module).__name__
    return bool(re.search("LayerNorm|RMSNorm", name, re.IGNORECASE)) and not name.endswith("2d")


def is_attention(call: Call) -> bool:
    kind, attribute = type(call.module).__name__, call.name.rpartition(".")[2]
    named_so = re.search("attn|attention", f"{kind} {attribute}", re.IGNORECASE)
    return bool(named_so) and not kind.endswith(("Block", "Layer"))


def transformer_blocks(calls: Sequence[Call]) -> list[Call]:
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


def site_in(block: Call, site: str, calls: Sequence[Call]) -> Call:
    """The block itself, or the norm that belongs to its attention or its feed-forward network."""
    if site == "block":
        return block
    norms = _stream_norms(block, calls)
    depth = min(norm.name.count(".") for norm in norms)  # deeper ones sit inside the attention
    outer = [norm for norm in norms if norm.name.count(".") == depth]
    if site == "mlp" and len(outer) < 2:
        raise ValueError(f"{block.name} has no second normalisation. Use another site, or layer=.")
    return outer[0 if site == "attention" else 1]


def _stream_norms(block: Call, calls: Sequence[Call]) -> list[Call]:
    inside = (call for call in calls if block.contains(call) and call.sees_image)
    return [c for c in inside if is_token_norm(c.module) and _same_stream(c.shape, block.shape)]


def _same_stream(norm: torch.Size, block: torch.Size) -> bool:
    """The same tokens, perhaps with the channels moved or cut into windows, which pads them."""
    return norm[-1] in (block[1], block[-1]) and 1 <= norm.numel() / block.numel() < 2


def convolutional_stages(calls: Sequence[Call]) -> list[Call]:
    """For each resolution above 1x1, the outermost module that ends on it."""
    maps = [call for call in calls if call.sees_image and len(call.shape) == 4]
    convolved = {call.shape[2:] for call in maps if isinstance(call.module, nn.Conv2d)}
    stages = []
    for size in convolved - {(1, 1)}:
        stages.append(outermost([call for call in maps if call.shape[2:] == size]))
    return sorted(stages, key=lambda call: call.end)


def spatial_convolutions(calls: Sequence[Call]) -> list[Call]:
    """Those that take the whole of an image's grid for one. A 1x1 convolution works on any list."""
    whole = (call for call in calls if call.sees_image and call.shape[0] == 1)
    return [c for c in whole if isinstance(c.module, nn.Conv2d) and min(c.module.kernel_size) > 1]


def stage_candidates(calls: Sequence[Call]) -> list[Call]:
    """For each shape that a numbered module returns, or that has a convolution's grid, the
    outermost, last module that returns it. That leaves out attention matrices."""
    maps = [call for call in calls if call.sees_image and len(call.shape) in (3, 4)]
    grids = {call.shape[2:] for call in spatial_convolutions(calls)}
    shapes = {c.shape for c in maps if c.shape[2:] in grids or c.name.split(".")[-1].isdigit()}
    found = (outermost([call for call in maps if call.shape == shape]) for shape in shapes)
    return sorted(found, key=lambda call: call.end)


def end_of_stage(on_grid: Sequence[Call], calls: Sequence[Call]) -> Call:
    """The last of a grid's layers, but for those with which the next numbered stage begins."""
    numbered = [call for call in calls if call.name[-1:].isdigit()]
    whole = [layer for layer in on_grid if not any(call.contains(layer) for call in numbered)]
    return max(whole, key=lambda call: call.end) if whole else outermost(on_grid)


def outermost(calls: Sequence[Call]) -> Call:
    return max(calls, key=lambda call: (-call.name.count("."), call.end))


def likely_layers(calls: Sequence[Call], most: int = 8) -> str:
    """For error messages: late modules whose output has positions."""
    spatial = [call for call in calls if call.sees_image and len(call.shape) in (3, 4)]
    likely = [call for call in spatial if is_token_norm(call.module)] or spatial
    return ", ".join(f"{call.name!r} {tuple(call.shape)}" for call in likely[-most:]) or "none"
