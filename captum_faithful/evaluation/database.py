"""This module defines the format of the results file, and opens it.

The file is an SQLite database. `docs/file-formats.md` describes its tables. The id of an image, a
method or a metric is its position in its table, counted from 1.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.maps import is_constant
from captum_common.warnings import RunWarning, warn

FILE_NAME = "results.sqlite"
FLOAT32 = "<f4"  # The file holds little-endian floats, whatever the machine.
_FORMAT_VERSION = 1
_APPLICATION_ID = 0x43614661  # These bytes spell "CaFa".
# A program that reads the file holds up the writer, which waits silently at first.
_SECONDS_BEFORE_WARNING = 3.0
_SECONDS_BEFORE_GIVING_UP = 600.0
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_FORMAT_VERSION};
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE runs (id INTEGER PRIMARY KEY, started TEXT NOT NULL, environment TEXT NOT NULL);
CREATE TABLE methods (id INTEGER PRIMARY KEY, label TEXT UNIQUE NOT NULL, statistics TEXT);
CREATE TABLE metrics (id INTEGER PRIMARY KEY, label TEXT UNIQUE NOT NULL, levels TEXT);
CREATE TABLE images (id INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL);
CREATE TABLE facts (
    image INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, label INTEGER, predicted INTEGER NOT NULL,
    target INTEGER NOT NULL, confidence REAL NOT NULL, boxes TEXT, thumbnail BLOB NOT NULL
);
CREATE TABLE maps (
    image INTEGER, method INTEGER, run INTEGER NOT NULL, seconds REAL NOT NULL,
    queries INTEGER NOT NULL, diagnostics TEXT NOT NULL, height INTEGER NOT NULL,
    width INTEGER NOT NULL, upsampling TEXT NOT NULL, content BLOB NOT NULL,
    PRIMARY KEY (image, method)
);
CREATE TABLE scores (
    image INTEGER, method INTEGER, metric INTEGER, value REAL, parts BLOB NOT NULL,
    PRIMARY KEY (image, method, metric)
) WITHOUT ROWID;
CREATE TABLE problems (
    image INTEGER NOT NULL, method INTEGER, metric INTEGER, kind TEXT NOT NULL,
    message TEXT NOT NULL
);
CREATE INDEX problems_by_image ON problems (image);
COMMIT;
"""


class NativeMap(NamedTuple):
    """A native map has the method's own resolution, such as 14x14 for a ViT.

    Attributes:
        values: The map in float32, (h, w), on the CPU.
        upsampling: How it is enlarged, which is "bilinear" or "bicubic".
    """

    values: Tensor
    upsampling: str

    def at_size(self, size: tuple[int, int]) -> Tensor:
        """Return the map at this height and width, as (1, 1, H, W)."""
        values = self.values[None, None]
        if values.shape[2:] == size:
            return values
        if is_constant(values):  # Interpolation would give it a texture of rounding errors.
            return values[..., :1, :1].repeat(1, 1, *size)
        return interpolate(values, size, mode=self.upsampling, align_corners=False)

    def pack(self) -> "StoredMap":
        """Return the map as the file holds it. Nothing is lost."""
        floats = self.values.contiguous().numpy().astype(FLOAT32, copy=False)
        # Row i holds byte i of every value. `StoredMap` says why.
        byte_planes = floats.view(np.uint8).reshape(-1, 4).T
        # Run-length coding is twice as fast as zlib's default, and its output is hardly larger.
        compressor = zlib.compressobj(strategy=zlib.Z_RLE)
        content = compressor.compress(byte_planes.tobytes()) + compressor.flush()
        height, width = floats.shape
        return StoredMap(height, width, self.upsampling, content)


class StoredMap(NamedTuple):
    """A stored map is a native map that has been compressed for the file.

    The content is a zlib stream of four planes: the lowest byte of every value, then the second
    byte of every value, and so on. Neighbours share their high bytes, so those compress well.
    """

    height: int
    width: int
    upsampling: str
    content: bytes

    def unpack(self) -> NativeMap:
        """Return the map that was packed."""
        byte_planes = np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(4, -1)
        bytes_by_value = np.stack(list(byte_planes), axis=1)
        floats = bytes_by_value.view(FLOAT32).astype(np.float32, copy=False)
        return NativeMap(torch.from_numpy(floats).view(self.height, self.width), self.upsampling)


