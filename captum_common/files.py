"""The one way to write a user's file: whole or not at all, and never over one of another kind."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_HEAD = 1 << 16  # bytes


def write_atomically(path: Path, content: bytes, mark: bytes = b"") -> None:
    with replacing(path, mark) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, mark: bytes, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the path's place when the block has ended well."""
    check_replaceable(path, mark)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    as_text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    try:
        with partial.open("x", **as_text) if text else partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def check_replaceable(path: Path, mark: bytes) -> None:
    """`mark` is what every file of this kind has near its start."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD)
        if head and mark not in head:
            raise ValueError(
                f"{path} is a file of another kind than the one to be written, and is left as it "
                "is. Move it, or choose another name."
            )
