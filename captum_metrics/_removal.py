"""These two metrics remove sets of pixels, and check that the map predicts the effect.

The symmetric relevance gain (Blücher, Vielhaben and Strodthoff, TMLR 2024) checks the order of the
attributions: removing the least relevant pixels should hurt less than removing the most relevant.
Sensitivity-n (Ancona et al., ICLR 2018) checks their sizes: the attributions of a random set of
pixels should add up to the effect of removing it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_common.arguments import Baselines, Call, DType, Target, in_float64
from captum_common.axes import InputAxes
from captum_common.batch import Batch
from captum_common.checks import check_choice, check_integer
from captum_common.maps import correlation, is_constant, resize, smoothed
from captum_common.runner import ModelFunction
from captum_common.score.classes import Output
from captum_common.seeding import make_generator
from captum_common.warnings import UndefinedScoreWarning, warn

from ._inputs import Attributions, Images, Judge, Setup, metric_inputs, nan_where_constant

IMAGE_FILLS = ("baseline", "blur", "colours")
# The "blur" fill has this sigma, as a share of each side. It is wide enough to erase objects.
_BLUR_SIGMA = 0.1
# The "colours" fill is interpolated from a coarse grid of colours, so that it has no sharp edges.
_COLOURS_PER_AXIS = 7
# As in the CoIBA paper, the largest set of `sensitivity_n` holds this share of the pixels.
_LARGEST_SET_SHARE = 0.8
_CONSTANT_CONFIDENCE = UndefinedScoreWarning(
    "At some level no set of pixels changed the confidence, so sensitivity_n is NaN."
)


def relevance_gain(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    fills: str | Sequence[str] | None = None,
    steps: int = 16,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return how much less it hurts to remove the least relevant pixels first. Higher is better.

    The pixels are removed step by step in two orders: the least relevant first, and the most
    relevant first. The score is the area under the first curve of the confidence, minus the area
    under the second. A random map scores 0 on average, whatever replaces the pixels. Pixels with
    equal attributions are removed in the same order in both curves. The arguments that are not
    listed are those of `dis`.

    Args:
        fills: What replaces the pixels: the "baseline", a strong "blur", or smooth random
            "colours". No explainer of this package hides pixels with the blur or with that pattern.
            MHE's fast presets use the baseline and flat colours. None is all three for images, and
            the baseline for a table, a text or a tuple.
        steps: The number of steps of each curve. A score costs 2 * (steps - 1) queries per fill.
        seed: The seed of the random colours.

    Returns:
        The mean score over the fills, (B,).

    Examples:
        >>> relevance_gain(model, images, MHEe(model).attribute(images))
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _gain_per_fill(judge, call, attributions, fills, steps, seed).mean(1)


def relevance_gain_parts(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    fills: str | Sequence[str] | None = None,
    steps: int = 16,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return `relevance_gain` with a column for each fill, (B, fills)."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _gain_per_fill(judge, call, attributions, fills, steps, seed)


def sensitivity_n(
    forward_func: ModelFunction,
    inputs: Images,
    attributions: Attributions,
    baselines: Baselines = None,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    levels: Sequence[int] | None = None,
    n_sets: int = 100,
    seed: int = 0,
    output: Output = "auto",
    max_examples_per_batch: int | None = None,
    input_axes: InputAxes = None,
    dtype: DType = None,
) -> Tensor:
    """Return how well the attributions of a set of pixels predict its effect. Higher is better.

    Random sets of pixels are replaced by the baseline, one set at a time. The score is the
    correlation between a set's summed attribution and the drop in the confidence. It costs `n_sets`
    queries per *level*, which is a size of set. The arguments not listed are those of `dis`.

    Args:
        levels: The numbers of pixels in a set. None is `sensitivity_n_levels(inputs.shape[2:])`.
        n_sets: The number of random sets at each level.
        seed: The seed of the sets, which are the same for every example and method.

    Returns:
        Pearson's correlations, (B, levels). They are NaN where the map or the confidence does not
        vary.
    """
    check_integer("n_sets", n_sets, minimum=2)
    check_integer("seed", seed, minimum=0)
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions, needs_images=True) as setup:
        set_sizes = _choose_set_sizes(levels, setup.features.count)
        effects = _remove_random_sets(setup, set_sizes, n_sets, seed)

    drops_of_each_level = effects.drops.flatten(0, 1)
    has_no_effect = is_constant(drops_of_each_level).view(-1, len(set_sizes))
    warn(_CONSTANT_CONFIDENCE, has_no_effect.any(1).tolist())
    correlations = correlation(effects.attribution_sums, effects.drops)
    return nan_where_constant(correlations.masked_fill(has_no_effect, torch.nan), setup.maps)


def sensitivity_n_levels(image_size: Sequence[int], n_levels: int = 8) -> list[int]:
    """Return the default levels of `sensitivity_n`, log-spaced from 1 to 80% of the pixels."""
    largest_set = max(int(_LARGEST_SET_SHARE * math.prod(image_size)), 1)
    levels = np.geomspace(1, largest_set, check_integer("n_levels", n_levels))
    return [round(level) for level in levels]


def _gain_per_fill(
    judge: Judge,
    call: Call,
    attributions: Attributions,
    fills: str | Sequence[str] | None,
    steps: int,
    seed: int,
) -> Tensor:
    """Return the symmetric relevance gain under each fill, (B, fills)."""
    check_integer("steps", steps, minimum=2)
    check_integer("seed", seed, minimum=0)
    with metric_inputs(judge, call, attributions) as setup:
        fill_names = _choose_fills(fills, setup.batch)
        fill_images = torch.stack([_make_fill(name, setup.batch, seed) for name in fill_names])
        least_first, most_first = _confidences_in_both_orders(setup, fill_images, steps)
    gains = (least_first - most_first).sum(2) / steps
    return nan_where_constant(gains, setup.maps)


def _choose_fills(fills: str | Sequence[str] | None, batch: Batch) -> list[str]:
    """Return the names of the fills as a list, or refuse them if any does not suit the batch."""
    suitable = IMAGE_FILLS if batch.holds_images else IMAGE_FILLS[:1]
    if fills is None:
        return list(suitable)
    names = [fills] if isinstance(fills, str) else list(fills)
    if not names:
        # No fill has the name "", so `check_choice` refuses it with a message that lists the fills.
        names = [""]
    return [check_choice("fills", name, suitable) for name in names]


def _make_fill(name: str, batch: Batch, seed: int) -> Tensor:
    """Return the images that take the place of removed pixels, in the shape of the inputs."""
    images = batch.inputs.to(batch.dtype)
    baselines = batch.baselines.expand_as(images)
    if name == "baseline":
        return baselines
    if name == "blur":
        return smoothed(images, _BLUR_SIGMA)
    return _random_colours(images, baselines, seed)


def _random_colours(images: Tensor, baselines: Tensor, seed: int) -> Tensor:
    """Return one smooth random pattern, scaled to the range of each channel of each image.

    The range is measured on the image and its baseline, since the normalisation is not known.
    """
    _, n_channels, *size = images.shape
    grid_shape = [_COLOURS_PER_AXIS] * len(size)
    grid = torch.rand(1, n_channels, *grid_shape, generator=make_generator(seed))
    pattern = resize(grid.to(images), size).flatten(2)

    channel_values = torch.cat([images.flatten(2), baselines.flatten(2)], dim=2)
    low, high = channel_values.aminmax(dim=2, keepdim=True)
    return (low + pattern * (high - low)).view(images.shape)


def _confidences_in_both_orders(
    setup: Setup, fill_images: Tensor, steps: int
) -> tuple[Tensor, ...]:
    """Return two curves of the confidence, for removing the least and the most relevant first.

    `fill_images` has the shape (fills, B, C, *size), and each result (B, fills, steps - 1). Both
    curves start at the clean image and end at the fill. Those two points would cancel in the
    difference of the curves, so they are left out.
    """
    ranks_by_order = torch.stack([setup.ranks(-setup.relevance), setup.ranks(setup.relevance)])
    removed_counts = setup.counts(steps)[:, 1:-1]
    # Each combination of a fill, an order and a step is one variant, so that they share passes.
    variant_shape = (len(fill_images), len(ranks_by_order), steps - 1)

    def make_inputs(examples: Tensor, variants: Tensor) -> Tensor:
        row_fills, row_orders, row_steps = torch.unravel_index(variants, variant_shape)
        is_kept = ranks_by_order[row_orders, examples] >= removed_counts[examples, row_steps, None]
        batch = setup.batch.select(examples).with_baselines(fill_images[row_fills, examples])
        return setup.features.apply(is_kept, batch)

    reading = setup.read_altered(math.prod(variant_shape), make_inputs)
    return reading.value.view(-1, *variant_shape).unbind(2)


class _SetEffects(NamedTuple):
    """This holds what the map predicts for each random set of features, and what really happens.

    Attributes:
        attribution_sums: The sum of the attributions in each set, (B, levels, sets), on the CPU.
        drops: The drop in the confidence without that set, in the same shape. It is given only up
            to a constant, which does not affect a correlation.
    """

    attribution_sums: Tensor
    drops: Tensor


def _choose_set_sizes(levels: Sequence[int] | None, n_features: int) -> list[int]:
    """Return the user's levels or the default ones, and refuse a set that holds every feature."""
    set_sizes = sensitivity_n_levels([n_features]) if levels is None else list(levels)
    for set_size in set_sizes:
        check_integer("each level", set_size)
    if not set_sizes or max(set_sizes) >= n_features:
        raise ValueError(f"levels must be numbers of pixels from 1 to {n_features - 1}.")
    return set_sizes


