"""This module reads tables of text: a data set's annotations, and a model's class names.

People and spreadsheets save such files with any separator, with titles, and with empty cells.
`splittings` cuts the lines into cells once for each possible separator, and its caller takes the
first result that has the expected columns.
"""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from .limits import MOST_TABLE_BYTES

# A parser turns the text of a cell into its value, or raises a ValueError.
CellParser = Callable[[str], Any]

# The comma is tried last, since it also occurs within cells, as in "tabby, tabby cat" or "0,5".
_SEPARATORS = "\t;|,"

# Class names also come as "0: cat" or "0 cat".
_CLASS_NAME_SEPARATORS = _SEPARATORS + ": "

# A table of class names may have this many rows of titles and headings above it.
_MOST_HEADINGS = 5

# An error message quotes this many characters of a line.
_MOST_CHARACTERS_QUOTED = 80

# This matches anything but white space, separators, quotes and the end-of-file mark of DOS.
_CONTENT = re.compile(r"[^\s,;|\"\x1a]")

# This matches the # that starts a comment, but not a spreadsheet's error value such as #N/A.
_COMMENT = re.compile(r"#(?!N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")

# This matches a number, but not the digit in a column's name such as "x1".
_NUMBER = re.compile(r"(?<![A-Za-z])\d")

# This matches the start of a row such as "3,cat" or "3.0; cat".
_NUMBER_AND_SEPARATOR = re.compile(r"[\d.]+\s*[,;\t|]")


class Line(NamedTuple):
    """A line of a file knows its number, counted from 1, for the sake of error messages."""

    number: int
    text: str


class Splitting(NamedTuple):
    """A splitting holds the rows of cells that one separator makes of some lines."""

    separator: str
    rows: list[list[str]]


def splittings(lines: Sequence[str], separators: str = _SEPARATORS) -> Iterator[Splitting]:
    """Yield the lines cut into cells, once for each of the separators that occurs in them."""
    for separator in separators:
        if any(separator in line for line in lines):
            with suppress(csv.Error):  # The module csv refuses a cell of over 128 kB.
                yield Splitting(separator, split_cells(lines, separator))


def split_cells(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Return the cells of each line. A separator within double quotes is part of its cell."""
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=separator != " "))


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of an annotation file, unless it has more than `limit` bytes."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(
            f"{path} is over the limit of {limit // 10**6} MB for such an annotation. "
            "Check that it is the right file."
        )
    return content


def read_text(path: Path) -> str:
    """Return the text of an annotation file, which must be in UTF-8."""
    try:
        return _decode(read_bytes(path, MOST_TABLE_BYTES))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from None


def read_lines(path: Path) -> Iterator[Line]:
    """Yield a file's lines. Comments, blank lines and lines of only separators are skipped."""
    for number, text in enumerate(re.split("\r\n|\r|\n", read_text(path)), start=1):
        text = text.strip()
        if _CONTENT.search(text) and not _COMMENT.match(text):
            yield Line(number, text)


def read_table(path: Path, parsers: Sequence[CellParser], expected: str) -> dict[Any, list[Any]]:
    """Return a mapping from the first value of each row to the row's other values.

    Lines at the top that hold no number are headings, and are skipped.

    Args:
        path: The file.
        parsers: The parser of each column.
        expected: What a row holds, in words, for error messages.
    """
    table: dict[Any, list[Any]] = {}
    for line in read_lines(path):
        row = _parse_row(line.text, parsers)
        if row is None:
            is_heading = not table and not _NUMBER.search(line.text)
            if is_heading:
                continue
            raise bad_line_error(path, line, expected)
        key, *values = row
        if key in table and table[key] != values:
            raise ValueError(f"{path}, line {line.number}: {key} has a second, different row.")
        table[key] = values
    if not table:
        raise ValueError(f"{path} has no rows of {expected}.")
    return table


def bad_line_error(path: Path, line: Line, expected: str) -> ValueError:
    """Return the error for a line that does not hold what was expected."""
    excerpt = line.text[:_MOST_CHARACTERS_QUOTED]
    return ValueError(f"{path}, line {line.number}: expected {expected}, but found {excerpt!r}.")


def parse_number(text: str) -> float:
    """Return a finite number, which may have a point or a comma before its decimals.

    A number such as "1,234" is refused, since its comma could also mark the thousands.
    """
    is_ambiguous = re.fullmatch(r"[+-]?\d+,\d{3}", text)
    if not is_ambiguous:
        text = text.replace(",", ".")
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a finite number")
    return value


def parse_whole_number(text: str) -> int:
    """Return a whole number, which a spreadsheet may have written as "3.0" or "3,00"."""
    match = re.fullmatch(r"(?P<integer>[+-]?\d+)([.,]0{1,2})?", text)
    if match is None:
        raise ValueError(f"{text!r} is not a whole number")
    return int(match["integer"])


def read_class_names(path: Path) -> tuple[str, ...]:
    """Return the class names in a file, in the order of their indices.

    A text file has one name a line, with or without its index. A JSON file holds a list of names,
    or a mapping between indices and names.
    """
    try:
        text = _decode(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"There is no file {path}. Class names go in one, a name a line."
        ) from None
    except UnicodeError:
        raise ValueError(f"The class names in {path} are not UTF-8. Save them as that.") from None
    if path.suffix.lower() == ".json":
        return _names_in_json(text, path)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return _names_in_lines(lines, path)


def _decode(content: bytes) -> str:
    """Return UTF-8 as text, or raise a UnicodeError."""
    text = content.decode("utf-8-sig")
    if "\0" in text:  # UTF-16 without a byte order mark can decode as UTF-8 full of NULs.
        raise UnicodeError
    return text


def _parse_row(line: str, parsers: Sequence[CellParser]) -> list[Any] | None:
    """Return a line's values under the first splitting that suits the parsers, if any does."""
    for cells in _possible_cells(line, len(parsers), _SEPARATORS):
        with suppress(ValueError):
            return [parse(cell.strip()) for parse, cell in zip(parsers, cells, strict=True)]
    return None


def _possible_cells(line: str, n_columns: int, separators: str) -> Iterator[list[str]]:
    """Yield the line's cells as each separator splits it, and finally as white space splits it."""
    for separator, (cells,) in splittings([line], separators):
        while cells and not cells[-1].strip():
            cells.pop()
        if len(cells) == 1:
            # A spreadsheet took the whole line for one cell, so the columns are within that cell.
            _, _, untried_separators = separators.partition(separator)
            yield from _possible_cells(cells[0], n_columns, untried_separators)
            return
        yield cells
    yield [cell.strip('"') for cell in line.split(maxsplit=n_columns - 1)]


def _names_in_json(text: str, path: Path) -> tuple[str, ...]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"The class names in {path} are not valid JSON: {error}.") from None
    names = _names_in_mapping(content) if isinstance(content, dict) else content
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{path} must hold a list of names, or map the indices from 0 to names.")
    return tuple(names)


