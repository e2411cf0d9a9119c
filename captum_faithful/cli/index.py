"""The `explain` command names its output files so that different requests do not share a name.

A request is an image, the classes in `--target` and `--against`, and a model. The files of one
request start with the same stem, such as `cat` in `cat.mhe.npy`, and `index.csv` records which
request each stem belongs to. The same request gets the same stem again, and a different request
that also wants `cat` gets `cat-2`.
"""

import csv
import re
import shlex
import unicodedata
import zlib
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from filelock import SoftFileLock, Timeout

from captum_common.storage import check_replaceable

from ..reporting.exports import csv_cell, csv_mark, write_csv

_HEADER = ("files", "image", "target", "against", "model")
_LOCK_TIMEOUT_SECONDS = 30
# File systems allow names of 255 bytes. Ours have a stem and a method's label, each of about this
# length at most, and a suffix.
_MOST_NAME_BYTES = 100
# Windows forbids the punctuation and the control characters, and UTF-8 cannot hold surrogates.
_FORBIDDEN_CHARACTERS = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')
# These options identify the model in a request. The device is left out because it does not change
# the result, and the method because it is in each file's name already.
_MODEL_OPTIONS = (
    "model",
    "checkpoint",
    "prompt",
    "similar_to",
    "class_names",
    "transform",
    "size",
    "mean",
    "std",
    "pixel_range",
    "scores",
    "dtype",
    "statistics",
)

# A request is a row's image, target, against and model, as they are written in the file.
_Request = tuple[str, ...]


class Index:
    """An index hands out the stems in one output folder, and records them in its `index.csv`."""

    def __init__(self, arguments: Namespace) -> None:
        self._path = arguments.out / "index.csv"
        self._target = arguments.target or ""
        self._against = arguments.against or ""
        self._model = _describe_model(arguments)
        check_replaceable(self._path, csv_mark(_HEADER))

    def claim(
        self, images: Sequence[Path], preferred_stems: Sequence[str], weights_digest: str = ""
    ) -> list[str]:
        """Return a stem for each image, and record it.

        Args:
            images: The files to be explained.
            preferred_stems: One for each image. It is ignored if the same request already has a
                stem, and gets a number if a different request has taken it.
            weights_digest: A hash of the model's weights. The options alone do not identify them,
                since a checkpoint that is trained further keeps its path.
        """
        requests = [self._request(image, weights_digest) for image in images]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = self._path.with_name(".index.lock")
        try:
            # Another command may be writing into the same folder.
            with SoftFileLock(lock, timeout=_LOCK_TIMEOUT_SECONDS):
                stems = self._read()
                unclaimed = {
                    request: preferred
                    for request, preferred in zip(requests, preferred_stems, strict=True)
                    if request not in stems
                }
                new_stems = distinct_names(unclaimed.values(), taken_names=stems.values())
                stems.update(zip(unclaimed, new_stems, strict=True))
                self._write(stems)
        except Timeout:
            raise OSError(f"Another command holds {lock}. If none is running, delete it.") from None
        return [stems[request] for request in requests]

    def _request(self, image: Path, weights_digest: str) -> _Request:
        model = self._model
        if weights_digest:
            model += f" weights: {weights_digest}"
        cells = (str(image.resolve()), self._target, self._against, model)
        return tuple(csv_cell(cell) for cell in cells)

    def _read(self) -> dict[_Request, str]:
        """Return the stem of each request in the file."""
        if not self._path.is_file():
            return {}
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.reader(file) if row and row[0].startswith("./")]
        n_request_cells = len(_HEADER) - 1
        stems = {}
        for file_pattern, *cells in rows:
            # Older files have no column for the model. Their rows get an empty model, which
            # matches no new request, so their stems are never handed out again.
            if len(cells) < n_request_cells:
                cells.append("")
            request = tuple(cells[:n_request_cells])
            stems[request] = file_pattern.removeprefix("./").removesuffix(".*")
        return stems

    def _write(self, stems: Mapping[_Request, str]) -> None:
        rows = [(f"./{stem}.*", *request) for request, stem in stems.items()]
        write_csv(self._path, _HEADER, rows)


def safe_name(text: str) -> str:
    """Return the text as a part of a file name that every file system accepts.

    A long text is cut, and then ends in a checksum of the whole, so that two texts that begin alike
    keep different names.
    """
    name = _FORBIDDEN_CHARACTERS.sub("_", text).lstrip(".")
    if not name:
        return "_"
    encoded = name.encode()
    if len(encoded) <= _MOST_NAME_BYTES:
        return name
    checksum = f"-{zlib.crc32(encoded):08x}"
    beginning = encoded[: _MOST_NAME_BYTES - len(checksum)]
    return beginning.decode(errors="ignore") + checksum


def distinct_names(preferred_names: Iterable[str], taken_names: Iterable[str] = ()) -> list[str]:
    """Return safe names that differ from one another, and from those that are taken.

    Each is the preferred name if that is free, and otherwise has -2, -3 and so on appended.
    """
    taken = {_folded(name) for name in taken_names}
    names = []
    for preferred in preferred_names:
        name = safe_name(preferred)
        number = 1
        while _folded(name) in taken:
            number += 1
            name = f"{safe_name(preferred)}-{number}"
        names.append(name)
        taken.add(_folded(name))
    return names


def _folded(name: str) -> str:
    """Return the name without the differences that some file systems ignore.

    Those are the case of letters, and the way in which accents are encoded.
    """
    return unicodedata.normalize("NFC", name).casefold()


def _describe_model(arguments: Namespace) -> str:
    """Return the options that define the model as one text, such as "model: vit size: 64 64"."""
    words = []
    for option in _MODEL_OPTIONS:
        setting = getattr(arguments, option)
        if setting in (None, "auto"):
            continue
        words.append(option.replace("_", "-") + ":")
        values = setting if isinstance(setting, list | tuple) else [setting]
        for value in values:
            words.append(str(value.resolve() if isinstance(value, Path) else value))
    return shlex.join(words) if words else "the default"
