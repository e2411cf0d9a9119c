"""Pascal VOC (Everingham et al., IJCV 2010)."""

import re
from collections.abc import Container
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..images import images_in
from .finding import by_stem, find, require, xml_files_in
from .samples import Dataset, DatasetClass, Sample
from .tables import bad_line, lines_of
from .xml_boxes import read_xml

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
