"""This module chooses the images that an inspection explains, and those that its tests use."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..evaluation.batches import Item
from ..evaluation.results import Results

# A class is searched for shortcuts if it has so many distinct images, and the others as many.
FEWEST_IMAGES = 16
_MOST_MEMBERS = 64
_MOST_MISTAKEN_MEMBERS = 24
# With so many images, the share that a cue turns has a standard error of under 5 points.
MOST_RECIPIENTS = 120
_N_CONFUSIONS = 5
_MAPS_PER_CONFUSION = 4


class Seen(NamedTuple):
    """This is an image that the model has predicted.

    Attributes:
        item: The image.
        place: Its position in the results.
        predicted: The class that the model predicts.
        label: The true class, or -1 if it has none that the model knows.
    """

    item: Item
    place: int
    predicted: int
    label: int

    @property
    def group(self) -> int:
        """Return the class that the image counts under: its label, or else its prediction."""
        return self.predicted if self.label < 0 else self.label

    @property
    def is_mistake(self) -> bool:
        return self.label not in (-1, self.predicted)


def seen_in(results: Results, items: Sequence[Item]) -> list[Seen]:
    """Return those of the items that have a prediction, in their order."""
    places = {name: place for place, name in enumerate(results.images)}
    predictions = results.predictions.tolist()
    labels = results.labels.tolist()
    seen = []
    for item in items:
        place = places[item.name]
        if predictions[place] >= 0:
            seen.append(Seen(item, place, predictions[place], labels[place]))
    return seen


def by_class(images: Iterable[Seen]) -> dict[int, list[Seen]]:
    groups = defaultdict(list)
    for image in images:
        groups[image.group].append(image)
    return dict(sorted(groups.items()))


def classes_to_examine(images: Sequence[Seen]) -> list[int]:
    """Return the classes that have images, and any other that the model often mistakes them for."""
    n_predicted = Counter(image.predicted for image in images)
    often_predicted = {index for index, count in n_predicted.items() if count >= FEWEST_IMAGES}
    return sorted(by_class(images).keys() | often_predicted)


def members_of(class_index: int, images: Sequence[Seen]) -> list[Seen]:
    """Return the images to search for a class's shortcuts: its own, and those taken for it."""
    own = [image for image in images if image.group == class_index]
    mistaken = [image for image in images if image.is_mistake and image.predicted == class_index]
    n_mistaken = max(_MOST_MISTAKEN_MEMBERS, _MOST_MEMBERS - len(own))
    chosen = [*mistaken[:n_mistaken], *own][:_MOST_MEMBERS]
    return sorted(chosen, key=lambda image: image.place)


def recipients_for(class_index: int, images: Sequence[Seen]) -> list[Seen]:
    """Return the images of other classes into which a class's cues are put."""
    return [image for image in images if image.group != class_index][:MOST_RECIPIENTS]


def to_explain(images: Sequence[Seen], per_class: int) -> list[Seen]:
    """Return the images to explain, with the mistakes first.

    A class's mistakes get a third of its places, and more only if too few images are right.
    """
    chosen = []
    for own in by_class(images).values():
        wrong = [image for image in own if image.is_mistake]
        right = [image for image in own if not image.is_mistake]
        n_wrong = max(-(-per_class // 3), per_class - len(right))
        chosen += [*wrong[:n_wrong], *right][:per_class]
    return sorted(chosen, key=lambda image: not image.is_mistake)


def confusions(images: Sequence[Seen]) -> list[list[Seen]]:
    """Return a few mistakes for each of the commonest pairs of a true and a predicted class."""
    pairs = defaultdict(list)
    for image in images:
        if image.is_mistake:
            pairs[image.label, image.predicted].append(image)
    commonest = sorted(pairs.values(), key=len, reverse=True)[:_N_CONFUSIONS]
    return [mistakes[:_MAPS_PER_CONFUSION] for mistakes in commonest]
