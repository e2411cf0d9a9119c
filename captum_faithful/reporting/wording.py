"""This module words the counts, the names and the paths that the pages show."""

import re
from collections.abc import Mapping
from typing import Any

# An absolute path starts at a slash that follows no word, or at a drive's letter.
_PATH_START = r"(?<![\w./\\<~*)\]])(?:/|[A-Za-z]:[/\\]+)"
# These match the folders of such a path. In a message, a space is taken to end the path.
_FOLDERS_IN_NAME = re.compile(_PATH_START + r"(?:[^/\\:,=]+[/\\]+)+")
_FOLDERS_IN_MESSAGE = re.compile(_PATH_START + r"(?:[^/\\:,'\"\s]+[/\\]+)+")


def counted(n: int, noun: str, plural: str | None = None) -> str:
    """Return a text such as "1 image", "1,200 images" or "2 classes"."""
    if n == 1:
        return f"1 {noun}"
    return f"{n:,} {plural or _regular_plural(noun)}"


def isolated(name: object) -> str:
    """Return a name that cannot reorder the text around it, for places that allow no `<bdi>`."""
    return f"\N{FIRST STRONG ISOLATE}{name}\N{POP DIRECTIONAL ISOLATE}"


def dataset_name(settings: Mapping[str, Any]) -> str:
    """Return the name of the data set's folder, which says more than its layout does."""
    folder_name = re.split(r"[/\\]", settings["root"])[-1]
    return folder_name or settings["layout"]


def name_without_folders(name: str) -> str:
    """Return a model's or a method's name, with each absolute path cut to its file's name."""
    return _FOLDERS_IN_NAME.sub("", name)


def message_without_folders(message: str, settings: Mapping[str, Any]) -> str:
    """Return a message without absolute paths, which a page should not pass on to its readers.

    A path within the data set starts at the data set's name, and any other is cut to its file's.
    """
    root = settings["root"]
    is_top_of_disk = root.endswith(("/", "\\"))
    if not is_top_of_disk:
        message = message.replace(root, dataset_name(settings))
    return _FOLDERS_IN_MESSAGE.sub("", message)


def _regular_plural(noun: str) -> str:
    if noun.endswith(("s", "x", "ch", "sh")):
        return f"{noun}es"
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return f"{noun}s"