def _remove_random_sets(setup: Setup, set_sizes: list[int], n_sets: int, seed: int) -> _SetEffects:
    """Remove `n_sets` random sets of each size from every example, one set at a time."""
    n_features = setup.features.count
    n_variants = len(set_sizes) * n_sets
    maps = in_float64(setup.maps)
    attribution_sums = maps.new_empty(len(maps), n_variants)

    def draw_set(variant: int) -> Tensor:
        level, set_number = divmod(variant, n_sets)
        set_size = set_sizes[level]
        # Each set has a random stream of its own, so it is the same in every pass that needs it.
        generator = make_generator(seed, stream=set_size * n_sets + set_number)
        return torch.randperm(n_features, generator=generator)[:set_size]

    def make_masks(examples: Tensor, variants: Tensor) -> Tensor:
        is_removed = torch.zeros(len(variants), n_features, dtype=torch.bool)
        for row, variant in enumerate(variants.tolist()):
            is_removed[row, draw_set(variant)] = True
        is_removed = is_removed.to(maps.device)
        # The sums are recorded here, because the sets are too large to keep and slow to draw again.
        attribution_sums[examples, variants] = (maps[examples] * is_removed).sum(1)
        return ~is_removed

    reading = setup.read_masked(n_variants, make_masks)
    drops = reading.drop(setup.clean.map(lambda field: field[:, None]))
    shape = (len(maps), len(set_sizes), n_sets)
    return _SetEffects(attribution_sums.cpu().view(shape), drops.view(shape))
