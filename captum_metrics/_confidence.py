"""Metrics of the MHE paper: does the explained image keep the model's confidence?"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from captum_common.explainer import Call
from captum_common.layout import Axes
from captum_common.maps import Sign, soft_map, summed_map
from captum_common.precision import DType
from captum_common.readings import Reading
from captum_common.scores import BLANK_PASSES, BLANK_TOLERANCE, Output

from ._inputs import Judge, MetricInputs, metric_inputs
from ._maps import nan_where_constant


def dis(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """|f(x) - f(x * S)|, the confidence that the map fails to reproduce. Lower is better.

    Report `area` beside it: a map near 1 everywhere gets a `dis` near 0 for free.

    Args:
        forward_func: The model, or any function from a batch to class scores.
        inputs: Images (B, C, H, W) or volumes (B, C, D, H, W), as the model takes them.
        attributions: Any method's maps, with or without channels, at any resolution. S is their
            sum over channels, resized and scaled to [0, 1] per example.
        baselines: What replaces the masked part, in the model's input space. None is zero.
        additional_forward_args: Passed to the model after the images.
        target: The class, in any of Captum's forms. None is the predicted class.
        output: What the model returns: "logits", "probabilities", "sigmoid", a function from its
            output to confidences, or "auto". With "value" or "similarity", f is the number
            itself, and a score is in its unit unless the metric says otherwise.
        sign: The part of a signed map that makes S: "positive", "absolute" or "raw".
        max_examples_per_batch: The most rows in one forward pass.
        input_axes: The layout of the inputs, baselines and maps, such as "BHWC" or "BCT".
        dtype: `torch.bfloat16` or `torch.float16` runs the model under autocast.

    Returns:
        One score per example, (B,). A constant map scores NaN.

    Examples:
        >>> dis(model, images, MHE(model).attribute(images))
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as given:
        soft, explained = _explained(given, sign)
        apart = (given.forward.read_blank().value - given.clean.value).abs()
        given.forward.note(BLANK_PASSES, apart <= BLANK_TOLERANCE * given.forward.unit)
    return nan_where_constant((given.clean.value - explained.value).abs(), soft)


def area(attributions: Any, *, sign: Sign = "positive") -> Tensor:
    """The mean of S, (B,): how much of the image the map keeps. Lower is better.

    It is taken at the map's own resolution. The arguments are those of `dis`.
    """
    soft = soft_map(summed_map(attributions), sign)
    return nan_where_constant(soft.flatten(1).mean(1), soft)


def average_drop(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """max(0, f(x) - f(x * S)) / f(x), a fraction, (B,). Lower is better.

    For a value, it is a share of the range that masking covers, and a regressor's move in either
    direction counts as a drop. Arguments as for `dis`.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as given:
        soft, explained = _explained(given, sign)
    ratio = (explained.log_weight - given.clean.log_weight).exp()  # f(x) may underflow
    return nan_where_constant((1 - ratio).clamp(min=0), soft)


def average_increase(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """1 where f(x * S) > f(x) and 0 elsewhere, (B,). Higher is better. Arguments as for `dis`."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as given:
        soft, explained = _explained(given, sign)
    return nan_where_constant(explained.log_odds > given.clean.log_odds, soft)


def _explained(given: MetricInputs, sign: Sign) -> tuple[Tensor, Reading]:
    """S, and the reading of x * S."""
    soft = soft_map(given.maps, sign)
    if sign not in given.explained:
        given.explained[sign] = given.forward.read_masked(soft.__getitem__, given.forward.examples)
    return soft, given.as_loss(given.explained[sign])
