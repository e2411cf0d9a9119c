"""This module reads two data sets that list their images in text files.

Pascal VOC (Everingham et al., IJCV 2010) has a list of image ids for each split, and an XML file
for each image. CUB-200-2011 (Wah et al., CNS-TR-2011-001) has five tables of text.
"""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..images import images_in
from ..tables import (
    CellParser,
    bad_line_error,
    parse_number,
    parse_whole_number,
    read_lines,
    read_table,
)
from .files import find, read_xml, require, xml_files_in
from .samples import Annotation, Box, Dataset, DatasetClass, Sample, sample_name

_VOC_CLASSES = (
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
)

# VOC is looked for in the root itself, and then in the folders that its archives unpack into.
_VOC_FOLDERS = ("", "VOC2012", "VOCdevkit/VOC2012", "VOC2007", "VOCdevkit/VOC2007")

_VOC_LIST_ROW = re.compile(
    r"""
    "? (?P<id> \w[\w.-]*? ) (\.jpe?g)?   # The image's id may be quoted, and may have a suffix.
    ( ["\s,;|]+ (?P<flag> -1|0|1 ) )?    # The list of one class has a flag after each id.
    ["\s,;|]*                            # A spreadsheet may add empty cells.
    """,
    re.VERBOSE,
)

# A split consists of the images that have these flags in train_test_split.txt.
_CUB_SPLIT_FLAGS = {"test": (0,), "train": (1,), "all": (0, 1)}


class _CubTable(NamedTuple):
    """A table of CUB maps the id in its first column to the values in the other columns."""

    path: Path
    rows: dict[int, list[Any]]

    def row_of(self, image_id: int) -> list[Any]:
        if image_id not in self.rows:
            raise ValueError(f"{self.path} has no row for the image {image_id} of images.txt.")
        return self.rows[image_id]


def voc_folder(root: Path) -> Path | None:
    """Return the folder that holds VOC's images and annotations, if there is one."""
    for relative_path in _VOC_FOLDERS:
        image_folder = find(root, f"{relative_path}/JPEGImages")
        if image_folder is not None and find(image_folder.parent, "Annotations"):
            return image_folder.parent
    return None


def read_voc(root: Path, split: str | None) -> Dataset:
    """Return a split of VOC: by default "val", or all images if there are no lists of splits."""
    folder = voc_folder(root) or root
    image_folder = require(folder, "JPEGImages")
    xml_folder = require(folder, "Annotations")
    image_files = _by_voc_id(images_in(image_folder))
    xml_files = _by_voc_id(xml_files_in(xml_folder))

    if not split:
        split = "val" if find(folder, "ImageSets") else "all"
    if split == "all":
        image_ids = sorted(image_files)
    else:
        image_ids = _read_voc_list(_voc_list_file(folder, split), image_files)
    if not any(image_id in image_files for image_id in image_ids):
        raise ValueError(f"None of the ids of the split {split!r} has an image in {image_folder}.")

    samples = []
    for image_id in image_ids:
        # A missing file still gets a sample, so that the evaluation records it as a failure.
        path = image_files.get(image_id, image_folder / f"{image_id}.jpg")
        xml_file = xml_files.get(image_id, xml_folder / f"{image_id}.xml")
        samples.append(Sample(path.name, path, partial(read_xml, xml_file, first_pixel=1)))
    return Dataset("voc", root, samples, _voc_classes(samples), split, has_boxes=True)


def cub_folder(root: Path) -> Path | None:
    """Return the folder that holds CUB's tables, if there is one."""
    table = find(root, "image_class_labels.txt", "CUB_200_2011/image_class_labels.txt")
    return None if table is None else table.parent


