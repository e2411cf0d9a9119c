"""This module holds the balanced gradient, which treats a network's scaling factors as constants.

A norm's variance, the attention weights and an activation's gate each multiply the signal by a
function of that same signal. If these factors are held constant, the network is affine, so the
inputs and the biases, each times its gradient, add up exactly to the output (Mehri, Baghshah and
Pilehvar, LibraGrad, CVPR 2025).

`Balanced` holds the factors constant by intercepting torch's functions, so the model is not
altered. PyTorch's fused attention functions never expose their attention weights, so this file also
has versions of them in plain operations. The attention methods in `baselines` use those too.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from captum_common.arguments import working_dtype
from captum_common.layers.placement import UnsupportedModelError

TorchFunction = Callable[..., Any]

# These are prefixes of the names of autograd's nodes. A factor node computes a scaling factor: the
# weights of an attention, a gate, or the scale of a norm that is written by hand. A rearranging
# node may follow a factor node, and only copies, casts or reshapes its values.
_FACTOR_NODES = ("Softmax", "Sigmoid", "Rsqrt")
_REARRANGING_NODES = (
    "ToCopy",
    "View",
    "UnsafeView",
    "Clone",
    "Expand",
    "Transpose",
    "Permute",
    "Alias",
)
# GELU and SiLU compute x * gate(x), and for both the gate at 0 is one half.
_GATE_AT_ZERO = 0.5

_MULTI_HEAD_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
# `multi_head_attention` does not reproduce these options, which vision transformers rarely use.
_UNSUPPORTED_OPTIONS = (
    "bias_k",
    "add_zero_attn",
    "key_padding_mask",
    "use_separate_proj_weight",
    "static_k",
)


class Balanced(TorchFunctionMode):
    """A forward pass that runs inside this context gets the balanced gradient.

    The values of the forward pass do not change. An operation that has no entry in `_RULES` keeps
    its plain gradient.
    """

    def __torch_function__(
        self,
        function: TorchFunction,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if function is functional.multi_head_attention_forward:
            # torch disables a mode inside its own handler, so the mode is entered again to see the
            # plain operations. If the attention has an unsupported option, the fused function runs
            # below, with its plain gradient.
            with suppress(UnsupportedModelError), self:
                return multi_head_attention(*args, **kwargs)
        if function in _RULES and any(_is_in_graph(argument) for argument in args):
            return _RULES[function](function, *args, **kwargs)
        return function(*args, **kwargs)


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
    """Compute `scaled_dot_product_attention` in plain operations, without dropout."""
    shares_keys = query.shape[:-2] != key.shape[:-2]
    if is_causal or shares_keys:
        raise UnsupportedModelError("its attention is causal, or shares keys between heads")
    return _attention_weights(query, key, attn_mask, scale) @ value


def multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Compute `multi_head_attention_forward` in plain operations, without dropout.

    `nn.MultiheadAttention` calls that function, on tensors of shape (tokens, batch, channels).
    """
    arguments = _MULTI_HEAD_SIGNATURE.bind(*args, **kwargs).arguments
    for option in _UNSUPPORTED_OPTIONS:
        setting = arguments.get(option)
        if setting is not None and setting is not False:
            raise UnsupportedModelError(f"its nn.MultiheadAttention uses {option}")

    query, key, value = _project_into_heads(arguments)
    mask = arguments.get("attn_mask")
    if mask is not None and mask.dtype == torch.bool:
        # Here True forbids attention, while in `scaled_dot_product_attention` it allows it.
        mask = ~mask
    if mask is not None and mask.ndim == 3:
        # Such a mask has the batch and the heads folded into its first axis.
        mask = mask.unflatten(0, query.shape[:2])
    weights = _attention_weights(query, key, mask, scale=None)
    joined_heads = (weights @ value).permute(2, 0, 1, 3).flatten(2)
    output = functional.linear(
        joined_heads, arguments["out_proj_weight"], arguments["out_proj_bias"]
    )

    if not arguments.get("need_weights", True):
        return output, None
    if arguments.get("average_attn_weights"):
        return output, weights.detach().mean(1)
    return output, weights


# For each of PyTorch's fused attention functions, this holds its version in plain operations.
UNFUSED: dict[TorchFunction, TorchFunction] = {
    functional.scaled_dot_product_attention: dot_product_attention,
    functional.multi_head_attention_forward: multi_head_attention,
}


def _project_into_heads(arguments: Mapping[str, Any]) -> list[Tensor]:
    """Return the query, the key and the value, each (batch, heads, tokens, channels of a head)."""
    weights = arguments["in_proj_weight"].chunk(3)
    packed_bias = arguments["in_proj_bias"]
    biases = [None, None, None] if packed_bias is None else packed_bias.chunk(3)
    projections = []
    for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
        projected = functional.linear(arguments[name], weight, bias)
        by_head = projected.unflatten(2, (arguments["num_heads"], -1))
        projections.append(by_head.permute(1, 2, 0, 3))
    return projections


