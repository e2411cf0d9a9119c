"""A backward pass that treats a network's own scaling factors as constants.

A norm's variance, the attention weights and an activation's gate each multiply the signal by a
function of that signal. Held constant, they leave a gradient that shares the output out among the
inputs and biases exactly (Mehri, Baghshah and Pilehvar, LibraGrad, CVPR 2025). The forward pass
computes what it always did, no module is touched, and any other operation keeps its plain gradient.

PyTorch's fused attention functions, in plain operations that expose the attention matrix.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from captum_common.arguments import working_dtype
from captum_common.layers.placement import UnsupportedModelError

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


_RESHAPES = ("ToCopy", "View", "UnsafeView", "Clone", "Expand", "Transpose", "Permute", "Alias")
_FACTORS = ("Softmax", "Sigmoid", "Rsqrt")  # attention, a gate, and a norm that is written by hand


class Balanced(TorchFunctionMode):
    """Run the forward pass inside it."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with suppress(UnsupportedModelError), self:  # a mode is off inside its own handler
                return multi_head_attention(*args, **kwargs)
        if func in _RULES and args and any(map(_in_graph, args)):
            return _RULES[func](func, *args, **kwargs)
        return func(*args, **kwargs)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: Tensor, compute: Callable[[], Tensor], backward: Any) -> Tensor:
        context.rule = backward
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.rule(gradient), None, None


def _in_graph(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _norm(func: Any, x: Tensor, shape: Any, **options: Any) -> Tensor:
    if any(map(_in_graph, options.values())):  # the weights themselves depend on the image
        return func(x, shape, **options)
    axes, weight = tuple(range(-len(shape), 0)), options.get("weight")

    def centred(values: Tensor) -> Tensor:
        return values - values.mean(axes, keepdim=True) if func is functional.layer_norm else values

    variance = centred(x.detach().to(working_dtype(x))).square().mean(axes, keepdim=True)
    scale = (variance + (options.get("eps") or torch.finfo(x.dtype).eps)).rsqrt()

    def backward(gradient: Tensor) -> Tensor:
        return centred(gradient if weight is None else gradient * weight) * scale

    return _WithBackward.apply(x, lambda: func(x, shape, **options), backward)


def _gated(func: Any, x: Tensor, **options: Any) -> Tensor:
    if options.get("inplace"):
        return x.copy_(_gated(func, x.clone()))
    value = func(x.detach(), **options)
    return _WithBackward.apply(x, lambda: value, (value / x.detach()).nan_to_num_(0.5).mul)


def _fused_attention(func: Any, *args: Any, **options: Any) -> Tensor:
    if len(args) > 2 and _in_graph(args[2]):
        args = (args[0].detach(), args[1].detach(), *args[2:])
    return func(*args, **options)


def _product(func: Any, *args: Any, **options: Any) -> Tensor:
    """Only where the other side carries the signal on. Else the factor is the signal."""
    if len(args) == 2 and all(map(_in_graph, args)) and sum(map(_is_factor, args)) == 1:
        args = tuple(arg.detach() if _is_factor(arg) else arg for arg in args)
    return func(*args, **options)


def _is_factor(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    while node and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_FACTORS)


_PRODUCTS = (Tensor.matmul, Tensor.__matmul__, torch.matmul, torch.bmm, Tensor.mul, torch.mul)
_RULES: dict[Any, Callable[..., Tensor]] = {
    functional.layer_norm: _norm,
    functional.rms_norm: _norm,
    functional.gelu: _gated,
    functional.silu: _gated,
    functional.scaled_dot_product_attention: _fused_attention,
    **dict.fromkeys(_PRODUCTS, _product),
}
