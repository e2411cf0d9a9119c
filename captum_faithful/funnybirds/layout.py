"""FunnyBirds' test split on disk.

A bird's parts: which of them tell the classes apart, and how much of a map lies on each.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from ..datasets.files import find, read_text
from ..images import read_image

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


class Bird(NamedTuple):
    label: int
    image: Path
    part_map: Path
    without_parts: Sequence[Path]  # for each of SUBSETS, the image that lacks those parts
    without_objects: Sequence[Path]


def read_funnybirds(root: Path) -> tuple[list[Variants], list[Bird]]:
    """Every file is looked for now, so that a long run does not end at a missing one."""
    listing = find(root, "dataset_test.json", "FunnyBirds/dataset_test.json")
    if listing is None:
        raise ValueError(f"{root} has no dataset_test.json. Pass the FunnyBirds folder.")
    folder, current = listing.parent, listing.with_name("classes.json")
    try:
        by_index = {entry["class_idx"]: entry["parts"] for entry in _json(current)}
        classes: list[Variants] = [
            {part: int(by_index[label][part]) for part in PARTS} for label in range(len(by_index))
        ]
        current = listing
        birds = [_bird(folder, index, entry) for index, entry in enumerate(_json(listing))]
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{current} is not in FunnyBirds' format ({error!r}).") from error
    if not birds or not all(0 <= bird.label < len(classes) for bird in birds):
        raise ValueError(f"{listing} must list images of the {len(classes)} classes.")
    files = (
        path for b in birds for path in (b.image, b.part_map, *b.without_parts, *b.without_objects)
    )
    if missing := next((path for path in files if not path.is_file()), None):
        raise ValueError(f"{missing} is missing. Unpack the whole data set.")
    return classes, birds


def read_pixels(path: Path) -> np.ndarray:
    """(H, W, 3), uint8."""
    return np.array(read_image(path, upright=False))


def _json(path: Path) -> Any:
    return json.loads(read_text(path))


def _bird(folder: Path, index: int, entry: Any) -> Bird:
    label = int(entry["class_idx"])
    place = Path(str(label), f"{index:06}")
    changed = folder / "test_interventions" / place
    kept = ("_".join(part for part in PARTS if part not in removed) for removed in SUBSETS)
    n_objects = len([kind for kind in entry["bg_objects"].split(",") if kind.strip()])
    return Bird(
        label,
        folder / "test" / f"{place}.png",
        folder / "test_part_map" / f"{place}.png",
        [changed / f"body_{names}.png" for names in kept],
        [changed / "background_interventions" / f"{k}.png" for k in range(n_objects)],
    )
