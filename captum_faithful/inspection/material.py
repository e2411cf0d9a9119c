"""This module chooses and reads the few dozen images that one class's examination needs.

It decides which images are explained, which raise suspects, and which are kept to test them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Call
from captum_common.question import Question

from ..datasets.samples import boxes_in_input
from ..evaluation.batches import Item
from ..evaluation.results import Results
from ..evaluation.worker import Setup
from ..models.preprocessing import window
from ..reporting.pictures import heat_map
from .findings import FEWEST, Finding, Images, Material, examine

MOST_IN_A_HALF = 40
_CONFUSIONS = 5
_PER_CONFUSION = 4


class Seen(NamedTuple):
    """This record is an image that the model has predicted."""

    item: Item
    place: int  # in the results
    predicted: int
    label: int  # -1 without one

    @property
    def group(self) -> int:
        return self.predicted if self.label < 0 else self.label

    @property
    def is_mistake(self) -> bool:
        return self.label not in (-1, self.predicted)


class Halves(NamedTuple):
    """A class's images are split into those that raise suspects, and those that test them."""

    raising: list[Seen]
    testing: list[Seen]


def seen_in(results: Results, items: Sequence[Item]) -> list[Seen]:
    places = {name: place for place, name in enumerate(results.images)}
    predictions = results.predictions.tolist()
    labels = results.labels.tolist()
    own = ((item, places[item.name]) for item in items)
    return [Seen(item, p, predictions[p], labels[p]) for item, p in own if predictions[p] >= 0]


def by_class(images: Iterable[Seen]) -> dict[int, list[Seen]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.group].append(image)
    return dict(sorted(groups.items()))


def to_explain(images: Sequence[Seen], per_class: int) -> list[Seen]:
    """Return the images to explain, with the mistakes first.

    A class's mistakes get a third of its places, and more only if too few images are right. A large
    class keeps half of its images out of this, for the tests.
    """
    chosen = []
    for own in by_class(images).values():
        wrong, right = ([i for i in own if i.is_mistake is flag] for flag in (True, False))
        n = min(per_class, max(len(own) // 2, 2))
        first = max(-(-n // 3), n - len(right))
        chosen += [*wrong[:first], *right][:n]
    return sorted(chosen, key=lambda image: not image.is_mistake)


def confusions(images: Sequence[Seen]) -> list[tuple[int, list[Seen]]]:
    """Return a count and some images for the commonest pairs of true and predicted class."""
    pairs = defaultdict(list)
    for image in images:
        if image.is_mistake:
            pairs[image.label, image.predicted].append(image)
    commonest = sorted(pairs.values(), key=len, reverse=True)[:_CONFUSIONS]
    return [(len(own), own[:_PER_CONFUSION]) for own in commonest]


def halves(images: Sequence[Seen], explained: set[int]) -> Halves:
    """Split a class's images. One that was explained may raise a suspect, so it never tests one."""
    mapped, others = ([i for i in images if (i.place in explained) is f] for f in (True, False))
    n_more = max(min(len(images) // 2, MOST_IN_A_HALF) - len(mapped), 0)
    return Halves([*mapped, *others[:n_more]][:MOST_IN_A_HALF], others[n_more:][:MOST_IN_A_HALF])


FEWEST_OF_A_CLASS = 4 * FEWEST


class Examiner:
    """An examiner gathers the material for a class, and examines it."""

    def __init__(
        self, setup: Setup, results: Results, seen: Sequence[Seen], method: str, mapped: set[int]
    ) -> None:
        self._setup = setup
        self._results = results
        self._seen = seen
        self._method = method
        self._mapped = mapped
        self._positions = {image.place: position for position, image in enumerate(seen)}
        # The other classes' images are nearly the same for every class.
        self._read = lru_cache(5 * MOST_IN_A_HALF)(self._read_anew)

    def __call__(self, index: int) -> tuple[list[Finding], int] | None:
        """Return a class's findings and its number of suspects, or None if it has too few images.

        An image that was mistaken for the class counts as one of the class's.
        """
        own = [image for image in self._seen if index in (image.label, image.predicted)]
        rest = (image for image in self._seen if index not in (image.label, image.predicted))
        others = [*islice(rest, 2 * MOST_IN_A_HALF)]
        raising, testing = halves(own, self._mapped)
        mapped = [i for i in raising if i.place in self._mapped and i.predicted == index]
        if min(len(own), len(others)) < FEWEST_OF_A_CLASS or not (mapped and testing):
            return None
        raising = [*mapped, *(image for image in raising if image not in mapped)]
        maps = [heat_map(self._results, self._method, image.item.name) for image in mapped]
        material = Material(
            self._setup.model.class_names[index],
            partial(self._ask, index),
            torch.stack([*map(torch.from_numpy, maps)])[:, None],
            *map(self._images, (raising, testing, others[::2], others[1::2])),
        )
        found, n_tested = examine(material, self._setup.seed)
        return [self._in_the_file(finding, testing[0]) for finding in found], n_tested

    def _ask(self, index: int, pixels: Tensor) -> tuple[Tensor, Tensor]:
        model = self._setup.model
        x = model._preprocessing.from_pixels(pixels.to(model.device))
        question = Question(model.module, Call(x), output=model._score, dtype=model.dtype)
        with self._setup.masking(), question:
            log_odds = question.read_every_class().log_odds
        return log_odds[:, index], log_odds.argmax(1) == index

    def _images(self, images: Sequence[Seen]) -> Images:
        read = (self._read(self._positions[image.place]) for image in images)
        return Images(*map(torch.stack, zip(*read, strict=True)))

    def _read_anew(self, position: int) -> tuple[Tensor, Tensor]:
        sample = self._seen[position].item.sample
        own = self._setup.model._preprocessing
        x, photo = self._setup.decoder.input_of(sample)
        boxes = []
        with suppress(ValueError):  # boxes that cannot be placed count as none
            boxes = boxes_in_input(sample.annotation(), photo.size, own) if photo else []
        outside = torch.full((1, *own.size), bool(boxes))
        for x0, y0, x1, y1 in boxes:
            outside[:, int(y0) : round(y1), int(x0) : round(x1)] = False
        return own.to_unclamped_pixels(x), outside

    def _in_the_file(self, finding: Finding, example: Seen) -> Finding:
        """Return the finding with its box moved from the model's crop to the example's file."""
        if finding.box is None or not self._setup.model._preprocessing.is_linear:
            return finding
        if (photo := self._setup.decoder.input_of(example.item.sample)[1]) is None:
            return finding
        seen = torch.tensor(window(self._setup.model._preprocessing, *photo.size)).view(2, 2)
        corners = torch.lerp(seen[:1], seen[1:], torch.tensor(finding.box).view(2, 2))
        x0, y0, x1, y1 = (
            round(v, 3) for v in (corners / torch.tensor(photo.size)).clamp(0, 1).flatten().tolist()
        )
        return replace(finding, box=(x0, y0, x1, y1))
