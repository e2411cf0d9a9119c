"""`index.csv`: which of `explain`'s files answer which question, so that none replaces another.

Names for output files that cannot collide, even where a file system ignores letter case.
"""

import csv
import re
import shlex
import unicodedata
import zlib
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from filelock import SoftFileLock, Timeout

from captum_common.storage import check_replaceable

from ..reporting.exports import as_written, write_csv

_LONGEST_BYTES = 100


def safe_name(text: str) -> str:
    """The text without what a file system forbids, and short enough to be added to."""
    cleaned = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", text).lstrip(".") or "_"
    if len(whole := cleaned.encode()) <= _LONGEST_BYTES:
        return cleaned
    return f"{whole[: _LONGEST_BYTES - 9].decode(errors='ignore')}-{zlib.crc32(whole):08x}"


def distinct_names(wishes: Sequence[str], others: Iterable[str] = ()) -> list[str]:
    """Each wish, or with -2, -3... after it if another has taken it."""
    taken = set(map(_folded, others))
    names = []
    for wish in map(safe_name, wishes):
        candidates = chain([wish], (f"{wish}-{number}" for number in count(2)))
        names.append(next(name for name in candidates if _folded(name) not in taken))
        taken.add(_folded(names[-1]))
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


_HEADER = ["files", "image", "target", "against", "model"]
_PATIENCE = 30  # seconds
# Those that change an answer. The device does not, and the method is in each file's name.
_MODEL_OPTIONS = (
    *("model", "checkpoint", "prompt", "similar_to", "class_names", "transform"),
    *("size", "mean", "std", "pixel_range", "scores", "dtype", "statistics"),
)


class Index:
    def __init__(self, arguments: Namespace) -> None:
        self._path = arguments.out / "index.csv"
        self._classes = (arguments.target or "", arguments.against or "")
        self._model = shlex.join(_model_words(arguments)) or "the default"
        check_replaceable(self._path, ",".join(_HEADER[:2]).encode())

    def claim(self, images: Sequence[Path], wishes: Sequence[str], weights: str = "") -> list[str]:
        """Record and return each image's stem: the one that it had, or a free one near its wish.

        `weights` is a digest, since a checkpoint that is trained further keeps its path.
        """
        question = *self._classes, f"{self._model} weights: {weights}" if weights else self._model
        keys = [tuple(map(as_written, (str(path.resolve()), *question))) for path in images]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = self._path.with_name(".index.lock")
        try:
            with SoftFileLock(lock, timeout=_PATIENCE):  # against another command in this folder
                stems = self._read()
                new = {k: wish for k, wish in zip(keys, wishes, strict=True) if k not in stems}
                stems |= zip(new, distinct_names([*new.values()], stems.values()), strict=True)
                rows = ((f"./{stem}.*", *key) for key, stem in stems.items())
                write_csv(self._path, _HEADER, rows)
        except Timeout:
            raise OSError(f"Another command holds {lock}. If none is running, delete it.") from None
        return [stems[key] for key in keys]

    def _read(self) -> dict[tuple[str, ...], str]:
        """Rows from before 0.3 name no model. They get an empty one, which no question has."""
        if not self._path.is_file():
            return {}
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file) if row and row[0].startswith("./")]
        return {(*key, "")[: len(_HEADER) - 1]: pattern[2:-2] for pattern, *key in rows}


def _model_words(arguments: Namespace) -> Iterator[str]:
    for option in _MODEL_OPTIONS:
        given = getattr(arguments, option)
        if given not in (None, "auto"):
            yield option.replace("_", "-") + ":"
            for value in given if isinstance(given, list | tuple) else [given]:
                yield str(value.resolve() if isinstance(value, Path) else value)
