"""`index.csv`: which of `explain`'s files are whose, so that no other image's replace them."""

import csv
from collections.abc import Sequence
from pathlib import Path

from captum_common.files import check_replaceable

from ..reporting.exports import as_written, write_csv
from .naming import distinct_names

_HEADER = ["files", "image", "target", "against"]


class Index:
    def __init__(self, out: Path, target: str | None, against: str | None) -> None:
        self._path, self._question = out / "index.csv", (target or "", against or "")
        self._stems: dict[tuple[str, ...], str] = {}
        check_replaceable(self._path, ",".join(_HEADER).encode())
        if self._path.is_file():
            with self._path.open(encoding="utf-8-sig", newline="") as file:
                rows = [row for row in csv.reader(file) if row and row[0].startswith("./")]
            self._stems = {tuple(key): pattern[2:-2] for pattern, *key in rows}

    def claim(self, images: Sequence[Path], wishes: Sequence[str]) -> list[str]:
        """Each image's stem: the one that it had, or its wish, or that with a number."""
        keys = [tuple(map(as_written, (str(path.resolve()), *self._question))) for path in images]
        new = {key: wish for key, wish in zip(keys, wishes, strict=True) if key not in self._stems}
        self._stems |= zip(new, distinct_names([*new.values()], self._stems.values()), strict=True)
        return [self._stems[key] for key in keys]

    def save(self) -> None:
        write_csv(self._path, _HEADER, ((f"./{stem}.*", *key) for key, stem in self._stems.items()))
