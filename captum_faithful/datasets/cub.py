"""CUB-200-2011 (Wah et al., CNS-TR-2011-001)."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..images import images_in
from .finding import find, require
from .samples import Annotation, Box, Dataset, DatasetClass, Sample, name_below
from .tables import number, read_table, whole_number

_SPLITS = {"test": (0,), "train": (1,), "all": (0, 1)}
_TABLES: dict[str, Any] = {
    "images.txt": ((whole_number, str), "an id and a path"),
    "classes.txt": ((whole_number, str), "an id and a name"),
    "image_class_labels.txt": ((whole_number, whole_number), "an id and a class"),
    "train_test_split.txt": ((whole_number, whole_number), "an id and 0 or 1"),
    "bounding_boxes.txt": ((whole_number, *[number] * 4), "an id, x, y, width and height"),
}


def cub_folder(root: Path) -> Path | None:
    found = find(root, "image_class_labels.txt", "CUB_200_2011/image_class_labels.txt")
    return found and found.parent


def read_cub(root: Path, split: str | None) -> Dataset:
    folder, split = cub_folder(root) or root, split or "test"
    if split not in _SPLITS:
        raise ValueError(f"CUB's splits are {', '.join(_SPLITS)}; there is no {split!r}.")
    tables = {name: read_table(require(folder, name), *form) for name, form in _TABLES.items()}
    classes = {
        str(key): DatasetClass(key - 1, re.sub(r"^\d+\.", "", name).replace("_", " "))
        for key, (name,) in tables["classes.txt"].items()
    }
    if "0" in classes:
        raise ValueError(f"The classes in {folder / 'classes.txt'} must be numbered from 1.")
    pictures = require(folder, "images")
    on_disk = {name_below(pictures, path).lower(): path for path in images_in(pictures)}
    samples = []
    for image_id, (listed,) in sorted(tables["images.txt"].items()):
        flag, annotation = _annotation(image_id, tables, classes, folder)
        parts = [part for part in re.split(r"[/\\]", listed) if part not in ("", ".")]
        if ".." in parts or listed.startswith(("/", "\\")):
            raise ValueError(f"images.txt names {listed!r}, which lies outside {pictures}.")
        # A file that is missing fails in its turn, where that is recorded.
        path = on_disk.get("/".join(parts).lower(), pictures.joinpath(*parts))
        if flag in _SPLITS[split]:
            samples.append(Sample(name_below(pictures, path), path, annotation))
    return Dataset("cub", root, samples, classes, split, has_boxes=True)


def _annotation(
    image_id: int, tables: Mapping[str, Any], classes: Mapping[str, DatasetClass], folder: Path
) -> tuple[int, Annotation]:
    def row(name: str) -> Any:
        if image_id not in tables[name]:
            raise ValueError(f"{folder / name} has no row for the image {image_id} of images.txt.")
        return tables[name][image_id]

    (label,), (flag,) = row("image_class_labels.txt"), row("train_test_split.txt")
    x, y, width, height = row("bounding_boxes.txt")
    for is_wrong, cause in (
        (str(label) not in classes, f"its class {label} is not in classes.txt"),
        (flag not in (0, 1), f"its flag in train_test_split.txt is {flag}, not 0 or 1"),
        (min(width, height) <= 0, "its box in bounding_boxes.txt has no width or height"),
    ):
        if is_wrong:
            raise ValueError(f"The image {image_id} of {folder}: {cause}.")
    return flag, Annotation((str(label),), (Box(str(label), x, y, x + width, y + height),))
