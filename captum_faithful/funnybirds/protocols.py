"""The FunnyBirds protocols turn the logits and the maps of each image into scores.

Hesse, Schaub-Meyer and Roth (ICCV 2023) define them, and the short names here are theirs. A part is
"important" if it holds more than some share of a map. Four of the protocols depend on that
threshold, so they are computed for many, and the best is reported. An image that does not qualify
for a protocol scores NaN in it, and is left out of that mean.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from .layout import PART_SUBSETS, PARTS, Parts, Rival

# The published code tries these shares of a map.
THRESHOLDS = np.linspace(0.01, 0.5, 80)
# The model needs a part or an object if the logit falls by at least this share without it.
_RELEVANT_DROP = 0.05


@dataclass(frozen=True)
class FunnyBirdsScores:
    """These are the scores of one model and one explainer on FunnyBirds.

    All lie in [0, 1], and higher is better. A score that no image qualifies for is NaN.

    Attributes:
        accuracy: The share of the images that the model classifies correctly.
        csdc: Controlled synthetic data check: the important parts include a set of parts that is
            enough to identify the class. A part is important if it holds over `threshold` of a map.
        pc: Preservation check: the important parts alone keep the prediction.
        dc: Deletion check: without the important parts, the prediction changes.
        d: Distractibility: what the model ignores is not important in the map.
        bi: Background independence: the share of the background objects that the model ignores.
        sd: Single deletion: the map ranks the parts by how far the logit falls without each one.
        ts: Target sensitivity: the maps of two classes each favour that class's parts.
        completeness: `((csdc + pc + dc) / 3 + d) / 2`.
        mx: The mean of `completeness`, `sd` and `ts`.
        threshold: The share of a map that makes a part important, chosen to maximise completeness.
        n_images: The number of images that were evaluated.
    """

    accuracy: float
    csdc: float
    pc: float
    dc: float
    d: float
    bi: float
    sd: float
    ts: float
    completeness: float
    mx: float
    threshold: float
    n_images: int


class Importance(NamedTuple):
    """An importance says how much of one map lies on each part and each background object."""

    sums: np.ndarray  # The five parts come first, and then the objects.
    total: float  # This is the sum of the whole map.

    def is_important(self) -> np.ndarray:
        """Tell which sums exceed each threshold's share of the total, as (thresholds, sums)."""
        return self.sums > THRESHOLDS[:, None] * self.total

    def important_parts(self) -> list[Parts]:
        """Return the set of important parts at each threshold."""
        part_flags = self.is_important()[:, : len(PARTS)]
        return [frozenset(compress(PARTS, flags)) for flags in part_flags]

    def sum_on(self, parts: Parts) -> float:
        return sum(self.sums[PARTS.index(part)] for part in sorted(parts))


class Measurements(NamedTuple):
    """The measurements of one image are all that the protocols need to know of it.

    Attributes:
        label: The true class.
        without_parts: The logits, (subsets, classes), with each of `PART_SUBSETS` removed.
        without_objects: The logits, (objects, classes), with each background object removed.
        importance_for: A function from a class to the importance of that class's map. Maps are
            costly, so only those that a protocol asks for are made.
        sufficient_sets: The minimal sets of parts that identify the true class.
        contrasting_pair: The two classes whose maps target sensitivity compares, or None.
    """

    label: int
    without_parts: np.ndarray
    without_objects: np.ndarray
    importance_for: Callable[[int], Importance]
    sufficient_sets: Sequence[Parts]
    contrasting_pair: tuple[Rival, Rival] | None

    def logits(self, without: Parts = frozenset()) -> np.ndarray:
        """Return the logits of the bird that lacks these parts, or of the whole bird."""
        return self.without_parts[PART_SUBSETS.index(without)]

    def prediction(self, without: Parts = frozenset()) -> int:
        return int(self.logits(without).argmax())

    def drops(self) -> np.ndarray:
        """Return how far the true class's logit falls without each part, and then each object."""
        without_part = [self.logits(without=frozenset([part]))[self.label] for part in PARTS]
        without_object = self.without_objects[:, self.label]
        return self.logits()[self.label] - np.append(without_part, without_object)


class ImageScores(NamedTuple):
    """These are the scores of one image. Each array has a value for each threshold."""

    is_correct: bool
    csdc: np.ndarray
    pc: np.ndarray
    dc: np.ndarray
    distraction: np.ndarray  # The score `d` is one minus its mean.
    sd: float
    ts: float
    n_relevant_objects: int
    n_objects: int


def score_image(image: Measurements) -> ImageScores:
    """Apply every protocol to one image."""
    predicted = image.prediction()
    drops = image.drops()
    least_drop = _RELEVANT_DROP * abs(image.logits()[image.label])
    is_relevant = (drops > 0) & (drops >= least_drop)

    true_importance = image.importance_for(image.label)
    important_sets = image.importance_for(predicted).important_parts()
    all_parts = frozenset(PARTS)
    is_preserved = [
        image.prediction(without=all_parts - important) == predicted for important in important_sets
    ]
    is_changed = [image.prediction(without=important) != predicted for important in important_sets]
    return ImageScores(
        is_correct=predicted == image.label,
        csdc=_coverage(image, important_sets),
        pc=np.array(is_preserved),
        dc=np.array(is_changed),
        distraction=_distraction(true_importance, is_relevant),
        sd=_single_deletion(true_importance, drops),
        ts=_target_sensitivity(image),
        n_relevant_objects=int(is_relevant[len(PARTS) :].sum()),
        n_objects=len(image.without_objects),
    )


