"""PyTorch's fused attention functions, in plain operations that expose the attention matrix."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.layers.anatomy import UnsupportedModelError

_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)
_UNUSUAL = ("bias_k", "add_zero_attn", "key_padding_mask", "use_separate_proj_weight", "static_k")


def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal or query.shape[:-2] != key.shape[:-2]:
        raise UnsupportedModelError("its attention is causal, or shares keys between heads")
    return _weights(query, key, attn_mask, scale) @ value


def multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, on (tokens, batch, channels)."""
    given = _MULTI_HEAD.bind(*args, **kwargs).arguments
    for name in _UNUSUAL:
        if given.get(name) is not None and given[name] is not False:
            raise UnsupportedModelError(f"its nn.MultiheadAttention uses {name}")
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    parts = zip(("query", "key", "value"), given["in_proj_weight"].chunk(3), biases, strict=True)
    query, key, value = (
        functional.linear(given[name], weight, bias)
        .unflatten(2, (given["num_heads"], -1))
        .permute(1, 2, 0, 3)
        for name, weight, bias in parts
    )
    mask = given.get("attn_mask")
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, query.shape[:2])
    weights = _weights(query, key, mask, None)
    mixed = (weights @ value).permute(2, 0, 1, 3).flatten(2)
    output = functional.linear(mixed, given["out_proj_weight"], given["out_proj_bias"])
    if not given.get("need_weights", True):
        return output, None
    return output, (weights.detach().mean(1) if given.get("average_attn_weights") else weights)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    logits = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)
    if mask is not None:
        logits = logits + (mask if mask.is_floating_point() else torch.log(mask.to(logits)))
    return logits.softmax(-1)


UNFUSED: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: dot_product_attention,
    functional.multi_head_attention_forward: multi_head_attention,
}
