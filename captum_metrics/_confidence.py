"""The metrics of the MHE paper ask whether the explained image keeps the model's confidence.

In the formulas, x is the input and f is the model's confidence in the target. S is the soft mask:
the map, scaled to [0, 1]. The explained image x * S stands for baseline + S * (x - baseline).
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Baselines, Call, DType, Target
from captum_common.axes import InputAxes
from captum_common.maps import Sign, soft_map, summed_map
from captum_common.runner import ModelFunction
from captum_common.score.classes import BASELINE_SUFFICES, BLANK_TOLERANCE, Output
from captum_common.score.readings import Reading

from ._inputs import Attributions, Images, Judge, Setup, metric_inputs, nan_where_constant


def dis(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return the confidence that the map fails to reproduce, |f(x) - f(x * S)|. Lower is better.

    Here f is the model's confidence in the target, x is the input, and S is the map, scaled to
    [0, 1]. Report `area` beside this score, because any map that is near 1 everywhere gets a `dis`
    near 0.

    Args:
        forward_func: The model, or any function from a batch to class scores.
        inputs: Images (B, C, H, W), volumes (B, C, D, H, W), a table (B, columns), token ids
            (B, T), or a tuple of those, as the model takes them.
        attributions: Any method's maps, with or without channels, at any resolution. S is their
            sum over channels, resized and scaled to [0, 1] per example. For other inputs than
            images they have the inputs' shape, or (B, T, D) for ids, and are divided by their
            peak. A token is kept whole if S is 1/2 or more, and hidden otherwise.
        baselines: What replaces the masked part, in the model's input space. None is zero. Token
            ids have no default.
        additional_forward_args: Further arguments, which the model gets after the inputs.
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
    with metric_inputs(judge, call, attributions) as setup:
        soft_masks = setup.soft_masks(sign)
        explained = _read_explained(setup, soft_masks, sign)
        _warn_if_the_baseline_suffices(setup)
    return nan_where_constant((setup.clean.value - explained.value).abs(), soft_masks)


def area(attributions: Attributions, *, sign: Sign = "positive") -> Tensor:
    """Return how much of the image the map keeps, which is the mean of S, (B,). Lower is better.

    The mean is taken at the map's own resolution. S and the arguments are those of `dis`.
    """
    soft_masks = soft_map(summed_map(attributions), sign)
    return nan_where_constant(soft_masks.flatten(1).mean(1), soft_masks)


def average_drop(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return the share of the confidence that the explained image loses, (B,). Lower is better.

    The score is max(0, f(x) - f(x * S)) / f(x). If the model returns a real number and not a
    confidence, the divisor is the range that this number covers under masking. For a regressor,
    a rise counts as much as a fall. The notation and the arguments are those of `dis`.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as setup:
        soft_masks = setup.soft_masks(sign)
        explained = _read_explained(setup, soft_masks, sign)
    # The ratio f(x * S) / f(x) is taken from logarithms, because f(x) may underflow. For a
    # confidence, `log_weight` is log f. For a real number, it is the log of the share that is kept.
    share_kept = (explained.log_weight - setup.clean.log_weight).exp()
    return nan_where_constant((1 - share_kept).clamp(min=0), soft_masks)


def average_increase(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return 1 where f(x * S) > f(x), and 0 elsewhere, (B,). Higher is better.

    The notation and the arguments are those of `dis`.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as setup:
        soft_masks = setup.soft_masks(sign)
        explained = _read_explained(setup, soft_masks, sign)
    # Log-odds still differ where both confidences round to 1.
    has_risen = explained.log_odds > setup.clean.log_odds
    return nan_where_constant(has_risen, soft_masks)


class PNNParts(NamedTuple):
    """The parts of `pnn` say what happens to the confidence when one band of S is set to zero.

    Attributes:
        p_dec: The drop without the high band, S >= a. Higher is better.
        n_inc: The rise without the middle band, b <= S < a. Higher is better.
        n_mid: The absolute change without the low band, S < b. Lower is better.
    """

    p_dec: Tensor
    n_inc: Tensor
    n_mid: Tensor

    @property
    def pnn(self) -> Tensor:
        """Return the score that the three parts make together."""
        return (self.p_dec + self.n_inc - self.n_mid + 3) / 5


def pnn(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    a: float = 0.5,
    b: float = 0.1,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return how well a map separates positive, negative and neutral pixels. Higher is better.

    The high values of S should mark pixels that speak for the target, the middle values pixels
    that speak against it, and the low values pixels that do not matter. Each of these bands is set
    to zero in turn, which gives the three terms of `PNNParts`. If the model returns a value and not
    a confidence, the terms are shares of the range that masking covers.

    S and the arguments that are not listed are those of `dis`.

    Args:
        a: The value of S at which the high band starts.
        b: The value of S at which the middle band starts.

    Returns:
        (p_dec + n_inc - n_mid + 3) / 5 for each example, (B,). It lies in [0, 1].
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as setup:
        return _parts_for_one_pair(setup, a, b, sign).pnn


def pnn_parts(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    a: float = 0.5,
    b: float = 0.1,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> PNNParts:
    """Return the three terms of `pnn`, each of shape (B,)."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as setup:
        return _parts_for_one_pair(setup, a, b, sign)


