"""FunnyBirds' test split on disk."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..datasets.finding import find
from ..datasets.tables import read_text
from ..images import read_image
from .parts import PARTS, SUBSETS, Variants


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
