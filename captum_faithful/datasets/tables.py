"""Annotation files of text, as people and spreadsheets save them."""

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..limits import MOST_TABLE_BYTES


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
