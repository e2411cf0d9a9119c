"""Pascal VOC (Everingham et al., IJCV 2010).

CUB-200-2011 (Wah et al., CNS-TR-2011-001).
"""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..images import images_in
from .files import (
    bad_line,
    by_stem,
    find,
    lines_of,
    number,
    read_table,
    read_xml,
    require,
    whole_number,
    xml_files_in,
)
from .samples import Annotation, Box, Dataset, DatasetClass, Sample, name_below

CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_PLACES = ("", "VOC2012", "VOCdevkit/VOC2012", "VOC2007", "VOCdevkit/VOC2007")


def voc_folder(root: Path) -> Path | None:
    found = (find(root, f"{place}/JPEGImages") for place in _PLACES)
    return next(
        (images.parent for images in found if images and find(images.parent, "Annotations")), None
    )


def read_voc(root: Path, split: str | None) -> Dataset:
    folder = voc_folder(root) or root
    pictures, notes = require(folder, "JPEGImages"), require(folder, "Annotations")
    images, annotations = by_stem(images_in(pictures)), by_stem(xml_files_in(notes))
    split = split or ("val" if find(folder, "ImageSets") else "all")
    ids = sorted(images) if split == "all" else _listed(_split_file(folder, split), images)
    if not any(image_id in images for image_id in ids):
        raise ValueError(f"None of the ids of the split {split!r} has an image in {pictures}.")
    samples, labels = [], set[str]()
    for image_id in ids:  # a file that is missing fails in its turn, where that is recorded
        path = images.get(image_id, pictures / f"{image_id}.jpg")
        source = partial(read_xml, annotations.get(image_id, notes / f"{image_id}.xml"), 1)
        samples.append(Sample(path.name, path, source))
        with suppress(OSError, ValueError):
            labels.update(source().labels)
    # Many data sets borrow the layout for classes of their own, in an order that it does not give.
    classes = {name: DatasetClass(position, name) for position, name in enumerate(CLASSES)}
    if not labels <= classes.keys():
        classes = {name: DatasetClass(None, name) for name in sorted(labels)}
    return Dataset("voc", root, samples, classes, split, has_boxes=True)


def _split_file(folder: Path, split: str) -> Path:
    if path := find(folder, f"ImageSets/Main/{split}.txt", f"ImageSets/{split}.txt"):
        return path
    raise ValueError(
        f"{folder} has no ImageSets/Main/{split}.txt. Pass a --split that it has, such as train or "
        "Segmentation/val, or 'all'."
    )


def _listed(path: Path, known: Container[str]) -> list[str]:
    """One id per line. A class's own list has a flag after each, which is 1 where it is present."""
    ids: dict[str, None] = {}
    for line_number, line in lines_of(path):
        if line.lower() in known:  # with whatever spaces it has
            ids[line.lower()] = None
            continue
        row = re.fullmatch(r'"?(\w[\w.-]*?)(\.jpe?g)?(?:["\s,;|]+(-1|0|1))?["\s,;|]*', line.lower())
        if row is None:
            raise bad_line(
                path, line_number, line, "an image's id, and at most a flag of 1, 0 or -1"
            )
        if row[3] in (None, "1"):
            ids[row[1]] = None
    return sorted(ids)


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
