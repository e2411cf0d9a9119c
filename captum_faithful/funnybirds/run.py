"""This module runs a model and an explainer on FunnyBirds' renders, for the protocols to score."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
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
    BirdClass,
    contrasting_pair,
    importances,
    read_funnybirds,
    read_pixels,
    sufficient_sets,
)
from .protocols import FunnyBirdsScores, Importance, Measurements, score_image, summarise

# Not every image qualifies for these scores, so they can be NaN.
_CONDITIONAL_SCORES = ("csdc", "d", "bi", "sd", "ts")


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
    """Score an explainer by the FunnyBirds protocols, on that data set's test split.

    Each image takes up to four maps, and up to 66 further queries of the model.

    Args:
        dataset: The data set's folder.
        model: A module or a function that returns the classes' logits. It gets images
            (B, 3, 256, 256) in [0, 1], which are not normalised.
        explainer: Anything with `attribute(images, target=...)`. Its maps are used as they are,
            signed and unscaled, and smaller ones are enlarged by nearest neighbour.
        published: Give the last class a CSDC of 0, as the published code does by mistake.
        limit: The size of a seeded sample of the images. None takes them all.
        seed: The seed of the sample, and of the explainer's random numbers.
        show_progress: Show a bar with the time left.
        options: Further keywords for `attribute`.

    Examples:
        >>> evaluate_funnybirds("FunnyBirds", model, CoIBA(model)).mx
    """
    check_flag("published", published)
    check_integer("seed", seed, minimum=0)
    classes, birds = read_funnybirds(Path(dataset))
    if limit is not None:
        check_integer("limit", limit)
        if limit < len(birds):
            birds = random.Random(seed).sample(birds, limit)

    experiment = _Experiment(model, explainer, options or {}, classes, published, seed)
    progress = tqdm(birds, unit="image", disable=not show_progress)
    scores = summarise([score_image(experiment.measure(bird)) for bird in progress])

    undefined = [name for name in _CONDITIONAL_SCORES if isnan(getattr(scores, name))]
    if undefined:
        problem = f"No image qualifies for {' and '.join(undefined)}."
        warn(UndefinedScoreWarning(f"{problem} Check the model, or use more images."))
    return scores


@dataclass(frozen=True)
class _Experiment:
    """An experiment measures birds with one model and one explainer."""

    model: Callable[[Tensor], Any]
    explainer: Any
    attribute_options: Mapping[str, Any]
    classes: Sequence[BirdClass]
    published: bool
    seed: int

    def measure(self, bird: Bird) -> Measurements:
        """Run the model on all of a bird's renders. Its maps are made when they are needed."""
        # `without_parts[0]` has no part removed, so the test image itself is used in its place.
        renders = [bird.image, *bird.without_parts[1:], *bird.without_objects]
        logits = self._logits(renders)
        n_subsets = len(bird.without_parts)

        sufficient = sufficient_sets(self.classes, bird.label)
        is_last_class = bird.label == len(self.classes) - 1
        if self.published and is_last_class:  # Without a sufficient set, the CSDC is 0.
            sufficient = []
        return Measurements(
            label=bird.label,
            without_parts=logits[:n_subsets],
            without_objects=logits[n_subsets:],
            importance_for=cache(partial(self._importance, bird)),
            sufficient_sets=sufficient,
            contrasting_pair=contrasting_pair(self.classes, bird.label),
        )

    def _logits(self, renders: Sequence[Path]) -> np.ndarray:
        """Return the model's logits, (renders, classes)."""
        images = self._load(renders)
        # A `Question` runs the model, after checking it on the inputs and on a baseline image. The
        # protocols show a model nothing but renders, so the baseline is a render, and not black.
        with Question(self.model, Call(images, baselines=images[-1:])) as question:
            logits = question.clean_columns()
        if not question.score.description.startswith("logits"):
            raise ValueError("The protocols are defined on logits. Take the softmax off the model.")
        if logits.shape[1] != len(self.classes):
            raise ValueError(
                f"The model has {logits.shape[1]} classes, and FunnyBirds {len(self.classes)}. "
                "It must be trained on this data set."
            )
        return logits.cpu().double().numpy()

    def _importance(self, bird: Bird, target: int) -> Importance:
        """Explain the bird's image for one class, and sum the map over its parts and objects."""
        part_map = read_pixels(bird.part_map)
        image = self._load([bird.image]).requires_grad_()
        with seeded_globally(self.seed):
            attribution = self.explainer.attribute(image, target=target, **self.attribute_options)
        raw_map = summed_map(attribution, n_examples=1).cpu().double()
        enlarged = interpolate(raw_map, part_map.shape[:2], mode="nearest")[0, 0].numpy()
        sums = importances(enlarged, part_map, n_objects=len(bird.without_objects))
        return Importance(sums, total=enlarged.sum())

    def _load(self, renders: Sequence[Path]) -> Tensor:
        """Return the renders as a batch, with the device and the dtype of the model's weights."""
        images = torch.stack([pixel_tensor(read_image(path, upright=False)) for path in renders])
        return images.to(self._example_weight)

    @cached_property
    def _example_weight(self) -> Tensor:
        """Return any weight of the model, or else a tensor of the default device and dtype."""
        for module in models_behind(self.model):
            for weight in module.parameters():
                return weight
        return torch.zeros(0)
