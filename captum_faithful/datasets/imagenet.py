"""ImageNet's validation set in each of its layouts, and ImageNet-A and -R.

ImageNet's classes and two subsets of them, from the lists that timm ships.

The files that label ImageNet's validation images: Kaggle's CSV, Caffe's list and the devkit.
"""

import csv
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from .files import (
    bad_line,
    find,
    lines_of,
    number,
    read_table,
    read_xml,
    whole_number,
    xml_files_in,
)
from .samples import Annotation, Box, Dataset, DatasetClass, Sample, name_below

MASKED_LAYOUTS = ("imagenet-a", "imagenet-r")


@cache
def imagenet_classes() -> dict[str, DatasetClass]:
    """By wnid. A model's class is the position among all 1000, not among the folders present."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    wnids = sorted(info.label_names())
    return {w: DatasetClass(i, info.label_name_to_description(w)) for i, w in enumerate(wnids)}


@cache
def subset_wnids(layout: str) -> tuple[str, ...]:
    listed = pkgutil.get_data("timm.data", f"_info/{layout.replace('-', '_')}_synsets.txt")
    return tuple(sorted((listed or b"").decode().split()))


IMAGE_ID = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)
WNID = re.compile(r"n\d{8}", re.IGNORECASE)
_N_VALIDATION_IMAGES = 50_000
_COLUMNS = ("imageid", "predictionstring")
_CSV_ROW = "an image's id, then a wnid and four coordinates for each box"


def read_csv(path: Path) -> dict[int, Annotation]:
    """By the number in the image's name. No value holds a separator, so any of them will do."""
    found: dict[int, Annotation] = {}
    for line_number, line in _wanted_columns(lines_of(path)):
        words = re.findall(r"[^\s,;|\"']+", line)
        ids = [word for word in words if IMAGE_ID.search(word)]
        if not ids and not found and not WNID.search(line):  # the header, or a title above it
            continue
        try:
            (image_id,) = ids
            annotation = _boxes([word for word in words if word != image_id])
        except ValueError:
            raise bad_line(path, line_number, line, _CSV_ROW) from None
        # Some tools write a row per box.
        earlier = found.get(key := image_number(image_id), annotation)
        found[key] = annotation._replace(
            labels=tuple(dict.fromkeys(earlier.labels + annotation.labels)),
            boxes=tuple(dict.fromkeys(earlier.boxes + annotation.boxes)),
        )
    if not found:
        raise ValueError(f"{path} has no rows with {_CSV_ROW}.")
    return found