def _attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Return softmax(scale * Q K^T + mask), of shape (batch, heads, queries, keys)."""
    if scale is None:
        scale = query.shape[-1] ** -0.5
    logits = (query * scale) @ key.transpose(-2, -1)
    if mask is not None:
        if not mask.is_floating_point():
            # The logarithm turns True into 0, and False into minus infinity.
            mask = torch.log(mask.to(logits))
        logits = logits + mask
    return logits.softmax(-1)


class _WithBackward(torch.autograd.Function):
    """This returns `compute()`. The gradient of `signal` is `backward_rule(gradient)`."""

    @staticmethod
    def forward(
        context: Any,
        signal: Tensor,
        compute: Callable[[], Tensor],
        backward_rule: Callable[[Tensor], Tensor],
    ) -> Tensor:
        context.backward_rule = backward_rule
        return compute()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_rule(gradient), None, None


def _balanced_norm(
    norm: TorchFunction, signal: Tensor, normalised_shape: Sequence[int], **options: Any
) -> Tensor:
    """Run a layer norm or an RMS norm, with its variance as a constant."""
    if any(_is_in_graph(option) for option in options.values()):
        # The norm's own weights depend on the image, and the rule has no gradient for them.
        return norm(signal, normalised_shape, **options)
    axes = tuple(range(-len(normalised_shape), 0))
    weight = options.get("weight")
    epsilon = options.get("eps")
    if not epsilon:
        epsilon = torch.finfo(signal.dtype).eps

    def centred(values: Tensor) -> Tensor:
        """Subtract the mean if the norm does so. An RMS norm does not."""
        if norm is functional.layer_norm:
            return values - values.mean(axes, keepdim=True)
        return values

    constant_signal = signal.detach().to(working_dtype(signal))
    variance = centred(constant_signal).square().mean(axes, keepdim=True)
    scale = (variance + epsilon).rsqrt()

    def compute() -> Tensor:
        return norm(signal, normalised_shape, **options)

    def backward_rule(gradient: Tensor) -> Tensor:
        if weight is not None:
            gradient = gradient * weight
        return centred(gradient) * scale

    return _WithBackward.apply(signal, compute, backward_rule)


def _balanced_activation(activation: TorchFunction, signal: Tensor, **options: Any) -> Tensor:
    """Run an activation of the form x * gate(x), with its gate as a constant."""
    if options.get("inplace"):
        return signal.copy_(_balanced_activation(activation, signal.clone()))
    output = activation(signal.detach(), **options)
    gate = (output / signal.detach()).nan_to_num_(_GATE_AT_ZERO)
    return _WithBackward.apply(signal, lambda: output, lambda gradient: gate * gradient)


def _balanced_attention(attention: TorchFunction, *args: Any, **options: Any) -> Tensor:
    """Run a fused attention with the query and the key detached, so its weights are constants."""
    if len(args) < 3 or not _is_in_graph(args[2]):
        # `args[2]` is the value tensor. If it needs no gradient, detaching would leave none at all.
        return attention(*args, **options)
    query, key, *later_args = args
    return attention(query.detach(), key.detach(), *later_args, **options)


def _balanced_product(product: TorchFunction, *args: Any, **options: Any) -> Tensor:
    """Multiply a scaling factor by a signal, with the factor as a constant.

    An operand is held constant if it is a scaling factor and the other operand is not. Both must
    be in autograd's graph, since detaching the only operand that is would cut the gradient off.
    """
    if len(args) != 2 or not all(_is_in_graph(argument) for argument in args):
        return product(*args, **options)
    left, right = args
    left_is_factor = _is_scaling_factor(left)
    right_is_factor = _is_scaling_factor(right)
    if left_is_factor and not right_is_factor:
        left = left.detach()
    if right_is_factor and not left_is_factor:
        right = right.detach()
    return product(left, right, **options)


def _is_scaling_factor(tensor: Tensor) -> bool:
    """Tell whether a softmax, a sigmoid or an inverse square root made the tensor's values."""
    node = tensor.grad_fn
    while node is not None and node.name().startswith(_REARRANGING_NODES):
        # Step back to the node that made this one's first input.
        node, _ = node.next_functions[0]
    return node is not None and node.name().startswith(_FACTOR_NODES)


def _is_in_graph(value: object) -> bool:
    """Tell whether this is a tensor whose use autograd is recording."""
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


# A rule is called with the function that it replaces, and then with that function's arguments.
_RULES: dict[TorchFunction, Callable[..., Tensor]] = {
    functional.layer_norm: _balanced_norm,
    functional.rms_norm: _balanced_norm,
    functional.gelu: _balanced_activation,
    functional.silu: _balanced_activation,
    functional.scaled_dot_product_attention: _balanced_attention,
    Tensor.matmul: _balanced_product,
    Tensor.__matmul__: _balanced_product,
    torch.matmul: _balanced_product,
    torch.bmm: _balanced_product,
    Tensor.mul: _balanced_product,
    torch.mul: _balanced_product,
}
