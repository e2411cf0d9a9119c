"""Symmetric relevance gain (Blücher, Vielhaben and Strodthoff, TMLR 2024).

Sensitivity-n (Ancona et al., ICLR 2018): do attributions add up to the effect of removal?
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_common.arguments import Call, DType, in_float64
from captum_common.batch import Axes
from captum_common.checks import check_choice, check_integer
from captum_common.maps import is_constant, per_map, resize, smoothed
from captum_common.question import Question
from captum_common.score.classes import Output
from captum_common.seeding import make_generator
from captum_common.warnings import UndefinedScoreWarning, warn

from ._inputs import Judge, metric_inputs, nan_where_constant, ranks

FILLS = ("baseline", "blur", "colours")
_BLUR = 0.1  # of each side
_COLOURS_PER_AXIS = 7


def relevance_gain(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    fills: str | Sequence[str] = FILLS,
    steps: int = 16,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """How much better it is to remove the least relevant pixels first, (B,). Higher is better.

    It is the area under the confidence as the least relevant pixels go first, less the area as the
    most relevant do. A map that knows nothing scores 0 on average, whatever the fill. Tied pixels
    go in the same order both times. The arguments not listed are those of `dis`.

    Args:
        fills: What replaces the pixels: the "baseline", a strong "blur", or smooth random
            "colours", which no explainer here samples with. The score is the mean over them.
        steps: Of each curve. A score costs 2 * (steps - 1) queries per fill.
        seed: Of the colours.

    Examples:
        >>> relevance_gain(model, images, MHEe(model).attribute(images))
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _gains(judge, call, attributions, fills, steps, seed).mean(1)


def relevance_gain_parts(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    fills: str | Sequence[str] = FILLS,
    steps: int = 16,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """`relevance_gain` with a column per fill, (B, fills)."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _gains(judge, call, attributions, fills, steps, seed)


def _gains(
    judge: Judge, call: Call, attributions: Any, fills: str | Sequence[str], steps: int, seed: int
) -> Tensor:
    fills = [fills] if isinstance(fills, str) else list(fills)
    for name in fills or [""]:
        check_choice("fills", name, FILLS)
    check_integer("steps", steps, minimum=2)
    check_integer("seed", seed, minimum=0)
    with metric_inputs(judge, call, attributions) as given:
        images, n_pixels = given.question.batch.inputs, given.maps[0].numel()
        filled = torch.stack([_fill(name, given.question, seed) for name in fills])
        orders = torch.stack([ranks(-given.relevance), ranks(given.relevance)])
        # Both curves start at the clean image and end at the fill, so their ends cancel.
        counts = torch.arange(1, steps, device=images.device) * n_pixels // steps
        shape = (len(fills), 2, steps - 1)

        def altered(examples: Tensor, variants: Tensor) -> Tensor:
            fill, order, step = torch.unravel_index(variants, shape)
            gone = orders[order, examples] < per_map(counts[step], images)
            return torch.where(gone, filled[fill, examples], images[examples])

        values = given.read_altered(2 * len(fills) * (steps - 1), altered).value.view(-1, *shape)
    return nan_where_constant((values[:, :, 0] - values[:, :, 1]).sum(2) / steps, given.maps)


def _fill(name: str, question: Question, seed: int) -> Tensor:
    images = question.batch.inputs.to(question.batch.baselines.dtype)
    if name == "baseline":
        return question.batch.baselines.expand_as(images)
    if name == "blur":
        return smoothed(images, _BLUR)
    cells = (1, images.shape[1], *[_COLOURS_PER_AXIS] * (images.ndim - 2))
    shares = resize(torch.rand(cells, generator=make_generator(seed)).to(images), images.shape[2:])
    # Each channel's own range, since the normalisation is not known.
    both = torch.cat([images, question.batch.baselines.expand_as(images)], 2).flatten(2)
    low, high = (end.view(*end.shape, *[1] * (images.ndim - 2)) for end in both.aminmax(dim=2))
    return low + shares * (high - low)


def sensitivity_n_levels(image_size: Sequence[int], n_levels: int = 8) -> list[int]:
    """The default sizes of `sensitivity_n`'s sets: log-spaced from 1 to 80% of the pixels."""
    most = max(int(0.8 * math.prod(image_size)), 1)
    return [round(n) for n in np.geomspace(1, most, check_integer("n_levels", n_levels))]


def sensitivity_n(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    levels: Sequence[int] | None = None,
    n_sets: int = 100,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """How well a set of pixels' summed attribution predicts the drop in f. Higher is better.

    It costs `n_sets` queries per level. The arguments not listed are those of `dis`.

    Args:
        levels: The numbers of pixels in a set. None is `sensitivity_n_levels(inputs.shape[2:])`.
        n_sets: Random sets per level, each of which is set to the baseline.
        seed: Fixes the sets, which are the same for every example and method.

    Returns:
        Pearson correlations, (B, levels). NaN where the map or the confidence does not vary.
    """
    check_integer("n_sets", n_sets, minimum=2)
    check_integer("seed", seed, minimum=0)
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as given:
        maps = given.maps
        n_pixels = maps[0].numel()
        sizes = sensitivity_n_levels(maps.shape[2:]) if levels is None else list(levels)
        if not sizes or max(check_integer("each level", n) for n in sizes) >= n_pixels:
            raise ValueError(f"levels must be numbers of pixels from 1 to {n_pixels - 1}.")
        values = in_float64(maps.flatten(1))
        sums = values.new_empty(len(maps), len(sizes) * n_sets)

        def without_sets(examples: Tensor, variants: Tensor) -> Tensor:
            kept = torch.ones(len(variants), n_pixels, dtype=torch.bool)
            for row, variant in zip(kept, variants.tolist(), strict=True):
                size = sizes[variant // n_sets]
                generator = make_generator(seed, size * n_sets + variant % n_sets)
                row[torch.randperm(n_pixels, generator=generator)[:size]] = False
            kept = kept.to(values.device)
            sums[examples, variants] = (values[examples] * ~kept).sum(1)
            return kept.view(-1, *maps.shape[1:])

        after = given.read_masked(sums.shape[1], without_sets)
    drops = after.drop(given.clean.at(..., None)).view(-1, n_sets)
    unmoved = is_constant(drops)
    warn(
        UndefinedScoreWarning(
            "At some level no set of pixels changed the confidence, so sensitivity_n is NaN."
        ),
        unmoved.view(len(maps), -1).any(1).tolist(),
    )
    correlations = _pearson(sums.cpu().view(-1, n_sets), drops).masked_fill(unmoved, torch.nan)
    return nan_where_constant(correlations.view(len(maps), -1), maps)


def _pearson(one: Tensor, other: Tensor) -> Tensor:
    one, other = (values - values.mean(1, keepdim=True) for values in (one, other))
    return ((one * other).sum(1) / one.norm(dim=1) / other.norm(dim=1)).clamp(-1, 1)
