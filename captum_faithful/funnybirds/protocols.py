"""The protocols, as arithmetic on what was measured of each image. NaN leaves an image out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from .layout import PARTS, SUBSETS, Parts

THRESHOLDS = np.linspace(0.01, 0.5, 80)
_RELEVANT_CHANGE = 0.05


class Importance(NamedTuple):
    """Of one map."""

    sums: np.ndarray  # on the parts, and then on the background objects
    total: float

    def above_thresholds(self) -> np.ndarray:
        """(thresholds, parts and objects), boolean."""
        return self.sums > THRESHOLDS[:, None] * self.total

    def important_parts(self) -> list[Parts]:
        flags = self.above_thresholds()[:, : len(PARTS)]
        return [frozenset(p for p, on in zip(PARTS, row, strict=True) if on) for row in flags]

    def on(self, parts: Parts) -> float:
        return sum(self.sums[PARTS.index(part)] for part in sorted(parts))


class Measured(NamedTuple):
    """One image."""

    label: int
    without_parts: np.ndarray  # logits, (SUBSETS, classes); the first row is the whole bird
    without_objects: np.ndarray  # (objects, classes)
    importance: Callable[[int], Importance]  # of the map for a class
    sufficient: Sequence[Parts]
    pair: Mapping[int, Parts] | None

    def logits(self, removed: Parts = frozenset()) -> np.ndarray:
        return self.without_parts[SUBSETS.index(removed)]

    def drops(self) -> np.ndarray:
        """Of the true class's logit, without each part and then each object."""
        singles = [self.logits(frozenset([part]))[self.label] for part in PARTS]
        return self.logits()[self.label] - np.append(singles, self.without_objects[:, self.label])


class ImageScores(NamedTuple):
    correct: bool
    csdc: np.ndarray  # these four have one value per threshold
    pc: np.ndarray
    dc: np.ndarray
    distracted: np.ndarray
    sd: float
    ts: float
    relevant_objects: int
    objects: int


@dataclass(frozen=True)
class FunnyBirdsScores:
    """All in [0, 1], and higher is better. A score that no image qualifies for is NaN.

    Attributes:
        accuracy: The model's.
        csdc: Controlled synthetic data check: the map covers a sufficient set of parts.
        pc: Preservation check: the important parts alone keep the prediction.
        dc: Deletion check: without them it changes.
        d: Distractibility: what the model ignores is not important in the map.
        bi: The model's independence of the background.
        sd: Single deletion: the parts' ranks follow the drops in the logit.
        ts: Target sensitivity: the maps of two classes favour each one's own parts.
        completeness: The mean of `d` and of the mean of `csdc`, `pc` and `dc`.
        mx: The mean of `completeness`, `sd` and `ts`.
        threshold: The share of a map that makes a part important, chosen to maximise completeness.
        n_images: Those evaluated.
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


def score_image(image: Measured) -> ImageScores:
    predicted, drops = int(image.logits().argmax()), image.drops()
    relevant = (drops > 0) & (drops >= _RELEVANT_CHANGE * abs(image.logits()[image.label]))
    for_label, undefined = image.importance(image.label), np.full(len(THRESHOLDS), np.nan)
    important = image.importance(predicted).important_parts()
    covered = [
        max((len(s & own) / len(s) for s in image.sufficient), default=0) for own in important
    ]
    parts = slice(len(PARTS))
    ranked = np.ptp(drops[parts]) > 0 and np.ptp(for_label.sums[parts]) > 0
    return ImageScores(
        correct=predicted == image.label,
        csdc=np.array(covered) if predicted == image.label else undefined,
        pc=np.array([image.logits(SUBSETS[-1] - own).argmax() == predicted for own in important]),
        dc=np.array([image.logits(own).argmax() != predicted for own in important]),
        distracted=undefined
        if relevant.all()
        else for_label.above_thresholds()[:, ~relevant].mean(1),
        sd=(spearmanr(drops[parts], for_label.sums[parts])[0] + 1) / 2 if ranked else np.nan,
        ts=_target_sensitivity(image),
        relevant_objects=int(relevant[len(PARTS) :].sum()),
        objects=len(image.without_objects),
    )


def _target_sensitivity(image: Measured) -> float:
    if image.pair is None:
        return np.nan
    one, other = image.pair.items()
    sides = [(one, other), (other, one)]
    if not all(image.logits(own)[c] < image.logits(theirs)[c] for (c, own), (_, theirs) in sides):
        return np.nan
    maps = image.importance
    return float(np.mean([maps(c).on(own) > maps(rival).on(own) for (c, own), (rival, _) in sides]))


def summarise(images: Sequence[ImageScores]) -> FunnyBirdsScores:
    accuracy, csdc, pc, dc, distracted, sd, ts, relevant, objects = (
        _mean(np.array(values, dtype=float)) for values in zip(*images, strict=True)
    )
    d = 1 - distracted
    # Rounded, so that the smallest threshold wins a tie whatever the order of the sums.
    best = int(((np.nan_to_num(csdc) + pc + dc) / 3 + np.nan_to_num(d)).round(12).argmax())
    completeness = ((csdc[best] + pc[best] + dc[best]) / 3 + d[best]) / 2
    return FunnyBirdsScores(
        accuracy=float(accuracy),
        csdc=float(csdc[best]),
        pc=float(pc[best]),
        dc=float(dc[best]),
        d=float(d[best]),
        bi=float(1 - relevant / objects if objects else np.nan),
        sd=float(sd),
        ts=float(ts),
        completeness=float(completeness),
        mx=float((completeness + sd + ts) / 3),
        threshold=float(THRESHOLDS[best]),
        n_images=len(images),
    )


def _mean(values: np.ndarray) -> np.ndarray:
    """Over the images that count."""
    counts = (~np.isnan(values)).sum(0)
    return np.where(counts > 0, np.nansum(values, 0) / np.maximum(counts, 1), np.nan)
