"""This module finds a data set's files, and reads the XML format that VOC and ImageNet share.

The letter case of file names and of XML tags is ignored, since it varies between copies.
"""

import codecs
import os
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from ..limits import MOST_XML_BYTES
from ..tables import parse_number, read_bytes
from .samples import Annotation, Box, distinct

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def find(folder: Path, *alternatives: str) -> Path | None:
    """Return the first of these relative paths that exists below the folder, in any letter case."""
    for relative_path in alternatives:
        if path := _find_path(folder, relative_path):
            return path
    return None


def require(folder: Path, name: str) -> Path:
    """Find a path as `find` does, but raise an error if there is none."""
    if path := find(folder, name):
        return path
    raise ValueError(f"{folder} has no {name}, which this layout needs. Unpack the whole data set.")


def xml_files_in(folder: Path, recursive: bool = True) -> list[Path]:
    """Return a folder's XML files in a fixed order, without hidden ones."""
    paths = folder.glob("**/[!.]*" if recursive else "[!.]*")
    return sorted(path for path in paths if path.suffix.lower() == ".xml")


def read_xml(path: Path, first_pixel: int) -> Annotation:
    """Return one image's annotation, without the "difficult" objects, as in the official scoring.

    Args:
        path: The XML file.
        first_pixel: The coordinate of the top left pixel, which is 1 in VOC and 0 in ImageNet.
    """
    content = read_bytes(path, MOST_XML_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    try:
        return _parse_annotation(fromstring(content), first_pixel)
    except DefusedXmlException:
        raise ValueError(f"{path} defines XML entities, which are not read. Remove them.") from None
    except (LookupError, ParseError, ValueError) as error:
        raise ValueError(f"Cannot read the annotation {path}: {error}.") from None


def _find_path(folder: Path, relative_path: str) -> Path | None:
    names = [name for name in relative_path.split("/") if name]
    path = folder
    for name in names:
        entry = _find_entry(path, name)
        if entry is None:
            return None
        path = entry
    return path


def _find_entry(folder: Path, name: str) -> Path | None:
    """Return the folder's entry of exactly this name, or else one in another letter case."""
    try:
        if (folder / name).exists():
            return folder / name
        entry_names = sorted(os.listdir(folder))
    except OSError:  # It is not a folder, or we may not read it.
        return None
    for entry_name in entry_names:
        if entry_name.lower() == name.lower():
            return folder / entry_name
    return None


def _parse_annotation(root: Element, first_pixel: int) -> Annotation:
    if _tag(root) != "annotation":
        raise ValueError(f"its root is <{_tag(root)}>, not <annotation>")
    objects = [element for element in _children(root, "object") if not _is_difficult(element)]
    boxes = tuple(_parse_box(element, first_pixel) for element in objects)
    labels = distinct(box.label for box in boxes)
    return Annotation(labels, boxes, _parse_size(root))


def _parse_size(root: Element) -> tuple[float, float] | None:
    """Return the image's width and height, or None if they are missing or zero."""
    size = _child(root, "size")
    width = parse_number(_child_text(size, "width") or "0")
    height = parse_number(_child_text(size, "height") or "0")
    if width > 0 and height > 0:
        return width, height
    return None


def _parse_box(object_element: Element, first_pixel: int) -> Box:
    corners = _child(object_element, "bndbox")
    texts = {tag: _child_text(corners, tag) for tag in _CORNER_TAGS}
    texts["name"] = _child_text(object_element, "name")
    for tag, text in texts.items():
        if not text:
            raise ValueError(f"an object has no <{tag}>")

    label = texts["name"].lower()
    x0, y0, x1, y1 = (parse_number(texts[tag]) - first_pixel for tag in _CORNER_TAGS)
    if x1 < x0 or y1 < y0:
        raise ValueError(f"the box of {label!r} ends before it starts")
    # The file names the last pixel inside the box, and a Box ends at the first pixel outside it.
    return Box(label, x0, y0, x1 + 1, y1 + 1)


def _is_difficult(object_element: Element) -> bool:
    flag = _child_text(object_element, "difficult").lower()
    if flag in ("", "false"):
        return False
    return flag == "true" or parse_number(flag) != 0


def _tag(element: Element) -> str:
    """Return an element's tag in lower case, without the "{namespace}" before it."""
    return element.tag.rpartition("}")[2].lower()


def _children(parent: Element, tag: str) -> list[Element]:
    """Return direct children only, since a person's <part> has a name and a box of its own."""
    return [child for child in parent if _tag(child) == tag]


def _child(parent: Element | None, tag: str) -> Element | None:
    """Return the only child with this tag, or None if it or its parent is missing."""
    if parent is None:
        return None
    children = _children(parent, tag)
    if len(children) > 1:
        raise ValueError(f"<{tag}> occurs twice in one place")
    return children[0] if children else None


def _child_text(parent: Element | None, tag: str) -> str:
    """Return the text of the only child with this tag, or "" if there is none."""
    child = _child(parent, tag)
    if child is None or child.text is None:
        return ""
    return child.text.strip()
