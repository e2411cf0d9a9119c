"""Which images are explained, which raise suspects, and which are kept to test them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..evaluation.messages import Item
from ..evaluation.results import Results

MOST_IN_A_HALF = 40
_CONFUSIONS, _PER_CONFUSION = 5, 4


class Seen(NamedTuple):
    """An image that the model has predicted."""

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
    raising: list[Seen]
    testing: list[Seen]


def seen_in(results: Results, items: Sequence[Item]) -> list[Seen]:
    places = {name: place for place, name in enumerate(results.images)}
    predictions, labels = results.predictions.tolist(), results.labels.tolist()
    own = ((item, places[item.name]) for item in items)
    return [Seen(item, p, predictions[p], labels[p]) for item, p in own if predictions[p] >= 0]


def by_class(images: Iterable[Seen]) -> dict[int, list[Seen]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.group].append(image)
    return dict(sorted(groups.items()))


def to_explain(images: Sequence[Seen], per_class: int) -> list[Seen]:
    """Of each class, the mistakes first, though they leave two thirds of the room to the others.
    A large class keeps half of its images out of this, for the tests."""
    chosen = []
    for own in by_class(images).values():
        wrong, right = ([i for i in own if i.is_mistake is flag] for flag in (True, False))
        n = min(per_class, max(len(own) // 2, 2))
        first = max(-(-n // 3), n - len(right))
        chosen += [*wrong[:first], *right][:n]
    return sorted(chosen, key=lambda image: not image.is_mistake)


def confusions(images: Sequence[Seen]) -> list[tuple[int, list[Seen]]]:
    """The commonest pairs of a true and a predicted class: how often, and some of their images."""
    pairs = defaultdict(list)
    for image in images:
        if image.is_mistake:
            pairs[image.label, image.predicted].append(image)
    commonest = sorted(pairs.values(), key=len, reverse=True)[:_CONFUSIONS]
    return [(len(own), own[:_PER_CONFUSION]) for own in commonest]


def halves(images: Sequence[Seen], explained: set[int]) -> Halves:
    """An image that was explained may raise a suspect, and so never tests one."""
    mapped, others = ([i for i in images if (i.place in explained) is f] for f in (True, False))
    n_more = max(min(len(images) // 2, MOST_IN_A_HALF) - len(mapped), 0)
    return Halves([*mapped, *others[:n_more]][:MOST_IN_A_HALF], others[n_more:][:MOST_IN_A_HALF])
