"""Class names: reading them from a file, and finding a class by one."""

import csv
import difflib
import json
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path

_MOST_HEADINGS = 5


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name per line, with or without its index; or JSON, as a list or a mapping."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:  # UTF-16 without a byte order mark
            raise UnicodeError
        if path.suffix.lower() != ".json":
            return _names_in([line.strip() for line in text.splitlines() if line.strip()], path)
        content = json.loads(text)
    except FileNotFoundError:
        raise ValueError(
            f"There is no file {path}. Class names go in one, a name a line."
        ) from None
    except UnicodeError:
        raise ValueError(f"The class names in {path} are not UTF-8. Save them as that.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"The class names in {path} are not valid JSON: {error}.") from None
    if isinstance(content, dict):
        by_name = all(isinstance(value, int) for value in content.values())
        by_index = {str(v) if by_name else k: k if by_name else v for k, v in content.items()}
        content = [by_index.get(str(index)) for index in range(len(content))]
        # ImageNet's own index gives [wnid, name].
        content = [name[-1] if isinstance(name, list) and name else name for name in content]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise ValueError(f"{path} must hold a list of names, or map the indices from 0 to names.")
    return tuple(content)


def _names_in(lines: Sequence[str], path: Path) -> tuple[str, ...]:
    """A table of indices and names, in either order and under any headings; or else the lines."""
    for separator in ",;\t|: ":
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        table = [cells for row in rows if (cells := [c for c in row if c.strip()])]
        for ordered in ([*table], [[row[-1], *row[:-1]] for row in table]):
            body = [*dropwhile(lambda row: not _is_numbered(row), ordered)]
            if len(body) < max(len(table) - _MOST_HEADINGS, 2) or not all(map(_is_numbered, body)):
                continue
            if separator != " " and len(body) < len(table) and len(table[-len(body) - 1]) > 2:
                raise ValueError(f"{path} has more columns than index and name. Remove the others.")
            glue = ", " if separator == "," else separator
            names = {int(index): glue.join(name).strip() for index, *name in body}
            whole = min(names) < 2 and max(names) - min(names) + 1 == len(names) == len(body)
            # With spaces, "1 euro" and "level 2" may well be the names themselves.
            distinct = len(set(names.values())) > len(names) / 2
            if whole and (separator != " " or distinct):
                return tuple(name for _, name in sorted(names.items()))
            if separator in ",;\t|":
                raise ValueError(f"The indices in {path} must run from 0 or 1, each once.")
    if sum(bool(re.match(r"[\d.]+\s*[,;\t|]", line)) for line in lines) > len(lines) / 2:
        raise ValueError(f"{path} looks like a table, but not every row is an index and a name.")
    return tuple(lines)


def _is_numbered(row: Sequence[str]) -> bool:
    return len(row) > 1 and row[0].strip().isdecimal()


def find_class(wanted: str, names: Sequence[str]) -> int:
    """The index for a class's number, its name, or one of the synonyms between its commas."""
    if re.fullmatch("[0-9]+", wanted) and wanted not in names:
        if int(wanted) >= len(names):
            raise ValueError(f"There is no class {wanted}: the model's are 0 to {len(names) - 1}.")
        return int(wanted)
    key = _plain(wanted)
    synonyms = [[_plain(part) for part in name.split(",")] for name in names]
    matches = [index for index, name in enumerate(names) if _plain(name) == key]
    matches = matches or [index for index, parts in enumerate(synonyms) if key in parts]
    if len(matches) == 1:
        return matches[0]
    word = re.compile(rf"\b{re.escape(key)}\b")
    similar = matches or [index for index, name in enumerate(names) if word.search(_plain(name))]
    similar = similar or [index for index, name in enumerate(names) if key in _plain(name)]
    if not similar:
        close = difflib.get_close_matches(key, [parts[0] for parts in synonyms])
        similar = [index for index, parts in enumerate(synonyms) if parts[0] in close]
    offers = "; ".join(f"{index} ({names[index]})" for index in similar[:5])
    raise ValueError(
        f"{len(matches) or 'No'} classes are named {wanted!r}. Pass a class's number"
        + (f", such as: {offers}." if offers else ".")
    )


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
