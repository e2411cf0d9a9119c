"""This module knows how the FunnyBirds data set is made: its parts, its classes and its files.

A bird has five parts, and each part comes in several variants. A class is one choice of variants.
The images are rendered from 3D scenes, so each test image also comes in "renders" that lack some of
its parts, or one of its background objects. It has a part map too, in which each part and each
background object has a colour of its own.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter

from ..datasets.files import find
from ..images import read_image
from ..tables import read_text

Parts = frozenset[str]
BirdClass = Mapping[str, int]  # It gives the number of each part's variant.

# These are the parts' colours in a part map. The two eyes, feet and wings have a colour each.
COLOURS = {
    "beak": [(255, 255, 0)],
    "eye": [(255, 255, 253), (255, 255, 254)],
    "foot": [(255, 0, 1), (255, 0, 2)],
    "tail": [(0, 0, 255)],
    "wing": [(0, 255, 1), (0, 255, 2)],
}
PARTS = tuple(COLOURS)
# These are all 32 sets of parts, from the empty one to the full one.
PART_SUBSETS = [
    frozenset(parts) for size in range(len(PARTS) + 1) for parts in combinations(PARTS, size)
]
# As in the published code, a part is widened by a 5x5 window, which adds two pixels all round.
_DILATION_WINDOW = 5


class Bird(NamedTuple):
    """A bird is one test image, with the paths of all of its renders.

    Attributes:
        label: The index of its class.
        image: The render of the whole bird.
        part_map: The render in which each part has its colour from `COLOURS`.
        without_parts: For each of `PART_SUBSETS`, the render that lacks those parts.
        without_objects: For each background object, the render that lacks it.
    """

    label: int
    image: Path
    part_map: Path
    without_parts: Sequence[Path]
    without_objects: Sequence[Path]


class Rival(NamedTuple):
    """A rival is another class, with the parts that it shares with a bird's class."""

    label: int
    shared_parts: Parts


def read_funnybirds(root: Path) -> tuple[list[BirdClass], list[Bird]]:
    """Return the classes and the birds of the test split.

    Every file is looked for here, so that a long run does not end at a missing one.
    """
    listing = find(root, "dataset_test.json", "FunnyBirds/dataset_test.json")
    if listing is None:
        raise ValueError(f"{root} has no dataset_test.json. Pass the FunnyBirds folder.")
    classes = _read_classes(listing.with_name("classes.json"))
    birds = _read_birds(listing)
    labels_are_valid = all(0 <= bird.label < len(classes) for bird in birds)
    if not birds or not labels_are_valid:
        raise ValueError(f"{listing} must list images of the {len(classes)} classes.")
    for bird in birds:
        for path in (bird.image, bird.part_map, *bird.without_parts, *bird.without_objects):
            if not path.is_file():
                raise ValueError(f"{path} is missing. Unpack the whole data set.")
    return classes, birds


def read_pixels(path: Path) -> np.ndarray:
    """Return a render's pixels as uint8, with the shape (H, W, 3)."""
    return np.array(read_image(path, upright=False))


def importances(attribution: np.ndarray, part_map: np.ndarray, n_objects: int) -> np.ndarray:
    """Return a map's signed sum on each of the five parts, and then on each background object.

    The two eyes, feet or wings are widened separately, so a pixel that is near both counts twice,
    as it does in the published code.

    Args:
        attribution: The map, (H, W).
        part_map: The pixels of the part map, (H, W, 3).
        n_objects: The number of background objects in the image.
    """

    def sum_on(colour: tuple[int, int, int]) -> float:
        has_colour = (part_map == colour).all(axis=-1)
        widened = maximum_filter(has_colour, _DILATION_WINDOW, mode="constant")
        return attribution[widened].sum()

    on_parts = [sum(sum_on(colour) for colour in COLOURS[part]) for part in PARTS]
    # The background objects are grey, and are numbered in the blue channel.
    on_objects = [sum_on((204, 204, 204 + number)) for number in range(n_objects)]
    return np.array(on_parts + on_objects)


def sufficient_sets(classes: Sequence[BirdClass], label: int) -> list[Parts]:
    """Return the minimal sets of parts that are enough to tell this class from all the others."""
    rivals = _rivals(classes, label)
    sufficient = []
    for parts in PART_SUBSETS:
        is_ambiguous = any(parts.issubset(rival.shared_parts) for rival in rivals)
        if parts and not is_ambiguous:
            sufficient.append(parts)

    def is_minimal(parts: Parts) -> bool:
        return not any(subset < parts for subset in sufficient)

    return [parts for parts in sufficient if is_minimal(parts)]


def contrasting_pair(classes: Sequence[BirdClass], label: int) -> tuple[Rival, Rival] | None:
    """Return the two classes whose maps target sensitivity compares, or None if there are none.

    Each must share exactly two parts with this class, and no part may be shared by both. For
    example, one has this class's beak and eyes, and the other its tail and wings.
    """
    rivals = [rival for rival in _rivals(classes, label) if len(rival.shared_parts) == 2]
    for first, second in combinations(rivals, 2):
        if first.shared_parts.isdisjoint(second.shared_parts):
            return first, second
    return None


def _rivals(classes: Sequence[BirdClass], label: int) -> list[Rival]:
    """Return every class but this one."""
    rivals = []
    for rival_label, variants in enumerate(classes):
        if rival_label != label:
            shared = frozenset(part for part in PARTS if variants[part] == classes[label][part])
            rivals.append(Rival(rival_label, shared))
    return rivals


def _read_classes(path: Path) -> list[BirdClass]:
    with _naming_format_errors(path):
        entries = json.loads(read_text(path))
        variants_by_label = {entry["class_idx"]: entry["parts"] for entry in entries}
        classes: list[BirdClass] = []
        for label in range(len(variants_by_label)):
            variants = variants_by_label[label]
            classes.append({part: int(variants[part]) for part in PARTS})
        return classes


def _read_birds(listing: Path) -> list[Bird]:
    with _naming_format_errors(listing):
        entries = json.loads(read_text(listing))
        return [_bird_from(entry, index, listing.parent) for index, entry in enumerate(entries)]


def _bird_from(entry: Mapping[str, Any], index: int, folder: Path) -> Bird:
    """Return the bird for an entry of dataset_test.json, which lies in `folder`."""
    label = int(entry["class_idx"])
    stem = Path(str(label), f"{index:06}")
    interventions = folder / "test_interventions" / stem

    # A render is named for the parts that it keeps, as in body_beak_wing.png.
    without_parts = []
    for removed in PART_SUBSETS:
        kept = "_".join(part for part in PARTS if part not in removed)
        without_parts.append(interventions / f"body_{kept}.png")

    objects = [kind for kind in entry["bg_objects"].split(",") if kind.strip()]
    without_objects = [
        interventions / "background_interventions" / f"{number}.png"
        for number in range(len(objects))
    ]
    return Bird(
        label=label,
        image=folder / "test" / f"{stem}.png",
        part_map=folder / "test_part_map" / f"{stem}.png",
        without_parts=without_parts,
        without_objects=without_objects,
    )


@contextmanager
def _naming_format_errors(path: Path) -> Iterator[None]:
    """Turn whatever an unexpected JSON structure causes into an error that names the file."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not in FunnyBirds' format ({error!r}).") from error
