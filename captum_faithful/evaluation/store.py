"""The one writer of a results file. It knows what is left to do, and commits batch by batch."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock, Timeout

from .batches import ImageInfo, ImageResult, ImageWork, Item, Job
from .database import FILE_NAME, connected, labels_in, read_map, read_settings, transaction

_NEW = 0  # the id of whatever the file does not hold yet


@contextmanager
def writing(out: Path, kind: Literal["evaluation", "inspection"]) -> Iterator["Store"]:
    """The lock is the operating system's, so a killed run does not leave it held."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file.")
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"Another evaluation is writing to {out}. Wait for it, or choose another folder; "
            "--ray spreads one run over many workers."
        ) from None
    try:
        with connected(out / FILE_NAME, create=True) as connection:
            # Reusing the journal saves a third of each commit. It is removed again at the end.
            connection.execute("PRAGMA journal_mode = PERSIST")
            try:
                _forget_a_false_start(connection)
                yield Store(connection, kind)
            finally:
                connection.rollback()
                connection.execute("PRAGMA journal_mode = DELETE")
    finally:
        lock.release()


def _forget_a_false_start(db: sqlite3.Connection) -> None:
    """A run in which not one image could be read binds no later one."""
    if not db.execute("SELECT 1 FROM facts").fetchone():
        with transaction(db):
            for table in ("settings", "runs", "methods", "metrics", "images", "problems"):
                db.execute(f"DELETE FROM {table}")


