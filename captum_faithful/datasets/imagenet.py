"""This module reads ImageNet's validation set in each of its layouts, and ImageNet-A and -R.

ImageNet names a class by its "wnid", a WordNet id such as n01440764. It names a validation image
by a number, as in ILSVRC2012_val_00000001.JPEG. An image's class may come from its folder, from
its name, from an XML file, or from one of three tables: Kaggle's CSV file, Caffe's `val.txt`, and
the list in the official development kit ("devkit").
"""

import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ..tables import (
    Line,
    bad_line_error,
    parse_number,
    parse_whole_number,
    read_lines,
    read_table,
    split_cells,
    splittings,
)
from .files import find, read_xml, xml_files_in
from .samples import Annotation, Box, Dataset, DatasetClass, Sample, distinct, sample_name

# These data sets have 200 of the 1000 classes. An evaluation on one of them masks the model's
# outputs for the other 800.
MASKED_LAYOUTS = ("imagenet-a", "imagenet-r")

_IMAGE_NAME = re.compile(r"ILSVRC2012_val_(?P<number>\d{8})", re.IGNORECASE)
_WNID = re.compile(r"n\d{8}", re.IGNORECASE)
_N_VALIDATION_IMAGES = 50_000

_KAGGLE_COLUMNS = ("imageid", "predictionstring")
_KAGGLE_ROW = "an image's id, then a wnid and four coordinates for each box"
_WORDS_PER_BOX = 5

# The parts of the data set are looked for at these paths, in this order.
_IMAGE_FOLDERS = (
    "ILSVRC/Data/CLS-LOC/val",
    "Data/CLS-LOC/val",
    "CLS-LOC/val",
    "ILSVRC2012_img_val",
)
_XML_FOLDERS = ("ILSVRC/Annotations/CLS-LOC/val", "Annotations/CLS-LOC/val")
_CAFFE_LIST = "val.txt"
_DEVKIT_LIST = "ILSVRC2012_validation_ground_truth.txt"
_TABLES = (
    "LOC_val_solution.csv",
    _CAFFE_LIST,
    f"ILSVRC2012_devkit_t12/data/{_DEVKIT_LIST}",
    f"devkit/data/{_DEVKIT_LIST}",
    f"data/{_DEVKIT_LIST}",
    _DEVKIT_LIST,
)

# Kaggle's images lie this many folders below the top of its download.
_KAGGLE_DEPTH = 4

# These folders hold up to a million other images, so they are not searched for XML files.
_UNSEARCHED_FOLDERS = ("train", "test", "ilsvrc2012_img_train", "ilsvrc2012_img_test", "ilsvrc")

# Only this many characters at the start of a README are searched for the data set's name.
_README_START = 4000


class _AnnotationSources(NamedTuple):
    """This record holds the table's rows and the XML files, each by the number of the image."""

    table: Mapping[int, Annotation]
    xml_files: Mapping[int, Path]


@cache
def imagenet_classes() -> dict[str, DatasetClass]:
    """Return the 1000 classes by their wnids, in the order of a model's outputs."""
    from timm.data import ImageNetInfo  # timm takes seconds to import.

    info = ImageNetInfo("imagenet-1k")
    return {
        wnid: DatasetClass(position, info.label_name_to_description(wnid))
        for position, wnid in enumerate(sorted(info.label_names()))
    }


@cache
def subset_wnids(layout: str) -> tuple[str, ...]:
    """Return the sorted wnids of "imagenet-a" or "imagenet-r", from the list that timm ships."""
    resource = f"_info/{layout.replace('-', '_')}_synsets.txt"
    content = pkgutil.get_data("timm.data", resource) or b""
    return tuple(sorted(content.decode().split()))


def validation_folder(root: Path) -> Path | None:
    """Return the folder of validation images in Kaggle's download or the official archive."""
    return find(root, *_IMAGE_FOLDERS)


def is_imagenet(paths: Sequence[Path], has_custom_classes: bool) -> bool:
    """Tell whether most images carry a wnid, or are named like the validation images.

    With `has_custom_classes`, only wnids count. A user who sorts ImageNet's images into classes of
    their own leaves names such as ILSVRC2012_val_00000001.JPEG as they are.
    """

    def is_from_imagenet(path: Path) -> bool:
        if _wnid_in_path(path) is not None:
            return True
        return not has_custom_classes and _is_validation_name(path.name)

    return sum(is_from_imagenet(path) for path in paths) > len(paths) / 2


