"""These metrics judge a method by running it again, with another seed or on another image.

`seed_agreement` asks how much of a map is chance. `class_contrast` asks whether the map follows the
target, on a mosaic of four images of different classes. The quarters of a mosaic are numbered from
0 to 3, in reading order.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.axes import Axes, check_axes, in_users_layout
from captum_common.batch import image_batch
from captum_common.checks import check_integer
from captum_common.maps import correlation, summed_map
from captum_common.seeding import seeded_globally

from ._inputs import Attributions, Images, nan_where_constant

_N_QUARTERS = 4


def seed_agreement(
    explanation_func: Callable[..., Attributions],
    inputs: Images,
    *,
    seeds: Sequence[int] = (0, 1),
    input_axes: Axes = None,
    **kwargs: Any,
) -> Tensor:
    """Return the rank correlation of a method's maps under two seeds, (B,). Higher is better.

    Args:
        explanation_func: A function from inputs to maps, such as an explainer's `attribute`. It
            gets `seed=` if it has such a parameter. The global generators are seeded in any case.
        inputs: Images, as the model takes them.
        seeds: Two different seeds.
        input_axes: The layout of the inputs and the maps, as for `dis`.
        **kwargs: Further keywords for `explanation_func`, such as `target`.

    Examples:
        >>> seed_agreement(MHE(model).attribute, images, target=281)
    """
    if "seed" in kwargs or len(seeds) != 2 or seeds[0] == seeds[1]:
        raise ValueError("seed_agreement needs two different seeds: pass seeds=(0, 1).")
    axes = check_axes(input_axes)
    images = image_batch(inputs, axes)
    takes_seed = "seed" in inspect.signature(explanation_func).parameters

    def maps_under(seed: int) -> Tensor:
        seed_keyword = {"seed": seed} if takes_seed else {}
        with seeded_globally(check_integer("seeds", seed, minimum=0)):
            attributions = explanation_func(inputs, **kwargs, **seed_keyword)
        return summed_map(attributions, len(images), images.shape[2:], axes)

    return rank_correlation(maps_under(seeds[0]), maps_under(seeds[1]))


def class_contrast(
    explanation_func: Callable[..., Attributions],
    inputs: Images,
    target: Tensor | np.ndarray | Sequence[int],
    *,
    input_axes: Axes = None,
    **kwargs: Any,
) -> Tensor:
    """Return how well a method finds the target in a mosaic of four classes. Higher is better.

    This is the grid pointing game (Böhle, Fritz and Schiele, CVPR 2021). Each image is shrunk into
    one quarter of a mosaic: the first of the batch into the top left, the second into the top
    right, and so on. Each image has a mosaic of its own, whose other quarters hold the next images
    in the batch of three other classes. The method then explains the image's class on that mosaic.

    Args:
        explanation_func: A function from inputs and a `target` to maps, such as an explainer's
            `attribute`.
        inputs: Images (B, C, H, W) of at least four classes.
        target: Each image's class.
        input_axes: The layout of the inputs and the maps, as for `dis`.
        **kwargs: Further keywords for `explanation_func`, such as `seed`.

    Returns:
        The share of the positive attribution that lies in the image's own quarter, (B,). A method
        that ignores the target gets 0.25.

    Examples:
        >>> class_contrast(MHEe(model).attribute, images, model(images).argmax(1))
    """
    axes = check_axes(input_axes)
    images = image_batch(inputs, axes)
    classes = torch.as_tensor(target).flatten().tolist()
    if images.ndim != 4 or len(classes) != len(images) or len(set(classes)) < _N_QUARTERS:
        raise ValueError(
            "class_contrast needs images (B, C, H, W) of at least four classes, and a target for "
            "each. Pass a more varied batch."
        )
    examples = list(range(len(images)))
    quarters = [example % _N_QUARTERS for example in examples]
    mosaics = []
    for example, quarter in enumerate(quarters):
        # The search for other classes starts at the example, and wraps round the end of the batch.
        candidates = examples[example:] + examples[:example]
        members = one_per_class(candidates, classes)[:_N_QUARTERS]
        mosaics.append(mosaic(images[members], quarter))

    mosaic_inputs = in_users_layout(torch.cat(mosaics), axes)
    attributions = explanation_func(mosaic_inputs, target=classes, **kwargs)
    maps = summed_map(attributions, len(images), images.shape[2:], axes)
    return share_in_quarter(maps, torch.tensor(quarters))


def rank_correlation(first_maps: Tensor, second_maps: Tensor) -> Tensor:
    """Return Spearman's correlation of each pair of maps, (B,), or NaN if either is constant."""
    scores = correlation(_mean_ranks(first_maps), _mean_ranks(second_maps))
    scores = nan_where_constant(scores, first_maps)
    return nan_where_constant(scores, second_maps)


def one_per_class(examples: Sequence[int], classes: Sequence[int]) -> list[int]:
    """Return the first example of each class, in the order of `examples`.

    `examples` holds indices into `classes`.
    """
    first_of_class: dict[int, int] = {}
    for example in examples:
        first_of_class.setdefault(classes[example], example)
    return list(first_of_class.values())


def mosaic(images: Tensor, quarter: int) -> Tensor:
    """Shrink four images, (4, C, H, W), into one, (1, C, H, W), with the first in this quarter."""
    canvas = torch.empty_like(images[:1])
    in_reading_order = images.roll(quarter, dims=0)
    for image, tile in zip(in_reading_order, _quarters_of(canvas), strict=True):
        tile[:] = interpolate(image[None].float(), tile.shape[2:], mode="bilinear", antialias=True)
    return canvas


def share_in_quarter(maps: Tensor, quarters: Tensor) -> Tensor:
    """Return the share of map i's positive part that lies in the quarter `quarters[i]`, (B,)."""
    positive_parts = maps.clamp(min=0)
    sums = torch.stack([tile.sum((1, 2, 3)) for tile in _quarters_of(positive_parts)], dim=1)
    sums_in_named_quarters = sums[range(len(maps)), quarters]
    return nan_where_constant(sums_in_named_quarters / sums.sum(1), positive_parts)


def _mean_ranks(maps: Tensor) -> Tensor:
    """Return each pixel's rank, (B, pixels), on the CPU. Tied pixels share their mean rank."""
    return torch.from_numpy(rankdata(maps.flatten(1).cpu(), axis=1))


def _quarters_of(images: Tensor) -> list[Tensor]:
    """Return views of the four quarters of the images, in reading order."""
    top, bottom = images.tensor_split(2, dim=2)
    return [*top.tensor_split(2, dim=3), *bottom.tensor_split(2, dim=3)]
