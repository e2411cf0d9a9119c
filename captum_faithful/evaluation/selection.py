"""Which images are evaluated, and in what order."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

from ..datasets import Dataset
from .messages import Item

_SHARP = 16


def shuffled_items(dataset: Dataset, seed: int, by_label: bool) -> list[Item]:
    """Ordered by a hash of seed and name.

    So any start of the list is a random sample, a longer one contains a shorter, and images that
    are added to the data set do not reshuffle the others.
    """

    def place(item: Item) -> bytes:
        return hashlib.blake2b(f"{seed}/{item.name}".encode(), digest_size=8).digest()

    items = sorted(_items(dataset, by_label and dataset.layout == "voc"), key=place)
    return [item._replace(sharp=True) for item in items[:_SHARP]] + items[_SHARP:]


def _items(dataset: Dataset, one_per_label: bool) -> Iterator[Item]:
    for sample in dataset.samples:
        labels: tuple[str, ...] = ()
        if one_per_label:
            with suppress(OSError, ValueError):  # it fails again in its turn, where it is recorded
                labels = sample.annotation().labels
        yield from [Item(f"{sample.name}#{c}", sample, c) for c in labels] or [
            Item(sample.name, sample)
        ]