def recognise_variant(root: Path, paths: Sequence[Path]) -> str:
    """Return which of "imagenet-a", "imagenet-r" and "imagenet" the images belong to.

    A whole ImageNet-A or -R is recognised by its 200 classes. A part of one can only be recognised
    by the name of a folder, or by its README.
    """
    wnids = {_wnid_in_path(path) for path in paths}
    # The last two parts of a path are the class's folder and the file.
    folders_above_classes = paths[0].parts[len(root.parts) : -2]
    clues = " ".join([root.resolve().name, *folders_above_classes, _variant_in_readme(root)])
    for layout in MASKED_LAYOUTS:
        letter = layout.removeprefix("imagenet-")
        is_named = re.search(f"(?<![a-z])imagenet[-_ ]?{letter}(?![a-z])", clues.lower())
        if wnids == set(subset_wnids(layout)) or is_named:
            return layout
    return "imagenet"


def read_imagenet(
    layout: str, root: Path, folder: Path, paths: Sequence[Path], annotations: Path | None
) -> Dataset:
    """Return the data set of these images.

    Args:
        layout: "imagenet", "imagenet-a" or "imagenet-r".
        root: The folder that the user named.
        folder: The folder of the images, which is the root or lies below it.
        paths: The image files.
        annotations: The table or the folder of XML files that the user named, if any.
    """
    classes = _classes_of(layout)
    for path in paths:
        wnid = _wnid_in_path(path)
        if wnid is not None and wnid not in classes:
            raise ValueError(
                f"{path} is of a class that {layout} does not have. If this is another data set, "
                "say which with --layout."
            )

    if annotations is not None:
        sources = _sources_at(annotations)
    elif any(_is_validation_name(path.name) for path in paths):
        sources = _find_sources(root, folder)
    else:
        sources = _AnnotationSources(table={}, xml_files={})

    samples = []
    has_boxes = False
    for path in paths:
        table_row = Annotation()
        xml_file = None
        if _is_validation_name(path.name):
            number = _image_number(path.name)
            table_row = sources.table.get(number, Annotation())
            xml_file = sources.xml_files.get(number)
        if xml_file is not None or table_row.boxes:
            has_boxes = True
        read_annotation = partial(_combine_sources, _wnid_in_path(path), table_row, xml_file)
        samples.append(Sample(sample_name(folder, path), path, read_annotation))
    return Dataset(layout, root, samples, classes, has_boxes=has_boxes)


def read_kaggle_csv(path: Path) -> dict[int, Annotation]:
    """Return the annotations in Kaggle's `LOC_val_solution.csv`, by the number of the image."""
    annotations: dict[int, Annotation] = {}
    for line in _without_extra_columns(read_lines(path)):
        looks_like_row = _IMAGE_NAME.search(line.text) or _WNID.search(line.text)
        is_heading = not annotations and not looks_like_row  # Headings precede the first row.
        if is_heading:
            continue
        try:
            number, annotation = _parse_kaggle_row(line.text)
        except ValueError:
            raise bad_line_error(path, line, _KAGGLE_ROW) from None
        # Some tools write a row for each box, so an image may have had a row already.
        earlier = annotations.get(number, Annotation())
        annotations[number] = Annotation(
            labels=distinct(earlier.labels + annotation.labels),
            boxes=distinct(earlier.boxes + annotation.boxes),
        )
    if not annotations:
        raise ValueError(f"{path} has no rows with {_KAGGLE_ROW}.")
    return annotations


def read_caffe_list(path: Path) -> dict[int, Annotation]:
    """Return the labels in Caffe's `val.txt`, which numbers the classes as a model does."""
    wnids = list(imagenet_classes())

    def parse_class(text: str) -> str:
        index = parse_whole_number(text)
        if not 0 <= index < len(wnids):
            raise ValueError("out of range")
        return wnids[index]

    expected = "an image's name and a class from 0 to 999"
    table = read_table(path, (_image_number, parse_class), expected)
    return {number: Annotation(labels=(wnid,)) for number, (wnid,) in table.items()}


