"""Chefer's rules of relevance propagation, on a model that was not rewritten for them.

While the mode is on, each operation keeps its result but gets its rule in place of its derivative.
A backward pass then carries relevance. An operation without a rule is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from captum_common.layers.placement import UnsupportedModelError
from captum_common.layers.tracing import tensors_in

# (relevance of the result, the inputs) -> the relevance of each input
Rule = Callable[..., tuple[Tensor, ...]]

# These only move values about, so their derivative moves relevance correctly too.
_MOVES = {
    *("view", "reshape", "permute", "transpose", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("getitem", "unbind", "chunk", "split", "cat", "contiguous", "clone", "get", "dropout"),
    *("to", "type_as", "float", "double"),
}
_UNCHANGED = {"layer_norm", "rms_norm", "batch_norm", "gelu", "relu", "silu", "tanh", "sigmoid"}
_UNCHANGED |= {"softmax", "log_softmax"}
# With a constant these are a bias, a scale or LayerScale, which all leave relevance unchanged.
_ARITHMETIC = {"add", "radd", "sub", "mul", "rmul", "div", "truediv"}


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / (b + 1e-9))


def _linear(weight: Tensor, relevance: Tensor, u: Tensor) -> tuple[Tensor]:
    pairs = (u.clamp(min=0), weight.clamp(min=0)), (u.clamp(max=0), weight.clamp(max=0))
    share = _divide(relevance, torch.add(*(part @ weights.T for part, weights in pairs)))
    return (torch.add(*(part * (share @ weights) for part, weights in pairs)),)


def _sum(relevance: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """The totals are over the whole tensor, so a pass must hold a single image."""
    share = _divide(relevance, u + v)
    parts = u * share, v * share
    total = parts[0].sum().abs() + parts[1].sum().abs()
    due = [_divide(part.sum().abs(), total) * relevance.sum() for part in parts]
    return tuple(part * _divide(own, part.sum()) for part, own in zip(parts, due, strict=True))


def _product(relevance: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    share = _divide(relevance, left @ right)
    return left * (share @ right.mT) / 2, right * (left.mT @ share) / 2


def _unchanged(relevance: Tensor, _: Tensor) -> tuple[Tensor]:
    return (relevance,)


class _WithRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], rule: Rule, *inputs: Tensor) -> Tensor:
        ctx.rule = rule
        ctx.save_for_backward(*inputs)
        return compute()

    @staticmethod
    def backward(ctx: Any, relevance: Tensor) -> Any:
        return None, None, *ctx.rule(relevance, *ctx.saved_tensors)


class _Rules(TorchFunctionMode):
    """A tensor carries relevance if it requires a gradient, so freeze the weights first."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.strip("_")
        carriers = [tensor for tensor in tensors_in([args, kwargs]) if tensor.requires_grad]
        if not carriers or name in _MOVES or name == "requires_grad":
            return func(*args, **kwargs)
        # Relevance is too small for half precision, so the pass goes on in float32.
        args = [_widened(value) for value in args]
        kwargs = {key: _widened(value) for key, value in kwargs.items() if key != "inplace"}
        carriers = [_widened(tensor) for tensor in carriers]
        rule = _rule_for(name, args, kwargs, carriers)
        if rule is not None:
            if func.__name__.startswith("__i") or func.__name__ == f"{name}_":
                func = getattr(Tensor, name)  # the rules need the inputs as they were
            return _WithRule.apply(partial(func, *args, **kwargs), rule, *carriers)
        result = func(*args, **kwargs)
        if any(tensor.requires_grad for tensor in tensors_in(result)):
            raise UnsupportedModelError(f"relevance cannot pass its operation {name!r}")
        return result


def _rule_for(name: str, args: Any, kwargs: Any, carriers: list[Tensor]) -> Rule | None:
    if len(carriers) == 2:
        return {"add": _sum, "matmul": _product}.get(name)
    if name == "linear":
        return partial(_linear, args[1] if len(args) > 1 else kwargs["weight"])
    return _unchanged if name in _UNCHANGED | _ARITHMETIC else None


def _widened(value: Any) -> Any:
    half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value


@contextmanager
def relevance_down_to(block: nn.Module) -> Iterator[None]:
    """For one forward pass, whose backward pass then carries relevance as far as this block."""

    def mark(_: nn.Module, args: Any, kwargs: Any) -> None:
        tensors_in([args, kwargs])[0].requires_grad_()

    with block.register_forward_pre_hook(mark, with_kwargs=True), _Rules():
        yield