@contextmanager
def connected(path: Path, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Open a results file, check its format, and turn SQLite's errors into helpful ones.

    Even a reader opens the file for writing if it may, because SQLite can then roll back a commit
    that was cut short when a run was killed. There is no write-ahead log, so between commits the
    results are in this one file.
    """
    if not create and not path.is_file():
        raise ValueError(f"There are no results at {path}. Run 'evaluate' with this --out first.")
    try:
        with closing(sqlite3.connect(path.absolute(), timeout=_SECONDS_BEFORE_GIVING_UP)) as db:
            db.execute("PRAGMA trusted_schema = OFF")
            is_empty = _read_value(db, "SELECT count(*) FROM sqlite_master") == 0
            if is_empty and not create:
                raise ValueError(f"{path} holds no results yet. Run 'evaluate' again.")
            if is_empty:
                db.executescript(_SCHEMA)
            _check_format(db, path)
            yield db
    except sqlite3.DatabaseError as error:
        raise _helpful_error(error, path) from error


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """Lock the file, and commit if the block raises no error. Warn if the lock is slow to come."""
    _set_timeout(db, _SECONDS_BEFORE_WARNING)
    with suppress(sqlite3.OperationalError):  # The file is busy. That is handled below.
        db.execute("BEGIN EXCLUSIVE")
    _set_timeout(db, _SECONDS_BEFORE_GIVING_UP)
    if not db.in_transaction:
        message = "Waiting for another program that has the results file open, such as a viewer."
        warn(RunWarning(message))
        db.execute("BEGIN EXCLUSIVE")
    with db:
        yield


def read_settings(db: sqlite3.Connection) -> dict[str, Any]:
    """Return the configuration of the results. It is empty until a run has begun."""
    rows = db.execute("SELECT key, value FROM settings")
    return {key: json.loads(value) for key, value in rows}


def read_ids(db: sqlite3.Connection, table: Literal["methods", "metrics"]) -> dict[str, int]:
    """Return the id of each label, in the order in which the labels were added."""
    return dict(db.execute(f"SELECT label, id FROM {table} ORDER BY id"))


def read_map(db: sqlite3.Connection, image_id: int, method_id: int) -> StoredMap | None:
    """Return a method's map of an image, or None if there is none."""
    query = "SELECT height, width, upsampling, content FROM maps WHERE image = ? AND method = ?"
    row = db.execute(query, (image_id, method_id)).fetchone()
    return None if row is None else StoredMap(*row)


def _read_value(db: sqlite3.Connection, query: str) -> int:
    return db.execute(query).fetchone()[0]


def _set_timeout(db: sqlite3.Connection, seconds: float) -> None:
    db.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    """Refuse a database that is another program's, is cut short, or has a later format."""
    if _read_value(db, "PRAGMA application_id") != _APPLICATION_ID:
        raise ValueError(f"{path} is another program's database. Choose another folder.")
    # SQLite does not notice a cut within the last page. It would read zeros there.
    size_query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    if _read_value(db, size_query) > path.stat().st_size:
        # `_helpful_error` takes the word "malformed" to mean a damaged file.
        raise sqlite3.DatabaseError("malformed: it was cut short")
    version = _read_value(db, "PRAGMA user_version")
    if version > _FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to "
            f"{_FORMAT_VERSION}. Upgrade captum-faithful."
        )


def _helpful_error(error: sqlite3.DatabaseError, path: Path) -> Exception:
    """Return an error that says what to do. Before Python 3.11, SQLite's errors have no codes."""
    text = str(error)
    if "malformed" in text or "not a database" in text:
        return ValueError(f"{path} is damaged, or no results file ({text}). It was left as it is.")
    if "full" in text:
        advice = "The disk is full. Free some space"
    elif "locked" in text:
        advice = "Close the other program that has it open"
    else:
        advice = "Check that the disk is not full, and that you may write there"
    return OSError(
        f"Cannot use {path} ({text}). {advice}, then run the same command again: every image "
        "that was committed is kept."
    )