def pnn_sweep(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    a: Sequence[float] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    b: Sequence[float] = (0.1,),
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> PNNParts:
    """Return the terms of `pnn` for every pair of thresholds, each of shape (B, len(a), len(b))."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as setup:
        parts = _parts_for_pairs(setup, list(product(a, b)), sign)
    return PNNParts._make(part.view(-1, len(a), len(b)) for part in parts)


def _read_explained(setup: Setup, soft_masks: Tensor, sign: Sign) -> Reading:
    """Return the reading of x * S, (B,). It is kept, since three metrics need the same one."""
    if sign not in setup.explained:
        n_variants = 1
        reading = setup.read_masked(n_variants, lambda examples, _variants: soft_masks[examples])
        setup.explained[sign] = reading.map(lambda field: field[:, 0])
    return setup.explained[sign]


def _warn_if_the_baseline_suffices(setup: Setup) -> None:
    """Warn where the bare baseline gets the clean confidence, so that any map would score well."""
    question = setup.question
    gap = (question.read_blank().value - setup.clean.value).abs()
    question.note(BASELINE_SUFFICES, gap <= BLANK_TOLERANCE * question.unit)


def _parts_for_one_pair(setup: Setup, a: float, b: float, sign: Sign) -> PNNParts:
    parts = _parts_for_pairs(setup, [(a, b)], sign)
    return PNNParts._make(part[:, 0] for part in parts)


def _parts_for_pairs(setup: Setup, thresholds: list[tuple[float, float]], sign: Sign) -> PNNParts:
    """Return the terms of `pnn` for each pair (a, b) of thresholds, each of shape (B, pairs)."""
    if not thresholds or not all(0 <= b <= a <= 1 for a, b in thresholds):
        raise ValueError(f"The thresholds need 0 <= b <= a <= 1, but (a, b) are {thresholds}.")
    soft_masks = setup.soft_masks(sign)
    bands = []
    for a, b in thresholds:
        bands += [(a, torch.inf), (b, a), (0.0, b)]
    rises = nan_where_constant(_rises_without_bands(setup, soft_masks, bands), soft_masks)
    without_high, without_middle, without_low = rises.view(-1, len(thresholds), 3).unbind(2)
    return PNNParts(p_dec=-without_high, n_inc=without_middle, n_mid=without_low.abs())


def _rises_without_bands(
    setup: Setup, soft_masks: Tensor, bands: list[tuple[float, float]]
) -> Tensor:
    """Return how far the confidence rises when each band of S is set to zero, (B, bands).

    A band (start, stop) holds the features with start <= S < stop.
    """
    # In a sweep, many pairs of thresholds have a band in common. The model sees it only once.
    all_bands = torch.tensor(bands, dtype=soft_masks.dtype)
    distinct_bands, column_of_band = all_bands.unique(dim=0, return_inverse=True)

    def make_masks(examples: Tensor, variants: Tensor) -> Tensor:
        masks = soft_masks[examples]  # (rows, features)
        starts, stops = distinct_bands[variants].to(masks.device).split(1, dim=1)
        is_in_band = (starts <= masks) & (masks < stops)
        return masks.masked_fill(is_in_band, 0)

    reading = setup.read_masked(len(distinct_bands), make_masks)
    rises = (reading.value - setup.clean.value[:, None]) / setup.question.unit[:, None]
    return rises[:, column_of_band]
