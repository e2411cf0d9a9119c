"""A bird's parts: which of them tell the classes apart, and how much of a map lies on each."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.ndimage import maximum_filter

Parts = frozenset[str]
Variants = Mapping[str, int]  # a class: for each part, which of its forms

COLOURS = {
    "beak": [(255, 255, 0)],
    "eye": [(255, 255, 253), (255, 255, 254)],
    "foot": [(255, 0, 1), (255, 0, 2)],
    "tail": [(0, 0, 255)],
    "wing": [(0, 255, 1), (0, 255, 2)],
}
PARTS = tuple(COLOURS)
SUBSETS = [frozenset(chosen) for size in range(6) for chosen in combinations(PARTS, size)]
_DILATION = 5


def importances(attribution: np.ndarray, part_map: np.ndarray, n_objects: int) -> np.ndarray:
    """The signed sums on the five parts, and then on each background object.

    Left and right are widened separately, so a pixel near both counts twice, as published.
    """

    def on(colour: tuple[int, int, int]) -> float:
        widened = maximum_filter((part_map == colour).all(-1), _DILATION, mode="constant")
        return attribution[widened].sum()

    objects = [[(204, 204, 204 + k)] for k in range(n_objects)]
    return np.array([sum(map(on, colours)) for colours in [*COLOURS.values(), *objects]])


def shared_parts(one: Variants, other: Variants) -> Parts:
    return frozenset(part for part in PARTS if one[part] == other[part])


def sufficient_sets(classes: Sequence[Variants], label: int) -> list[Parts]:
    """The minimal sets of parts on which no other class agrees with this one."""
    shared = [shared_parts(classes[label], other) for c, other in enumerate(classes) if c != label]
    enough = [parts for parts in SUBSETS if parts and not any(parts <= s for s in shared)]
    return [parts for parts in enough if not any(other < parts for other in enough)]


def contrasting_pair(classes: Sequence[Variants], label: int) -> dict[int, Parts] | None:
    """The first two classes that each share two parts with this one, and none with the other's."""
    shared = ((c, shared_parts(classes[label], other)) for c, other in enumerate(classes))
    pairs = combinations([(c, parts) for c, parts in shared if len(parts) == 2], 2)
    return next((dict(pair) for pair in pairs if not pair[0][1] & pair[1][1]), None)
