"""Class names: reading them from a file, and finding a class by one."""

import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name per line; or JSON, as a list or as a mapping between indices and names."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() != ".json":
            return tuple(line.strip() for line in text.splitlines() if line.strip())
        content = json.loads(text)
    except FileNotFoundError:
        raise ValueError(
            f"There is no file {path}. Class names go in one, a name a line."
        ) from None
    except UnicodeDecodeError:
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
