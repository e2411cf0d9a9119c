"""Metrics of the MHE paper: does the explained image keep the model's confidence?"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from captum_common.attributions import Sign, soft_map, summed_map
from captum_common.classifier import BLANK_PASSES, BLANK_TOLERANCE
from captum_common.outputs import Output

from ._maps import nan_where_constant
from ._subject import Subject, judging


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
            output to confidences, or "auto".
        sign: The part of a signed map that makes S: "positive", "absolute" or "raw".
        max_examples_per_batch: The most rows in one forward pass.

    Returns:
        One score per example, (B,). A constant map scores NaN.

    Examples:
        >>> dis(model, images, MHE(model).attribute(images))
    """
    arguments = (forward_func, inputs, attributions, baselines, additional_forward_args, target)
    with judging(*arguments, output, max_examples_per_batch) as subject:
        soft, explained = _explained(subject, sign)
        blank = subject.classifier.score_baselines().gather(1, subject.targets[:, None])[:, 0]
        passes = (blank.sigmoid() - subject.confidence).abs() <= BLANK_TOLERANCE
        for example in passes.nonzero()[:, 0].tolist():
            subject.classifier.notices.add(BLANK_PASSES, example)
    return nan_where_constant((subject.confidence - explained.sigmoid()).abs(), soft)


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
) -> Tensor:
    """max(0, f(x) - f(x * S)) / f(x), a fraction, (B,). Lower is better. Arguments as for `dis`."""
    arguments = (forward_func, inputs, attributions, baselines, additional_forward_args, target)
    with judging(*arguments, output, max_examples_per_batch) as subject:
        soft, explained = _explained(subject, sign)
    ratio = (logsigmoid(explained) - logsigmoid(subject.log_odds)).exp()  # f(x) may underflow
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
) -> Tensor:
    """1 where f(x * S) > f(x) and 0 elsewhere, (B,). Higher is better. Arguments as for `dis`."""
    arguments = (forward_func, inputs, attributions, baselines, additional_forward_args, target)
    with judging(*arguments, output, max_examples_per_batch) as subject:
        soft, explained = _explained(subject, sign)
    return nan_where_constant(torch.gt(explained, subject.log_odds), soft)


def _explained(subject: Subject, sign: Sign) -> tuple[Tensor, Tensor]:
    """S, and the target's log-odds on x * S."""
    soft = soft_map(subject.maps, sign)
    return soft, subject.log_odds_under(1, lambda examples, _: soft[examples])[:, 0]
