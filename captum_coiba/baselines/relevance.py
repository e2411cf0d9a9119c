"""This module propagates relevance through a transformer that was not rewritten for it.

Layer-wise relevance propagation shares a model's score out among the inputs of each operation,
going backwards, by a rule for each kind of operation. The rules here are those of Chefer, Gur and
Wolf (CVPR 2021).

A torch function mode lets each operation compute its usual result, but puts the operation's rule
in the place of its derivative. An ordinary backward pass then carries relevance. A model with an
operation that has no rule is refused. In the formulas, R is the relevance of an operation's result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from captum_common.layers.hooks import before, tensors_in
from captum_common.layers.placement import UnsupportedModelError

from ..balanced import TorchFunction

# A rule takes the relevance of a result and then the inputs. It returns each input's relevance.
Rule = Callable[..., tuple[Tensor, ...]]

# The authors add this to every denominator.
_STABILISER = 1e-9

# Operations are identified by name, without underscores at either end, so "add" covers `add_` too.
# The following only move or convert values, so their ordinary derivative moves relevance correctly.
# "get" is the `__get__` that reads an attribute of a tensor.
_NEED_NO_RULE = {
    "cat",
    "chunk",
    "clone",
    "contiguous",
    "double",
    "dropout",
    "flatten",
    "float",
    "get",
    "getitem",
    "permute",
    "requires_grad",
    "reshape",
    "split",
    "squeeze",
    "to",
    "transpose",
    "type_as",
    "unbind",
    "unflatten",
    "unsqueeze",
    "view",
}
_NORMS = {"layer_norm", "rms_norm", "batch_norm"}
_ACTIVATIONS = {"gelu", "relu", "silu", "tanh", "sigmoid", "softmax", "log_softmax"}
# With a constant on one side, these apply a bias or a scale, such as LayerScale.
_ARITHMETIC = {"add", "radd", "sub", "mul", "rmul", "div", "truediv"}
_LEAVE_RELEVANCE_UNCHANGED = _NORMS | _ACTIVATIONS | _ARITHMETIC


@contextmanager
def propagating_relevance(down_to: nn.Module) -> Iterator[None]:
    """Make the backward pass of one forward pass carry relevance, down to this block's input.

    The model's weights must be frozen, since every tensor that requires a gradient is taken to
    carry relevance. The pass must hold a single image, since `_sum_rule` adds up whole tensors.
    """

    def start_graph(_module: nn.Module, args: object, kwargs: object) -> None:
        tokens = tensors_in([args, kwargs])[0]
        tokens.requires_grad_()

    with before(down_to, start_graph), _RelevanceMode():
        yield


class _RelevanceMode(TorchFunctionMode):
    """This attaches a rule to each operation that has a carrier among its inputs.

    A carrier is a tensor that requires a gradient, and so carries relevance in the backward pass.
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
        name = function.__name__.strip("_")
        carriers = [tensor for tensor in tensors_in([args, kwargs]) if tensor.requires_grad]
        if not carriers or name in _NEED_NO_RULE:
            return function(*args, **kwargs)

        # Relevance is too small for half precision, so the pass goes on in float32. The rules
        # need the inputs as they were, so no operation with a rule may work in place.
        args = [_widened(value) for value in args]
        kwargs = {key: _widened(value) for key, value in kwargs.items() if key != "inplace"}
        carriers = [_widened(tensor) for tensor in carriers]
        rule = _rule_for(name, args, kwargs, len(carriers))
        if rule is not None:
            works_in_place = function.__name__ == f"{name}_"
            if works_in_place:
                function = getattr(Tensor, name)
            return _WithRule.apply(partial(function, *args, **kwargs), rule, *carriers)

        # An operation needs no rule if its result is no carrier. `size`, for example, needs none.
        result = function(*args, **kwargs)
        if any(tensor.requires_grad for tensor in tensors_in(result)):
            raise UnsupportedModelError(f"relevance cannot pass its operation {name!r}")
        return result


class _WithRule(torch.autograd.Function):
    """This returns `compute()`, and gives the inputs the relevance that `rule` assigns to them."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], Tensor], rule: Rule, *inputs: Tensor) -> Tensor:
        context.rule = rule
        context.save_for_backward(*inputs)
        return compute()

    @staticmethod
    def backward(context: Any, relevance: Tensor) -> tuple[Tensor | None, ...]:
        input_relevances = context.rule(relevance, *context.saved_tensors)
        # The first two arguments of `forward` are functions, which get no gradient.
        return (None, None, *input_relevances)


def _rule_for(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], n_carriers: int
) -> Rule | None:
    """Return the rule for an operation, or None if it has none."""
    if n_carriers == 2:
        binary_rules: dict[str, Rule] = {"add": _sum_rule, "matmul": _product_rule}
        return binary_rules.get(name)
    if name == "linear":
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        return partial(_linear_rule, weight)
    if name in _LEAVE_RELEVANCE_UNCHANGED:
        return _identity_rule
    return None


def _linear_rule(weight: Tensor, relevance: Tensor, inputs: Tensor) -> tuple[Tensor]:
    """Share the relevance out among the inputs, in proportion to their positive contributions.

    An input contributes positively where it has the same sign as its weight. The bias is ignored.
    This is the alpha-beta rule with alpha = 1 and beta = 0.
    """
    positive_inputs = inputs.clamp(min=0)
    negative_inputs = inputs.clamp(max=0)
    positive_weight = weight.clamp(min=0)
    negative_weight = weight.clamp(max=0)
    contributions = positive_inputs @ positive_weight.T + negative_inputs @ negative_weight.T
    ratio = _divide(relevance, contributions)
    of_positive_inputs = positive_inputs * (ratio @ positive_weight)
    of_negative_inputs = negative_inputs * (ratio @ negative_weight)
    return (of_positive_inputs + of_negative_inputs,)


def _sum_rule(relevance: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Share the relevance out between the two sides of a residual connection.

    Each side first gets side * R / (left + right). The totals of the two sides, T_left and T_right,
    may then be large and of opposite signs. So each side is rescaled, until its total is
    sum(R) * |T_side| / (|T_left| + |T_right|).
    """
    ratio = _divide(relevance, left + right)
    left_relevance = left * ratio
    right_relevance = right * ratio
    absolute_total = left_relevance.sum().abs() + right_relevance.sum().abs()

    def rescaled(side_relevance: Tensor) -> Tensor:
        old_sum = side_relevance.sum()
        new_sum = _divide(old_sum.abs(), absolute_total) * relevance.sum()
        return side_relevance * _divide(new_sum, old_sum)

    return rescaled(left_relevance), rescaled(right_relevance)


def _product_rule(relevance: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Give each side of a matrix product half of the relevance, in proportion to its terms."""
    ratio = _divide(relevance, left @ right)
    left_relevance = left * (ratio @ right.mT) / 2
    right_relevance = right * (left.mT @ ratio) / 2
    return left_relevance, right_relevance


def _identity_rule(relevance: Tensor, _inputs: Tensor) -> tuple[Tensor]:
    return (relevance,)


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide as the authors do, with a result of 0 where the denominator is 0."""
    return torch.where(denominator == 0, 0, numerator / (denominator + _STABILISER))


def _widened(value: Any) -> Any:
    """Return a tensor of half precision in float32, and anything else as it is."""
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value
