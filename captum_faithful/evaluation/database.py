"""The results file: its tables, its version, and what SQLite's errors mean for the user.

Maps as bytes: at the method's own resolution where it has one, in float32, compressed.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.maps import is_constant
from captum_common.warnings import RunWarning, warn


class NativeMap(NamedTuple):
    values: Tensor  # (h, w), float32
    upsampling: str  # "bilinear" or "bicubic"

    def at_size(self, size: tuple[int, int]) -> Tensor:
        """(1, 1, *size)."""
        values = self.values[None, None]
        if values.shape[2:] == size:
            return values
        if is_constant(values):  # interpolation would give it a texture of rounding errors
            return values[..., :1, :1].repeat(1, 1, *size)
        return interpolate(values, size, mode=self.upsampling, align_corners=False)


class StoredMap(NamedTuple):
    """The content is a zlib stream of four planes: every value's lowest byte, then its next..."""

    height: int
    width: int
    upsampling: str
    content: bytes

    def unpack(self) -> NativeMap:
        planes = np.frombuffer(zlib.decompress(self.content), np.uint8).reshape(4, -1)
        floats = np.stack(list(planes), axis=1).view("<f4").astype(np.float32, copy=False)
        return NativeMap(torch.from_numpy(floats).view(self.height, self.width), self.upsampling)


def pack(native: NativeMap) -> StoredMap:
    floats = native.values.contiguous().numpy().astype("<f4", copy=False)
    planes = floats.view(np.uint8).reshape(-1, 4).T.tobytes()
    packer = zlib.compressobj(strategy=zlib.Z_RLE)  # twice as fast, and hardly larger
    height, width = floats.shape
    return StoredMap(height, width, native.upsampling, packer.compress(planes) + packer.flush())


FILE_NAME = "results.sqlite"
VERSION = 1
_APPLICATION_ID = 0x43614661  # "CaFa"
_PATIENCE = 600  # seconds: a reader holds up the writer while it reads
_QUIET_WAIT = 3.0  # seconds
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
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


def results_file(out: Path) -> Path:
    return out if out.is_file() else out / FILE_NAME


@contextmanager
def connected(path: Path, create: bool = False) -> Iterator[sqlite3.Connection]:
    """With SQLite's own journal, so that between commits the results are this one file.

    A reader also opens it for writing if it may, since it then rolls back a commit that a kill
    cut short.
    """
    if not create and not path.is_file():
        raise ValueError(f"There are no results at {path}. Run 'evaluate' with this --out first.")
    try:
        with closing(sqlite3.connect(path.absolute(), _PATIENCE)) as connection:
            connection.execute("PRAGMA trusted_schema = OFF")
            _check_format(connection, path, create)
            yield connection
    except sqlite3.DatabaseError as error:
        raise _explained(error, path) from error


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Committed if the block ends well. A reader that holds it up is named."""
    connection.execute(f"PRAGMA busy_timeout = {_QUIET_WAIT * 1000:.0f}")
    with suppress(sqlite3.OperationalError):
        connection.execute("BEGIN EXCLUSIVE")
    connection.execute(f"PRAGMA busy_timeout = {_PATIENCE * 1000}")
    if not connection.in_transaction:
        warn(
            RunWarning(
                "Waiting for another program that has the results file open, such as a viewer."
            )
        )
        connection.execute("BEGIN EXCLUSIVE")
    with connection:
        yield connection


def _check_format(connection: sqlite3.Connection, path: Path, create: bool) -> None:
    if connection.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,):
        if not create:
            raise ValueError(f"{path} holds no results yet. Run 'evaluate' again.")
        connection.executescript(_SCHEMA)
    if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
        raise ValueError(f"{path} is another program's database. Choose another folder.")
    # SQLite misses a cut within the last page, and reads zeros there.
    sizes = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    if connection.execute(sizes).fetchone()[0] > path.stat().st_size:
        raise sqlite3.DatabaseError("malformed: it was cut short")
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade captum-faithful."
        )


def _explained(error: sqlite3.DatabaseError, path: Path) -> Exception:
    if "malformed" in str(error) or "not a database" in str(error):
        return ValueError(f"{path} is damaged, or no results file ({error}). It was left as it is.")
    advice = "Check that the disk is not full, and that you may write there"
    if "full" in str(error):
        advice = "The disk is full. Free some space"
    elif "locked" in str(error):
        advice = "Close the other program that has it open"
    return OSError(
        f"Cannot use {path} ({error}). {advice}, then run the same command again: every image "
        "that was committed is kept."
    )


def read_settings(connection: sqlite3.Connection) -> dict[str, Any]:
    rows = connection.execute("SELECT key, value FROM settings")
    return {key: json.loads(value) for key, value in rows}


def labels_in(connection: sqlite3.Connection, table: str) -> dict[str, int]:
    """The ids of the "methods" or the "metrics", in the order in which they were added."""
    return dict(connection.execute(f"SELECT label, id FROM {table} ORDER BY id"))


def read_map(connection: sqlite3.Connection, image: int, method: int) -> StoredMap | None:
    query = "SELECT height, width, upsampling, content FROM maps WHERE image = ? AND method = ?"
    row = connection.execute(query, (image, method)).fetchone()
    return row and StoredMap(*row)
