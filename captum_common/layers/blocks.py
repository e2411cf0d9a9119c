"""Finding a model's transformer blocks, their normalisations, and a CNN's stages in a trace."""

import re
from collections.abc import Sequence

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


def default_span(blocks: Sequence[Call]) -> range:
    """The last two thirds of a plain ViT; of a hierarchical one, the stage with the most blocks."""
    shapes = [block.shape for block in blocks]
    longest = max(reversed(shapes), key=shapes.count)
    if shapes.count(longest) == len(blocks):
        return range(len(blocks) // 3, len(blocks))
    return range(shapes.index(longest), len(shapes) - shapes[::-1].index(longest))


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
    inside = (call for call in calls if block.contains(call) and call.shape == block.shape)
    return [call for call in inside if is_token_norm(call.module)]


def convolutional_stages(calls: Sequence[Call]) -> list[Call]:
    """For each resolution above 1x1, the outermost module that ends on it."""
    maps = [call for call in calls if call.sees_image and len(call.shape) == 4]
    convolved = {call.shape[2:] for call in maps if isinstance(call.module, nn.Conv2d)}
    stages = []
    for size in convolved - {(1, 1)}:
        rivals = [call for call in maps if call.shape[2:] == size]
        stages.append(max(rivals, key=lambda call: (-call.name.count("."), call.end)))
    return sorted(stages, key=lambda call: call.end)


def likely_layers(calls: Sequence[Call], most: int = 8) -> str:
    """For error messages: late modules whose output has positions."""
    spatial = [call for call in calls if call.sees_image and len(call.shape) in (3, 4)]
    likely = [call for call in spatial if is_token_norm(call.module)] or spatial
    return ", ".join(f"{call.name!r} {tuple(call.shape)}" for call in likely[-most:]) or "none"
