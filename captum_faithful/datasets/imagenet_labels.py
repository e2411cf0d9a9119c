"""The files that label ImageNet's validation images: Kaggle's CSV, Caffe's list and the devkit."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .finding import find
from .imagenet_classes import imagenet_classes
from .samples import Annotation, Box
from .tables import bad_line, lines_of, number, read_table, whole_number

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
