"""Finding a data set's files, whatever the letter case of their names."""

import os
from collections.abc import Iterable
from pathlib import Path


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
