"""The XML that VOC and ImageNet share. They differ in the number of the first pixel."""

import codecs
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from ..limits import MOST_XML_BYTES
from .samples import Annotation, Box
from .tables import number, read_limited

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