def read_devkit_list(path: Path) -> dict[int, Annotation]:
    """Return the labels in the devkit's list, whose n-th line holds the class of the n-th image."""
    wnids = _read_devkit_wnids(path)
    annotations = {}
    for number, line in enumerate(read_lines(path), start=1):
        try:
            wnid = wnids[parse_whole_number(line.text.strip('",;'))]
        except (KeyError, ValueError):
            raise bad_line_error(path, line, "a class from 1 to 1000") from None
        annotations[number] = Annotation(labels=(wnid,))
    if len(annotations) != _N_VALIDATION_IMAGES:
        raise ValueError(
            f"{path} has {len(annotations)} labels, not {_N_VALIDATION_IMAGES}. They go by their "
            "position, so keep the whole file even for a part of the images."
        )
    return annotations


def _classes_of(layout: str) -> dict[str, DatasetClass]:
    all_classes = imagenet_classes()
    if layout not in MASKED_LAYOUTS:
        return all_classes
    return {
        wnid: DatasetClass(position, all_classes[wnid].name)
        for position, wnid in enumerate(subset_wnids(layout))
    }


def _variant_in_readme(root: Path) -> str:
    """Return whichever of "imagenet-a" and "imagenet-r" the README mentions first, or ""."""
    readme = find(root, "README.txt")
    if readme is None:
        return ""
    with readme.open(errors="replace") as file:
        match = re.search("imagenet-[ar](?![a-z])", file.read(_README_START).lower())
    return match[0] if match else ""


def _is_validation_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def _image_number(name: str) -> int:
    match = _IMAGE_NAME.search(name)
    if match is None:
        raise ValueError(f"{name!r} is not the name of a validation image")
    return int(match["number"])


def _wnid_in_path(path: Path) -> str | None:
    """Return the wnid that is the name of the image's folder, or the end of the file's name.

    Hugging Face's copy has names of the form ILSVRC2012_val_00000293_n01440764.JPEG.
    """
    end_of_name = path.stem.rpartition("_")[2]
    for text in (path.parent.name, end_of_name):
        if _WNID.fullmatch(text) and text.lower() in imagenet_classes():
            return text.lower()
    return None


def _sources_at(path: Path) -> _AnnotationSources:
    """Return the annotations at a path that the user named: a table, or a folder of XML files."""
    if not path.is_dir():
        return _AnnotationSources(table=_read_any_table(path), xml_files={})
    xml_files = _xml_files_by_image(path)
    if not xml_files:
        raise ValueError(f"{path} holds no XML files named like ILSVRC2012_val_00000001.xml.")
    return _AnnotationSources(table={}, xml_files=xml_files)


def _find_sources(root: Path, image_folder: Path) -> _AnnotationSources:
    """Look for a table and for XML files, in the root and above the images."""
    # The user may have named the images' own folder, so the top of the download may lie above it.
    # So we search the images' parent, and any further ancestor that looks like such a top.
    search_folders = [root]
    for depth, ancestor in enumerate(image_folder.resolve().parents[:_KAGGLE_DEPTH]):
        if depth == 0 or validation_folder(ancestor):
            search_folders.append(ancestor)

    xml_files = {}
    kaggle_xml_folder = _find_in_any(search_folders, _XML_FOLDERS)
    if kaggle_xml_folder is not None:
        xml_files = _xml_files_by_image(kaggle_xml_folder)
    else:  # The official archive of boxes may have been unpacked into any folder.
        for entry in sorted(root.iterdir()):
            if entry.is_dir() and entry.name.lower() not in _UNSEARCHED_FOLDERS:
                xml_files.update(_xml_files_by_image(entry))
    xml_files.update(_xml_files_by_image(root, recursive=False))

    table_path = _find_in_any(search_folders, _TABLES)
    table = {} if table_path is None else _read_any_table(table_path)
    return _AnnotationSources(table, xml_files)


def _find_in_any(folders: Sequence[Path], alternatives: Sequence[str]) -> Path | None:
    for folder in folders:
        if path := find(folder, *alternatives):
            return path
    return None


def _xml_files_by_image(folder: Path, recursive: bool = True) -> dict[int, Path]:
    paths = xml_files_in(folder, recursive)
    return {_image_number(path.name): path for path in paths if _is_validation_name(path.name)}


def _read_any_table(path: Path) -> dict[int, Annotation]:
    """Read one of the three kinds of table, which the file's name tells apart."""
    name = path.name.lower()
    if name == _DEVKIT_LIST.lower():
        return read_devkit_list(path)
    if name == _CAFFE_LIST:
        return read_caffe_list(path)
    return read_kaggle_csv(path)