def read_cub(root: Path, split: str | None) -> Dataset:
    """Return a split of CUB, by default "test"."""
    folder = cub_folder(root) or root
    split = split or "test"
    if split not in _CUB_SPLIT_FLAGS:
        raise ValueError(f"CUB's splits are {', '.join(_CUB_SPLIT_FLAGS)}; there is no {split!r}.")

    def read(name: str, parsers: Sequence[CellParser], expected: str) -> _CubTable:
        """Read a table whose rows have an id, and then one value for each of the parsers."""
        rows = read_table(require(folder, name), [parse_whole_number, *parsers], expected)
        return _CubTable(folder / name, rows)

    paths = read("images.txt", [str], "an id and a path")
    class_names = read("classes.txt", [str], "an id and a name")
    labels = read("image_class_labels.txt", [parse_whole_number], "an id and a class")
    split_flags = read("train_test_split.txt", [parse_whole_number], "an id and 0 or 1")
    boxes = read("bounding_boxes.txt", [parse_number] * 4, "an id, x, y, width and height")

    classes = _cub_classes(class_names)
    image_folder = require(folder, "images")
    files = {sample_name(image_folder, path).lower(): path for path in images_in(image_folder)}
    samples = []
    for image_id, (listed_path,) in sorted(paths.rows.items()):
        (class_id,) = labels.row_of(image_id)
        (split_flag,) = split_flags.row_of(image_id)
        left, top, width, height = boxes.row_of(image_id)
        label = str(class_id)
        if fault := _fault_of_cub_image(label, split_flag, width, height, classes):
            raise ValueError(f"The image {image_id} of {folder}: {fault}.")
        path = _cub_image_file(listed_path, image_folder, files)
        if split_flag in _CUB_SPLIT_FLAGS[split]:
            box = Box(label, left, top, left + width, top + height)
            annotation = Annotation(labels=(label,), boxes=(box,))
            samples.append(Sample(sample_name(image_folder, path), path, annotation))
    return Dataset("cub", root, samples, classes, split, has_boxes=True)


def _by_voc_id(paths: Iterable[Path]) -> dict[str, Path]:
    return {path.stem.lower(): path for path in paths}


def _voc_list_file(folder: Path, split: str) -> Path:
    if path := find(folder, f"ImageSets/Main/{split}.txt", f"ImageSets/{split}.txt"):
        return path
    raise ValueError(
        f"{folder} has no ImageSets/Main/{split}.txt. Pass a --split that it has, such as train or "
        "Segmentation/val, or 'all'."
    )


def _read_voc_list(path: Path, existing_ids: Container[str]) -> list[str]:
    """Return the sorted ids in the list of a split.

    The list of one class, such as dog_val.txt, has a flag after each id. Only the images with the
    flag 1 show that class, so the others are left out.
    """
    image_ids = set()
    for line in read_lines(path):
        text = line.text.lower()
        if text in existing_ids:  # An id may contain spaces, which the pattern would refuse.
            image_ids.add(text)
            continue
        row = _VOC_LIST_ROW.fullmatch(text)
        if row is None:
            raise bad_line_error(path, line, "an image's id, and at most a flag of 1, 0 or -1")
        if row["flag"] in (None, "1"):
            image_ids.add(row["id"])
    return sorted(image_ids)


def _voc_classes(samples: Sequence[Sample]) -> dict[str, DatasetClass]:
    """Return VOC's 20 classes, or the classes in the annotations if those are different."""
    labels: set[str] = set()
    for sample in samples:
        with suppress(OSError, ValueError):  # A damaged file is reported when it is evaluated.
            labels.update(sample.annotation().labels)
    if labels.issubset(_VOC_CLASSES):
        return {name: DatasetClass(position, name) for position, name in enumerate(_VOC_CLASSES)}
    # Many other data sets use VOC's layout, which does not record the order of their classes.
    return {name: DatasetClass(None, name) for name in sorted(labels)}


def _cub_classes(class_names: _CubTable) -> dict[str, DatasetClass]:
    """Return the classes by their ids, with "001.Sooty_Albatross" named "Sooty Albatross"."""
    if 0 in class_names.rows:
        raise ValueError(f"The classes in {class_names.path} must be numbered from 1.")
    classes = {}
    for class_id, (folder_name,) in class_names.rows.items():
        name = re.sub(r"^\d+\.", "", folder_name).replace("_", " ")
        classes[str(class_id)] = DatasetClass(class_id - 1, name)
    return classes


def _fault_of_cub_image(
    label: str, split_flag: int, box_width: float, box_height: float, classes: Container[str]
) -> str | None:
    """Return what is wrong with an image's rows in the tables, or None if nothing is."""
    if label not in classes:
        return f"its class {label} is not in classes.txt"
    if split_flag not in (0, 1):
        return f"its flag in train_test_split.txt is {split_flag}, not 0 or 1"
    if box_width <= 0 or box_height <= 0:
        return "its box in bounding_boxes.txt has no width or height"
    return None


def _cub_image_file(listed_path: str, image_folder: Path, files: Mapping[str, Path]) -> Path:
    """Return the file that a row of images.txt names, whatever its letter case.

    `files` maps each image's lower-case path, relative to `image_folder`, to its file.
    """
    parts = [part for part in re.split(r"[/\\]", listed_path) if part not in ("", ".")]
    if ".." in parts or listed_path.startswith(("/", "\\")):
        raise ValueError(f"images.txt names {listed_path!r}, which lies outside {image_folder}.")
    # A missing file still gets a path, so that the evaluation records it as a failure.
    return files.get("/".join(parts).lower(), image_folder.joinpath(*parts))
