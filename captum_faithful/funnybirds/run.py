"""Measuring a model and an explainer on FunnyBirds."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm.auto import tqdm

from captum_common.arguments import Call
from captum_common.checks import check_flag, check_integer
from captum_common.maps import summed_map
from captum_common.model_state import models_behind
from captum_common.question import Question
from captum_common.seeding import seeded_globally
from captum_common.warnings import UndefinedScoreWarning, warn

from ..images import read_image
from ..models.preprocessing import pixel_tensor
from .layout import (
    Bird,
    contrasting_pair,
    importances,
    read_funnybirds,
    read_pixels,
    sufficient_sets,
)
from .protocols import FunnyBirdsScores, ImageScores, Importance, Measured, score_image, summarise


def evaluate_funnybirds(
    dataset: str | os.PathLike[str],
    model: Callable[[Tensor], Any],
    explainer: Any,
    *,
    published: bool = False,
    limit: int | None = None,
    seed: int = 0,
    show_progress: bool = True,
    options: Mapping[str, Any] | None = None,
) -> FunnyBirdsScores:
    """Run the protocols on the test split. An image costs up to four maps and 66 queries.

    Args:
        dataset: The data set's folder.
        model: From images (B, 3, 256, 256) in [0, 1], not normalised, to the classes' logits.
        explainer: Anything with `attribute(images, target=...)`. Its maps are used as they are,
            signed and unscaled, and smaller ones are enlarged by nearest neighbour.
        published: Give the last class a CSDC of 0, as the published code does by mistake.
        limit: The size of a seeded sample.
        seed: Of the sample, and of the explainer's random numbers.
        show_progress: Show a bar with the time left.
        options: Passed to `attribute`.

    Examples:
        >>> evaluate_funnybirds("FunnyBirds", model, CoIBA(model, mean=0, std=1)).mx
    """
    check_flag("published", published)
    check_integer("seed", seed, minimum=0)
    classes, birds = read_funnybirds(Path(dataset))
    if limit is not None and check_integer("limit", limit) < len(birds):
        birds = random.Random(seed).sample(birds, limit)
    weights = (weight for module in models_behind(model) for weight in module.parameters())
    load = partial(_images, like=next(weights, torch.zeros(0)))

    def importance(bird: Bird, target: int) -> Importance:
        part_map = read_pixels(bird.part_map)
        with seeded_globally(seed):
            found = explainer.attribute(
                load([bird.image]).requires_grad_(), target=target, **options or {}
            )
        values = interpolate(summed_map(found, 1).cpu().double(), part_map.shape[:2])[0, 0].numpy()
        return Importance(importances(values, part_map, len(bird.without_objects)), values.sum())

    def scored(bird: Bird) -> ImageScores:
        logits = _logits(model, load([bird.image, *bird.without_parts[1:], *bird.without_objects]))
        if logits.shape[1] != len(classes):
            raise ValueError(
                f"The model has {logits.shape[1]} classes, and FunnyBirds {len(classes)}. "
                "It must be trained on this data set."
            )
        skipped = published and bird.label == len(classes) - 1
        measured = Measured(
            bird.label,
            logits[: len(bird.without_parts)],
            logits[len(bird.without_parts) :],
            importance=cache(partial(importance, bird)),
            sufficient=[] if skipped else sufficient_sets(classes, bird.label),
            pair=contrasting_pair(classes, bird.label),
        )
        return score_image(measured)

    each = tqdm(birds, unit="image", disable=not show_progress)
    summary = summarise([scored(bird) for bird in each])
    if empty := [name for name in ("csdc", "d", "bi", "sd", "ts") if isnan(getattr(summary, name))]:
        remedy = "Check the model, or use more images."
        warn(UndefinedScoreWarning(f"No image qualifies for {' and '.join(empty)}. {remedy}"))
    return summary


def _images(paths: Sequence[Path], like: Tensor) -> Tensor:
    return torch.stack([pixel_tensor(read_image(path, upright=False)) for path in paths]).to(like)


def _logits(model: Callable[[Tensor], Any], images: Tensor) -> np.ndarray:
    # The protocols show a model only renders, so it is examined beside one, and not beside black.
    with Question(model, Call(images, baselines=images[-1:])) as question:
        logits = question.clean_columns()
    if not question.score.description.startswith("logits"):
        raise ValueError("The protocols are defined on logits. Take the softmax off the model.")
    return logits.cpu().double().numpy()
