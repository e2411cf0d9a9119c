"""Metrics of the MHE paper: does the explained image keep the model's confidence?

PNN (MHE paper): are a map's high, middle and low bands positive, negative and neutral?
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Call, DType
from captum_common.batch import Axes
from captum_common.maps import Sign, per_map, soft_map, summed_map
from captum_common.score.classes import BLANK_PASSES, BLANK_TOLERANCE, Output
from captum_common.score.readings import Reading

from ._inputs import Judge, MetricInputs, metric_inputs, nan_where_constant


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
        apart = (given.question.read_blank().value - given.clean.value).abs()
        given.question.note(BLANK_PASSES, apart <= BLANK_TOLERANCE * given.question.unit)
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
        given.explained[sign] = given.question.read_masked(
            soft.__getitem__, given.question.batch.examples
        )
    return soft, given.as_loss(given.explained[sign])


class PNNParts(NamedTuple):
    """What zeroing each band of S does to the confidence."""

    p_dec: Tensor
    """The drop without the band S >= a. Higher is better."""
    n_inc: Tensor
    """The rise without the band b <= S < a. Higher is better."""
    n_mid: Tensor
    """The absolute change without the band S < b. Lower is better."""

    @property
    def pnn(self) -> Tensor:
        return (self.p_dec + self.n_inc - self.n_mid + 3) / 5


def pnn(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    a: float = 0.5,
    b: float = 0.1,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """(P_dec + N_inc - N_mid + 3) / 5, in [0, 1], (B,). Higher is better.

    `a` and `b` are the edges of the bands in `PNNParts`. The other arguments are those of `dis`.
    For a value, the terms are shares of the range that masking covers.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _parts_at(judge, call, attributions, a, b, sign).pnn


def pnn_parts(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    a: float = 0.5,
    b: float = 0.1,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> PNNParts:
    """The three terms of `pnn`, each (B,)."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _parts_at(judge, call, attributions, a, b, sign)


def pnn_sweep(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    a: Sequence[float] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    b: Sequence[float] = (0.1,),
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> PNNParts:
    """The terms of `pnn` for every pair of thresholds, each (B, len(a), len(b))."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as given:
        parts = _parts(given, [(high, low) for high in a for low in b], sign)
    return PNNParts(*(part.view(-1, len(a), len(b)) for part in parts))


def _parts_at(
    judge: Judge, call: Call, attributions: Any, a: float, b: float, sign: Sign
) -> PNNParts:
    with metric_inputs(judge, call, attributions) as given:
        return PNNParts(*(part[:, 0] for part in _parts(given, [(a, b)], sign)))


def _parts(given: MetricInputs, thresholds: list[tuple[float, float]], sign: Sign) -> PNNParts:
    if not thresholds or not all(0 <= b <= a <= 1 for a, b in thresholds):
        raise ValueError(f"The thresholds need 0 <= b <= a <= 1, but (a, b) are {thresholds}.")
    soft = soft_map(given.maps, sign)
    wanted = [[(a, torch.inf), (b, a), (0.0, b)] for a, b in thresholds]
    bands, where = torch.tensor(wanted, dtype=soft.dtype).view(-1, 2).unique(True, True, dim=0)

    def without_band(examples: Tensor, variants: Tensor) -> Tensor:
        maps = soft[examples]
        low, high = (per_map(edge.to(maps.device), maps) for edge in bands[variants].T)
        return maps * ((maps < low) | (maps >= high))

    rise = given.read_masked(len(bands), without_band).value - given.clean.value[:, None]
    rise = rise / given.question.unit[:, None]
    high, middle, low = nan_where_constant(rise, soft)[:, where.view(-1, 3)].unbind(-1)
    return PNNParts(p_dec=-high, n_inc=middle, n_mid=low.abs())
