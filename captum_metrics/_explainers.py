"""Metrics that run the method again: with another seed, or on a mosaic of four classes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

from captum_common.batch import Axes, check_axes, image_batch, in_users_layout
from captum_common.checks import check_integer
from captum_common.maps import summed_map
from captum_common.seeding import seeded_globally

from ._inputs import nan_where_constant


def seed_agreement(
    explanation_func: Callable[..., Any],
    inputs: Any,
    *,
    seeds: Sequence[int] = (0, 1),
    input_axes: Axes = None,
    **kwargs: Any,
) -> Tensor:
    """The rank correlation of a method's maps under two seeds, (B,). Higher is better.

    Args:
        explanation_func: Such as an explainer's `attribute`. It gets `seed=` if it names that,
            and the global generators are seeded in any case.
        inputs: Images, as the model takes them.
        seeds: Two different seeds.
        input_axes: The layout of the inputs and the maps, as for `dis`.
        **kwargs: Passed on, such as `target`.

    Examples:
        >>> seed_agreement(MHE(model).attribute, images, target=281)
    """
    if "seed" in kwargs or len(seeds) != 2 or seeds[0] == seeds[1]:
        raise ValueError("seed_agreement needs two different seeds: pass seeds=(0, 1).")
    axes = check_axes(input_axes)
    images, maps = image_batch(inputs, axes), []
    takes_seed = "seed" in inspect.signature(explanation_func).parameters
    for seed in seeds:
        with seeded_globally(check_integer("seeds", seed, minimum=0)):
            found = explanation_func(inputs, **kwargs, **({"seed": seed} if takes_seed else {}))
        maps.append(summed_map(found, len(images), images.shape[2:], axes))
    return rank_correlation(*maps)


def class_contrast(
    explanation_func: Callable[..., Any],
    inputs: Any,
    target: Any,
    *,
    input_axes: Axes = None,
    **kwargs: Any,
) -> Tensor:
    """On a mosaic of four classes, the share of the positive mass in the target's quarter, (B,).

    Higher is better, and a map that ignores the target gets 0.25. This is the grid pointing game
    (Böhle, Fritz and Schiele, CVPR 2021). Each image is halved, and joined by the next three of
    the batch that have other classes. Its quarter goes round with its place in the batch.

    Args:
        explanation_func: Such as an explainer's `attribute`.
        inputs: Images (B, C, H, W) of at least four classes.
        target: Each image's class.
        input_axes: The layout of the inputs and the maps, as for `dis`.
        **kwargs: Passed on, such as `seed`.

    Examples:
        >>> class_contrast(MHEe(model).attribute, images, model(images).argmax(1))
    """
    axes = check_axes(input_axes)
    images, classes = image_batch(inputs, axes), torch.as_tensor(target).flatten().tolist()
    if images.ndim != 4 or len(classes) != len(images) or len(set(classes)) < 4:
        raise ValueError(
            "class_contrast needs images (B, C, H, W) of at least four classes, and a target for "
            "each. Pass a more varied batch."
        )
    mosaics = []
    for own in range(len(images)):
        onwards = [(own + step) % len(images) for step in range(len(images))]
        mosaics.append(mosaic(images[one_per_class(onwards, classes)[:4]], own % 4))
    found = explanation_func(in_users_layout(torch.cat(mosaics), axes), target=classes, **kwargs)
    maps = summed_map(found, len(images), images.shape[2:], axes)
    return share_in_quarter(maps, torch.arange(len(images)) % 4)


def rank_correlation(one: Tensor, other: Tensor) -> Tensor:
    """Spearman's, (B,). Tied pixels share their mean rank."""
    ranks = [torch.from_numpy(rankdata(m.flatten(1).cpu(), axis=1)) for m in (one, other)]
    first, second = (r - r.mean(1, keepdim=True) for r in ranks)
    correlation = cosine_similarity(first, second)
    return nan_where_constant(nan_where_constant(correlation, one), other)


def one_per_class(places: Sequence[int], classes: Sequence[int]) -> list[int]:
    """The first of these places for each class."""
    first: dict[int, int] = {}
    for place in places:
        first.setdefault(classes[place], place)
    return list(first.values())


def mosaic(four: Tensor, quarter: int) -> Tensor:
    """(1, C, H, W), with the first image in this quarter, counted in reading order."""
    whole = torch.empty_like(four[:1])
    for image, part in zip(four.roll(quarter, 0), _quarters(whole), strict=True):
        part[:] = interpolate(image[None].float(), part.shape[2:], mode="bilinear", antialias=True)
    return whole


def share_in_quarter(maps: Tensor, quarters: Tensor) -> Tensor:
    positive = maps.clamp(min=0)
    masses = torch.stack([part.sum((1, 2, 3)) for part in _quarters(positive)], 1)
    return nan_where_constant(masses[range(len(maps)), quarters] / masses.sum(1), positive)


def _quarters(images: Tensor) -> list[Tensor]:
    return [part for half in images.tensor_split(2, 2) for part in half.tensor_split(2, 3)]