def _combine_sources(wnid: str | None, table_row: Annotation, xml_file: Path | None) -> Annotation:
    """Return an image's annotation, after checking that all of its sources agree on the class."""
    # The XML file's boxes are preferred, since it also says which size of image they are for.
    # ImageNet counts its pixels from 0.
    annotation = table_row if xml_file is None else read_xml(xml_file, first_pixel=0)
    path_labels = () if wnid is None else (wnid,)
    labels = distinct(path_labels + table_row.labels + annotation.labels)
    if len(labels) > 1:
        raise ValueError(
            f"The image's folder, name and annotations disagree on its class: {labels}."
        )
    if labels and labels[0] not in imagenet_classes():
        raise ValueError(
            f"{xml_file} names the class {labels[0]!r}, which is no wnid of ImageNet-1k."
        )
    return annotation._replace(labels=labels)


def _without_extra_columns(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the lines. If a header has extra columns, the rows below it keep only Kaggle's two."""
    remaining_lines = iter(lines)
    separator = ""
    kept_columns: list[int] = []
    for line in remaining_lines:
        yield line
        if "predictionstring" in line.text.lower():
            separator, kept_columns = _parse_wide_header(line.text)
            if kept_columns:
                break
    # Any lines that remain lie below a header with extra columns.
    for line in remaining_lines:
        (cells,) = split_cells([line.text], separator)
        kept_cells = [cell for column, cell in enumerate(cells) if column in kept_columns]
        yield Line(line.number, " ".join(kept_cells))


def _parse_wide_header(header: str) -> tuple[str, list[int]]:
    """Return the separator and the indices of Kaggle's columns in a header with extra columns.

    For any other header, return an empty separator and no indices.
    """
    # Each separator that occurs in the header is tried in turn.
    for separator, rows in splittings([header]):
        (cells,) = rows
        names = [cell.strip('" ').lower() for cell in cells]
        columns = [column for column, name in enumerate(names) if name in _KAGGLE_COLUMNS]
        # The empty cell after a trailing separator is no extra column.
        has_extra_columns = any(names[len(_KAGGLE_COLUMNS) :])
        if columns and has_extra_columns:
            return separator, columns
    return "", []


def _parse_kaggle_row(row: str) -> tuple[int, Annotation]:
    """Return the number of a row's image and its annotation, or raise a ValueError."""
    # No value contains a separator or a quote, so the row can be cut at all of them.
    words = re.findall(r"[^\s,;|\"']+", row)
    image_names = [word for word in words if _is_validation_name(word)]
    other_words = [word for word in words if word not in image_names]
    if len(image_names) != 1 or not other_words:
        raise ValueError("a row needs one image and its class")

    has_only_labels = all(_WNID.fullmatch(word) for word in other_words)
    if has_only_labels:
        boxes: tuple[Box, ...] = ()
        labels = distinct(word.lower() for word in other_words)
    else:
        starts = range(0, len(other_words), _WORDS_PER_BOX)
        boxes = tuple(_parse_box(other_words[start : start + _WORDS_PER_BOX]) for start in starts)
        labels = distinct(box.label for box in boxes)
    if not all(label in imagenet_classes() for label in labels):
        raise ValueError("no wnid of ImageNet-1k")
    return _image_number(image_names[0]), Annotation(labels, boxes)


def _parse_box(words: Sequence[str]) -> Box:
    wnid, *coordinates = words
    x0, y0, x1, y1 = map(parse_number, coordinates)
    if x1 < x0 or y1 < y0:
        raise ValueError("a box ends before it starts")
    # The file names the last pixel inside the box, and a Box ends at the first pixel outside it.
    return Box(wnid.lower(), x0, y0, x1 + 1, y1 + 1)


def _read_devkit_wnids(list_path: Path) -> dict[int, str]:
    """Return the wnid for each of the devkit's class numbers, which are not those of a model."""
    from scipy.io import loadmat  # It is slow to import, and seldom needed.

    meta = find(list_path.parent, "meta.mat")
    if meta is None:
        raise ValueError(f"The numbers in {list_path} mean nothing without the devkit's meta.mat.")
    try:
        synsets = loadmat(meta, simplify_cells=True, variable_names=["synsets"])["synsets"]
        return {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # SciPy raises many kinds of error for a damaged file.
        raise ValueError(f"Cannot read {meta} ({error!r}). Unpack the devkit again.") from error