def _names_in_mapping(mapping: dict[str, Any]) -> list[Any]:
    """Return the names in {index: name} or {name: index}, with None where an index is missing."""
    n_classes = len(mapping)
    has_names_as_keys = all(isinstance(value, int) for value in mapping.values())
    if has_names_as_keys:
        mapping = {str(index): name for name, index in mapping.items()}
    names = []
    for index in range(n_classes):
        name = mapping.get(str(index))
        if isinstance(name, list) and name:  # The usual file for ImageNet has [id, name].
            name = name[-1]
        names.append(name)
    return names


def _names_in_lines(lines: Sequence[str], path: Path) -> tuple[str, ...]:
    """Return the class names from a table of indices and names, or else each line as one name."""
    for separator, rows in splittings(lines, _CLASS_NAME_SEPARATORS):
        rows = _without_empty_cells(rows)
        # The index may be the first column or the last.
        last_column_first = [[row[-1], *row[:-1]] for row in rows]
        for table in (rows, last_column_first):
            if names := _names_in_table(table, separator, path):
                return names
    n_numbered_lines = sum(1 for line in lines if _NUMBER_AND_SEPARATOR.match(line))
    if n_numbered_lines > len(lines) / 2:
        raise ValueError(f"{path} looks like a table, but not every row is an index and a name.")
    return tuple(lines)


def _without_empty_cells(rows: list[list[str]]) -> list[list[str]]:
    filled_rows = [[cell for cell in row if cell.strip()] for row in rows]
    return [row for row in filled_rows if row]


def _names_in_table(rows: list[list[str]], separator: str, path: Path) -> tuple[str, ...] | None:
    """Return the names if the rows below the headings start with an index, or else None."""
    body = list(dropwhile(lambda row: not _starts_with_index(row), rows))
    headings = rows[: len(rows) - len(body)]
    if len(body) < 2 or len(headings) > _MOST_HEADINGS:
        return None
    if not all(_starts_with_index(row) for row in body):
        return None
    if separator != " " and headings and len(headings[-1]) > 2:
        raise ValueError(f"{path} has more columns than index and name. Remove the others.")

    # A name that contains the separator was cut into several cells, which are joined again.
    joiner = ", " if separator == "," else separator
    name_by_index = {int(index): joiner.join(cells).strip() for index, *cells in body}
    indices = sorted(int(row[0]) for row in body)
    if not _count_from_zero_or_one(indices):
        if separator in _SEPARATORS:
            raise ValueError(f"The indices in {path} must run from 0 or 1, each once.")
        return None  # Colons and spaces are too common in names to show that this is a table.

    names = tuple(name_by_index[index] for index in indices)
    # In lines such as "1 euro" and "2 euro", the number is a part of the name.
    are_mostly_repeats = len(set(names)) <= len(names) / 2
    if separator == " " and are_mostly_repeats:
        return None
    return names


def _starts_with_index(row: Sequence[str]) -> bool:
    return len(row) > 1 and row[0].strip().isdecimal()


def _count_from_zero_or_one(indices: list[int]) -> bool:
    first = indices[0]
    return first in (0, 1) and indices == list(range(first, first + len(indices)))
