"""Finding a data set's files, whatever the letter case of their names.

Annotation files of text, as people and spreadsheets save them.

The XML that VOC and ImageNet share. They differ in the number of the first pixel.
"""

import codecs
import csv
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from ..limits import MOST_TABLE_BYTES, MOST_XML_BYTES
from .samples import Annotation, Box


def find(folder: Path, *alternatives: str) -> Path | None:
    """The first of these paths below the folder that exists."""
    for alternative in alternatives:
        path: Path | None = folder
        for part in filter(None, alternative.split("/")):
            path = path and _entry(path, part)
        if path is not None:
            return path
    return None


def require(folder: Path, name: str) -> Path:
    if path := find(folder, name):
        return path
    raise ValueError(f"{folder} has no {name}, which this layout needs. Unpack the whole data set.")


def by_stem(paths: Iterable[Path]) -> dict[str, Path]:
    return {path.stem.lower(): path for path in paths}


def xml_files_in(folder: Path, recursive: bool = True) -> list[Path]:
    found = folder.glob("**/[!.]*" if recursive else "[!.]*")
    return sorted(path for path in found if path.suffix.lower() == ".xml")


def _entry(folder: Path, name: str) -> Path | None:
    try:
        if (folder / name).exists():
            return folder / name
        return next(
            (folder / n for n in sorted(os.listdir(folder)) if n.lower() == name.lower()), None
        )
    except OSError:  # not a folder, or somebody else's
        return None


def read_limited(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(
            f"{path} is over the limit of {limit // 10**6} MB for such an annotation. "
            "Check that it is the right file."
        )
    return content


def read_text(path: Path) -> str:
    try:
        text = read_limited(path, MOST_TABLE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.")
    return text


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """With their numbers. Blank rows are left out, also those that hold only separators."""
    for line_number, line in enumerate(re.split("\r\n|\r|\n", read_text(path)), start=1):
        if re.search(r"[^\s,;|\"\x1a]", line) and not line.lstrip().startswith("#"):
            yield line_number, line.strip()


def bad_line(path: Path, line_number: int, line: str, expected: str) -> ValueError:
    return ValueError(f"{path}, line {line_number}: expected {expected}, but found {line[:80]!r}.")


def number(text: str) -> float:
    """With a point or a comma before the decimals. 1,234 could be either, and is refused."""
    if not re.fullmatch(r"[+-]?\d+,\d{3}", text):
        text = text.replace(",", ".")
    if math.isfinite(value := float(text)):
        return value
    raise ValueError(f"{text!r} is not a finite number")


def whole_number(text: str) -> int:
    if found := re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", text):
        return int(found[1])
    raise ValueError(f"{text!r} is not a whole number")


def read_table(
    path: Path, columns: Sequence[Callable[[str], Any]], expected: str
) -> dict[Any, list[Any]]:
    """Each row's other values by its first. Leading lines without numbers are headings."""
    rows: dict[Any, list[Any]] = {}
    for line_number, line in lines_of(path):
        values = _converted(line, columns)
        if values is None:
            if rows or re.search(r"(?<![A-Za-z])\d", line):
                raise bad_line(path, line_number, line, expected)
        elif rows.setdefault(values[0], values[1:]) != values[1:]:
            raise ValueError(
                f"{path}, line {line_number}: {values[0]} has a second, different row."
            )
    if not rows:
        raise ValueError(f"{path} has no rows of {expected}.")
    return rows


def _converted(line: str, columns: Sequence[Callable[[str], Any]]) -> list[Any] | None:
    """By the first separator under which the line makes sense."""
    for fields in _splittings(line, len(columns)):
        try:
            return [convert(text.strip()) for convert, text in zip(columns, fields, strict=True)]
        except ValueError:
            continue
    return None


def _splittings(line: str, n_columns: int) -> Iterator[list[str]]:
    for separator in "\t;|,":
        if separator in line and len(line) < csv.field_size_limit():
            fields = next(csv.reader([line.rstrip(f"{separator} ")], delimiter=separator))
            yield fields
            if len(fields) == 1:  # a spreadsheet that took the whole line for one cell
                line = fields[0]
    yield [text.strip('"') for text in line.split(maxsplit=n_columns - 1)]


_FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}


def read_xml(path: Path, first_pixel: int) -> Annotation:
    """Objects marked as difficult are left out, as in official scoring."""
    content = read_limited(path, MOST_XML_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        root = fromstring(content)
        if _tag(root) != "annotation":
            raise ValueError(f"its root is <{_tag(root)}>, not <annotation>")
        # Direct children only: a person's <part> has a name and a box of its own.
        objects = [entry for entry in root if _tag(entry) == "object" and not _is_difficult(entry)]
        boxes = tuple(_box(entry, first_pixel) for entry in objects)
        width, height = (number(_text(_child(root, "size"), n) or "0") for n in ("width", "height"))
    except DefusedXmlException:
        raise ValueError(f"{path} defines XML entities, which are not read. Remove them.") from None
    except (LookupError, ParseError, ValueError) as error:
        raise ValueError(f"Cannot read the annotation {path}: {error}.") from None
    labels = tuple(dict.fromkeys(box.label for box in boxes))
    return Annotation(labels, boxes, (width, height) if min(width, height) > 0 else None)


def _box(entry: Element, first_pixel: int) -> Box:
    corners = _child(entry, "bndbox")
    texts = {tag: _text(corners, tag) for tag in ("xmin", "ymin", "xmax", "ymax")}
    texts["name"] = _text(entry, "name")
    if missing := [tag for tag, text in texts.items() if not text]:
        raise ValueError(f"an object has no <{missing[0]}>")
    label = texts.pop("name").lower()
    x0, y0, x1, y1 = (number(text) - first_pixel for text in texts.values())
    if x1 < x0 or y1 < y0:
        raise ValueError(f"the box of {label!r} ends before it starts")
    return Box(label, x0, y0, x1 + 1, y1 + 1)


def _is_difficult(entry: Element) -> bool:
    text = _text(entry, "difficult").lower()
    return _FLAGS[text] if text in _FLAGS else number(text) != 0


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _child(parent: Element | None, tag: str) -> Element | None:
    found = [] if parent is None else [child for child in parent if _tag(child) == tag]
    if len(found) > 1:
        raise ValueError(f"<{tag}> occurs twice in one place")
    return found[0] if found else None


def _text(parent: Element | None, tag: str) -> str:
    child = _child(parent, tag)
    return "" if child is None else (child.text or "").strip()
