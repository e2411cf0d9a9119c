"""Symmetric relevance gain (Blücher, Vielhaben and Strodthoff, TMLR 2024)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from captum_common.checks import check_choice, check_integer
from captum_common.explainer import Call
from captum_common.forward import Forward
from captum_common.layout import Axes
from captum_common.maps import per_map, resize, smoothed
from captum_common.precision import DType
from captum_common.scores import Output
from captum_common.seeding import make_generator

from ._inputs import Judge, metric_inputs
from ._maps import nan_where_constant, ranks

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
        images, n_pixels = given.forward.images, given.maps[0].numel()
        filled = torch.stack([_fill(name, given.forward, seed) for name in fills])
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


def _fill(name: str, forward: Forward, seed: int) -> Tensor:
    images = forward.images.to(forward.baselines.dtype)
    if name == "baseline":
        return forward.baselines.expand_as(images)
    if name == "blur":
        return smoothed(images, _BLUR)
    cells = (1, images.shape[1], *[_COLOURS_PER_AXIS] * (images.ndim - 2))
    shares = resize(torch.rand(cells, generator=make_generator(seed)).to(images), images.shape[2:])
    # Each channel's own range, since the normalisation is not known.
    both = torch.cat([images, forward.baselines.expand_as(images)], 2).flatten(2)
    low, high = (end.view(*end.shape, *[1] * (images.ndim - 2)) for end in both.aminmax(dim=2))
    return low + shares * (high - low)