def _wanted_columns(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Below a header that has more than Kaggle's two columns, the lines without the others."""
    separator, columns = "", list[int]()
    for line_number, line in lines:
        if columns:
            cells = next(csv.reader([line], delimiter=separator))
            line = " ".join(cell for place, cell in enumerate(cells) if place in columns)
        elif "predictionstring" in line.lower() and (found := re.search("[,;|\t]", line)):
            separator = found[0]
            names = [name.strip('" ').lower() for name in line.split(separator)]
            if any(names[2:]):
                columns = [place for place, name in enumerate(names) if name in _COLUMNS]
        yield line_number, line


def image_number(name: str) -> int:
    if found := IMAGE_ID.search(name):
        return int(found[1])
    raise ValueError(f"{name!r} is not the name of a validation image")


def _boxes(words: list[str]) -> Annotation:
    labels = words if all(map(WNID.fullmatch, words)) else words[::5]
    if not labels or not all(label.lower() in imagenet_classes() for label in labels):
        raise ValueError("no wnid of ImageNet-1k")
    boxes = []
    for start in range(0, len(words), 5) if labels is not words else ():
        x0, y0, x1, y1 = map(number, words[start + 1 : start + 5])
        if x1 < x0 or y1 < y0:
            raise ValueError("a box ends before it starts")
        boxes.append(Box(words[start].lower(), x0, y0, x1 + 1, y1 + 1))
    distinct = tuple(dict.fromkeys(label.lower() for label in labels))
    return Annotation(distinct, tuple(boxes))


def read_label_list(path: Path) -> dict[int, Annotation]:
    """Caffe's `val.txt`, whose indices are the model's."""
    wnids = list(imagenet_classes())

    def wnid(text: str) -> str:
        if not 0 <= whole_number(text) < len(wnids):
            raise ValueError("out of range")
        return wnids[whole_number(text)]

    rows = read_table(path, (image_number, wnid), "an image's name and a class from 0 to 999")
    return {key: Annotation((label,)) for key, (label,) in rows.items()}


def read_devkit(path: Path) -> dict[int, Annotation]:
    """One class per line, numbered in an order of its own that `meta.mat` translates."""
    from scipy.io import loadmat

    meta = find(path.parent, "meta.mat")
    if meta is None:
        raise ValueError(f"The numbers in {path} mean nothing without the devkit's meta.mat.")
    try:
        synsets = loadmat(meta, simplify_cells=True, variable_names=["synsets"])["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # scipy has many ways to fail on a damaged file
        raise ValueError(f"Cannot read {meta} ({error!r}). Unpack the devkit again.") from error
    found = {}
    for image, (line_number, line) in enumerate(lines_of(path), start=1):
        try:
            found[image] = Annotation((wnids[whole_number(line.strip('",;'))],))
        except (KeyError, ValueError):
            raise bad_line(path, line_number, line, "a class from 1 to 1000") from None
    if len(found) != _N_VALIDATION_IMAGES:
        raise ValueError(
            f"{path} has {len(found)} labels, not {_N_VALIDATION_IMAGES}. They go by their "
            "position, so keep the whole file even for a part of the images."
        )
    return found


_KAGGLE = "ILSVRC/Data/CLS-LOC/val"
_DEVKIT = "ILSVRC2012_validation_ground_truth.txt"
_TABLES = (
    *("LOC_val_solution.csv", "val.txt"),
    *(f"{place}/{_DEVKIT}" for place in ("ILSVRC2012_devkit_t12/data", "devkit/data", "data", "")),
)
_XML_FOLDERS = ("ILSVRC/Annotations/CLS-LOC/val", "Annotations/CLS-LOC/val")
_NOT_VALIDATION = ("train", "test", "ilsvrc2012_img_train", "ilsvrc2012_img_test")


def validation_folder(root: Path) -> Path | None:
    """Where Kaggle's layout keeps the images."""
    return find(root, _KAGGLE, _KAGGLE.partition("/")[2], "CLS-LOC/val", "ILSVRC2012_img_val")


def is_imagenet(paths: Sequence[Path], has_own_classes: bool) -> bool:
    """Whether most images are named as in the validation set, or lie in a class's folder."""

    def is_imagenets(path: Path) -> bool:
        # Photos that somebody has sorted into classes of their own keep their old names.
        return bool(_wnid_of(path) or (IMAGE_ID.search(path.name) and not has_own_classes))

    return 2 * sum(map(is_imagenets, paths)) > len(paths)


def guess_layout(root: Path, paths: Sequence[Path]) -> str:
    """Nothing in a part of ImageNet-A says what it is, except the folder's name and README."""
    present = {_wnid_of(path) for path in paths}
    readme = find(root, "README.txt")
    clues = [root.resolve().name, *paths[0].parts[len(root.parts) : -2]]
    if readme is not None:
        with readme.open(errors="replace") as file:
            clues += re.findall("imagenet-[ar](?![a-z])", file.read(4000).lower())[:1]
    for layout in MASKED_LAYOUTS:
        pattern = f"(?<![a-z])imagenet[-_ ]?{layout[-1]}(?![a-z])"
        if present == set(subset_wnids(layout)) or re.search(pattern, " ".join(clues).lower()):
            return layout
    return "imagenet"


def read_imagenet(
    layout: str, root: Path, folder: Path, paths: Sequence[Path], annotations: Path | None
) -> Dataset:
    classes = imagenet_classes()
    if layout in MASKED_LAYOUTS:
        classes = {w: DatasetClass(i, classes[w].name) for i, w in enumerate(subset_wnids(layout))}
    if stray := next((path for path in paths if (w := _wnid_of(path)) and w not in classes), None):
        raise ValueError(
            f"{stray} is of a class that {layout} does not have. If this is another data set, "
            "say which with --layout."
        )
    has_ids = annotations or any(IMAGE_ID.search(path.name) for path in paths)
    table, xml = _annotations(root, folder, annotations) if has_ids else ({}, {})
    samples, has_boxes = [], False
    for path in paths:
        key = image_number(path.name) if IMAGE_ID.search(path.name) else -1
        listed = table.get(key, Annotation())
        has_boxes |= key in xml or bool(listed.boxes)
        source = partial(_joined, _wnid_of(path), listed, xml.get(key))
        samples.append(Sample(name_below(folder, path), path, source))
    return Dataset(layout, root, samples, classes, has_boxes=has_boxes)


def _wnid_of(path: Path) -> str | None:
    """From the folder, or from the end of the name as in Hugging Face's archives."""
    for text in (path.parent.name, path.stem.rpartition("_")[2]):
        if WNID.fullmatch(text) and text.lower() in imagenet_classes():
            return text.lower()
    return None


def _annotations(
    root: Path, folder: Path, given: Path | None
) -> tuple[Mapping[int, Annotation], Mapping[int, Path]]:
    if given is not None:
        table, xml = ({}, _xml_by_image([given])) if given.is_dir() else (_read_table(given), {})
        if not table and not xml:
            raise ValueError(f"{given} holds no XML files named like ILSVRC2012_val_00000001.xml.")
        return table, xml
    # The root may be the images' own folder, so look where Kaggle's layout would have its top.
    above = folder.resolve().parents
    tops = [root, *(top for top in above[:4] if top == above[0] or validation_folder(top))]
    listed = next(filter(None, (find(top, *_TABLES) for top in tops)), None)
    official = next(filter(None, (find(top, *_XML_FOLDERS) for top in tops)), None)
    folders = [official] if official else _unpacked_anywhere(root)
    xml = _xml_by_image(folders) | _xml_by_image([root], recursive=False)
    return {} if listed is None else _read_table(listed), xml


def _unpacked_anywhere(root: Path) -> list[Path]:
    folders = (entry for entry in sorted(root.iterdir()) if entry.is_dir())
    return [folder for folder in folders if folder.name.lower() not in (*_NOT_VALIDATION, "ilsvrc")]


def _xml_by_image(folders: Sequence[Path], recursive: bool = True) -> dict[int, Path]:
    files = (path for folder in folders for path in xml_files_in(folder, recursive))
    return {image_number(path.name): path for path in files if IMAGE_ID.search(path.name)}


def _read_table(path: Path) -> Mapping[int, Annotation]:
    if path.name.lower() == _DEVKIT.lower():
        return read_devkit(path)
    return read_label_list(path) if path.name.lower() == "val.txt" else read_csv(path)


def _joined(wnid: str | None, listed: Annotation, xml: Path | None) -> Annotation:
    """XML is preferred, since it says which size its boxes are for."""
    annotation = listed if xml is None else read_xml(xml, first_pixel=0)
    labels = tuple(dict.fromkeys(filter(None, (wnid, *listed.labels, *annotation.labels))))
    if len(labels) > 1:
        raise ValueError(
            f"The image's folder, name and annotations disagree on its class: {labels}."
        )
    if labels and labels[0] not in imagenet_classes():
        raise ValueError(f"{xml} names the class {labels[0]!r}, which is no wnid of ImageNet-1k.")
    return annotation._replace(labels=labels)