def summarise(images: Sequence[ImageScores]) -> FunnyBirdsScores:
    """Average the images' scores, at the threshold that gives the highest completeness."""
    csdc = _mean_ignoring_nan([image.csdc for image in images])
    pc = _mean_ignoring_nan([image.pc for image in images])
    dc = _mean_ignoring_nan([image.dc for image in images])
    d = 1 - _mean_ignoring_nan([image.distraction for image in images])
    sd = _mean_ignoring_nan([image.sd for image in images])
    ts = _mean_ignoring_nan([image.ts for image in images])

    # A score that is NaN counts as 0 here, so it does not affect the choice of the threshold. The
    # rounding removes floating-point noise, so that the smallest threshold always wins a tie.
    twice_completeness = (np.nan_to_num(csdc) + pc + dc) / 3 + np.nan_to_num(d)
    best = int(twice_completeness.round(decimals=12).argmax())
    completeness = ((csdc[best] + pc[best] + dc[best]) / 3 + d[best]) / 2

    n_relevant_objects = np.mean([image.n_relevant_objects for image in images])
    n_objects = np.mean([image.n_objects for image in images])
    bi = 1 - n_relevant_objects / n_objects if n_objects else np.nan
    return FunnyBirdsScores(
        accuracy=float(np.mean([image.is_correct for image in images])),
        csdc=float(csdc[best]),
        pc=float(pc[best]),
        dc=float(dc[best]),
        d=float(d[best]),
        bi=float(bi),
        sd=float(sd),
        ts=float(ts),
        completeness=float(completeness),
        mx=float((completeness + sd + ts) / 3),
        threshold=float(THRESHOLDS[best]),
        n_images=len(images),
    )


def _coverage(image: Measurements, important_sets: Sequence[Parts]) -> np.ndarray:
    """Return CSDC at each threshold: the largest share of a sufficient set that is important.

    Only an image that is classified correctly qualifies.
    """
    if image.prediction() != image.label:
        return np.full(len(THRESHOLDS), np.nan)
    best_shares = []
    for important in important_sets:
        shares = [len(parts & important) / len(parts) for parts in image.sufficient_sets]
        best_shares.append(max(shares, default=0))
    return np.array(best_shares)


def _distraction(importance: Importance, is_relevant: np.ndarray) -> np.ndarray:
    """Return, at each threshold, the share of the irrelevant parts and objects that are important.

    An image qualifies if it has anything that the model does not need.
    """
    if is_relevant.all():
        return np.full(len(THRESHOLDS), np.nan)
    return importance.is_important()[:, ~is_relevant].mean(axis=1)


def _single_deletion(importance: Importance, drops: np.ndarray) -> float:
    """Return the rank correlation of the parts' drops and their importances, scaled to [0, 1]."""
    part_drops = drops[: len(PARTS)]
    part_sums = importance.sums[: len(PARTS)]
    can_be_ranked = np.ptp(part_drops) > 0 and np.ptp(part_sums) > 0
    if not can_be_ranked:
        return np.nan
    correlation = spearmanr(part_drops, part_sums).statistic
    return (correlation + 1) / 2


def _target_sensitivity(image: Measurements) -> float:
    """Return the share of the two contrasting classes whose map favours their parts: 0, 0.5 or 1.

    A class's parts are those that it shares with the bird. Its map favours them if it has a larger
    sum on them than the other class's map has.

    An image qualifies only if the model itself relies on each class's parts: the class's logit must
    be lower without them than without the other class's parts.
    """
    if image.contrasting_pair is None:
        return np.nan
    first, second = image.contrasting_pair
    both_ways = [(first, second), (second, first)]

    for rival, other in both_ways:
        without_its_parts = image.logits(without=rival.shared_parts)[rival.label]
        without_other_parts = image.logits(without=other.shared_parts)[rival.label]
        needs_its_parts = without_its_parts < without_other_parts
        if not needs_its_parts:
            return np.nan

    is_favoured = []
    for rival, other in both_ways:
        in_its_map = image.importance_for(rival.label).sum_on(rival.shared_parts)
        in_other_map = image.importance_for(other.label).sum_on(rival.shared_parts)
        is_favoured.append(in_its_map > in_other_map)
    return float(np.mean(is_favoured))


def _mean_ignoring_nan(per_image: Sequence[float | np.ndarray]) -> np.ndarray:
    """Return the mean over the images. Unlike `np.nanmean`, it does not warn if all are NaN."""
    values = np.array(per_image, dtype=float)
    counts = (~np.isnan(values)).sum(axis=0)
    means = np.nansum(values, axis=0) / np.maximum(counts, 1)
    return np.where(counts > 0, means, np.nan)