class Store:
    def __init__(self, connection: sqlite3.Connection, kind: str) -> None:
        self._db = connection
        self._run, self._cleared = 0, set[str]()
        self._read_ids()
        self.kind = kind
        if settings := self.settings():
            # Files from before 0.3 do not say, but an inspection has no metrics.
            held = settings.get("kind", "evaluation" if self.metrics else "inspection")
            if held != kind:
                raise ValueError(f"This folder holds an {held}. Give the {kind} another --out.")

    def _read_ids(self) -> None:
        self.methods, self.metrics = (labels_in(self._db, name) for name in ("methods", "metrics"))
        self._images = dict(self._db.execute("SELECT name, id FROM images"))

    def settings(self) -> dict[str, Any]:
        return read_settings(self._db)

    def statistics(self) -> dict[str, str | None]:
        """For each method, the digest of the statistics file that it was given."""
        rows = self._db.execute("SELECT label, statistics FROM methods")
        return {label: digest for label, digest in rows if label not in self._cleared}

    def identities(self) -> dict[str, dict[str, str] | None]:
        """Return the identity of each method and metric that has results.

        It is None for the results of a release that did not record one.
        """
        known = self.settings().get("identities", {})
        return {
            label: known.get(label)
            for label in (*self.methods, *self.metrics)
            if self.examples(label, 1)
        }

    def examples(self, label: str, most: int) -> list[tuple[str, str]]:
        """Return images with a method's map or with a metric's score, each with the method."""
        table, column, number = (
            ("maps", "method", self.methods[label])
            if label in self.methods
            else ("scores", "metric", self.metrics[label])
        )
        query = (
            f"SELECT name, label FROM {table} JOIN images ON images.id = image "
            f"JOIN methods ON methods.id = method WHERE {column} = ? ORDER BY image LIMIT ?"
        )
        return self._db.execute(query, (number, most)).fetchall()

    def score(self, name: str, method: str, metric: str) -> float:
        query = "SELECT value FROM scores WHERE image = ? AND method = ? AND metric = ?"
        key = self._images[name], self.methods[method], self.metrics[metric]
        (value,) = self._db.execute(query, key).fetchone()
        return np.nan if value is None else value

    def lacks_maps(self, method: str, names: Iterable[str], retry: bool) -> bool:
        return any(self.missing(name, [method], [], retry) for name in names)

    def checksums(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT name, checksum FROM images JOIN facts ON id = image"))

    def begin(
        self,
        settings: Mapping[str, Any],
        environment: Mapping[str, Any],
        methods: Mapping[str, str | None],
        metrics: Iterable[str],
        images: Iterable[str],
    ) -> None:
        """Record what is wanted, so that a report can tell what is still missing."""
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        with transaction(self._db) as db:
            pairs = ((key, json.dumps(value)) for key, value in settings.items())
            db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", pairs)
            run = db.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?)", (started, json.dumps(environment))
            )
            upsert = "ON CONFLICT (label) DO UPDATE SET statistics = excluded.statistics"
            db.executemany(f"INSERT INTO methods VALUES (NULL, ?, ?) {upsert}", methods.items())
            db.executemany("INSERT OR IGNORE INTO metrics VALUES (NULL, ?, NULL)", zip(metrics))
            db.executemany("INSERT OR IGNORE INTO images VALUES (NULL, ?)", zip(images))
        self._run = run.lastrowid or 0
        self._read_ids()

    def missing(
        self, name: str, methods: Sequence[str], metrics: Sequence[str], retry: bool
    ) -> dict[str, list[str]]:
        """For each method with work left on this image, the metrics that it lacks."""
        image = (self._images.get(name, _NEW),)
        made = {
            row[0] for row in self._db.execute("SELECT method FROM maps WHERE image = ?", image)
        }
        settled = set(self._db.execute("SELECT method, metric FROM scores WHERE image = ?", image))
        if not retry:
            query = "SELECT method, metric FROM problems WHERE image = ? AND kind = 'error'"
            settled.update(self._db.execute(query, image))
        left = {}
        for method in methods:
            own = self.methods.get(method, _NEW)
            wanted = [m for m in metrics if (own, self.metrics.get(m, _NEW)) not in settled]
            if (wanted or own not in made) and not settled & {(None, None), (own, None)}:
                left[method] = wanted
        return left

    def task(self, item: Item, missing: Mapping[str, Sequence[str]]) -> ImageWork:
        image = self._images[item.name]
        jobs = [
            Job(method, metrics, read_map(self._db, image, self.methods[method]))
            for method, metrics in missing.items()
        ]
        return ImageWork(item, jobs, self.facts(item.name))

    def facts(self, name: str) -> ImageInfo | None:
        query = "SELECT * FROM facts WHERE image = ?"
        if row := self._db.execute(query, (self._images.get(name),)).fetchone():
            *first, boxes, thumbnail = row[1:]
            corners = boxes and [tuple(box) for box in json.loads(boxes)]
            return ImageInfo._make([*first, corners, thumbnail])
        return None

    def forget(self, names: Iterable[str]) -> None:
        images = [(self._images[name],) for name in names]
        with transaction(self._db) as db:
            for table in ("facts", "maps", "scores", "problems"):
                db.executemany(f"DELETE FROM {table} WHERE image = ?", images)

    def is_unseen(self, name: str, retry: bool) -> bool:
        query = "SELECT 1 FROM facts WHERE image = :id"
        failed = " UNION SELECT 1 FROM problems WHERE image = :id AND kind = 'error'"
        return not self._db.execute(
            query + failed * (not retry), {"id": self._images[name]}
        ).fetchone()

    def clear(self, redone: Sequence[str], dropped: Sequence[str]) -> None:
        """Of methods or metrics. `begin` commits it, so a command that is refused loses nothing."""
        for label in dict.fromkeys([*redone, *dropped]):
            kind = "method" if label in self.methods else "metric"
            own = (self.metrics | self.methods)[label]
            tables = dict.fromkeys(["scores", "problems", *["maps"] * (kind == "method")], kind)
            tables |= {f"{kind}s": "id"} if label in dropped else {}
            for table, key in tables.items():
                self._db.execute(f"DELETE FROM {table} WHERE {key} = ?", (own,))
                if label in dropped:  # ids are positions; negative on the way, lest two collide
                    self._db.execute(
                        f"UPDATE {table} SET {key} = 1 - {key} WHERE {key} > ?", (own,)
                    )
                    self._db.execute(f"UPDATE {table} SET {key} = -{key} WHERE {key} < 0")
            self._read_ids()
        self._cleared = {*redone, *dropped}

    def commit(self, batch: Iterable[ImageResult]) -> None:
        """All or nothing, so that a resumed run has the batches of an unbroken one."""
        with transaction(self._db):
            for done in batch:
                self._insert(done)

    def _insert(self, done: ImageResult) -> None:
        db, image = self._db, self._images[done.name]
        self._replace_problems(image, done)
        if info := done.info:
            boxes = None if info.boxes is None else json.dumps(info.boxes)
            row = (image, *info[:5], boxes, info.thumbnail)
            db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        for method, made in done.maps.items():
            cost = (self._run, made.seconds, made.queries, json.dumps(made.diagnostics))
            values = (image, self.methods[method], *cost, *made.stored)
            db.execute("INSERT INTO maps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        for (method, metric), score in done.scores.items():
            key = (image, self.methods[method], self.metrics[metric])
            parts = np.asarray(score.parts, "<f4").tobytes()
            db.execute("INSERT INTO scores VALUES (?, ?, ?, ?, ?)", (*key, score.value, parts))
            query = "UPDATE metrics SET levels = ? WHERE id = ? AND levels IS NULL"
            db.execute(query, (json.dumps(score.levels), key[2]))

    def _replace_problems(self, image: int, done: ImageResult) -> None:
        """What was tried again loses its old problems."""
        tried: list[tuple[str | None, str | None]] = [(None, None), *done.scores]
        tried += [(method, None) for method in done.maps]
        tried += [problem[:2] for problem in done.problems]

        def key(method: str | None, metric: str | None) -> tuple[int, int | None, int | None]:
            return image, self.methods.get(method or ""), self.metrics.get(metric or "")

        query = "DELETE FROM problems WHERE image = ? AND method IS ? AND metric IS ?"
        self._db.executemany(query, (key(*pair) for pair in tried))
        for method, metric, kind, message in done.problems:
            text = message.encode(errors="backslashreplace").decode()
            row = (*key(method, metric), kind, text)
            self._db.execute("INSERT INTO problems VALUES (?, ?, ?, ?, ?)", row)
