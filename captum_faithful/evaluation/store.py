"""The store is the one writer of a results file. It knows what is done, and commits each batch.

It refers to an image by its name, and to a method or a metric by its label, which is its name with
its options, such as "mhe:preset=paper".
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock, Timeout

from .batches import ImageFacts, ImageResult, ImageWork, Item, MapResult, MethodWork
from .database import FILE_NAME, FLOAT32, connected, read_ids, read_map, read_settings, transaction
from .scoring import MetricResult

# Real ids start at 1, so a query with this one finds nothing.
_NOT_STORED = 0

RunKind = Literal["evaluation", "inspection"]
# An identity holds digests of the code behind a method or a metric. `pooling` makes them.
Identity = dict[str, str]


@contextmanager
def open_store(out: Path, kind: RunKind) -> Iterator["Store"]:
    """Open the results in a folder for writing, and create them if there are none."""
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file.")
    out.mkdir(parents=True, exist_ok=True)
    with _sole_writer(out), connected(out / FILE_NAME, create=True) as db:
        # Reusing the journal file saves a third of each commit's time. It is removed at the end.
        db.execute("PRAGMA journal_mode = PERSIST")
        try:
            _reset_if_no_image_was_read(db)
            yield Store(db, kind)
        finally:
            db.rollback()
            db.execute("PRAGMA journal_mode = DELETE")


class Store:
    """A store reads and writes an open results file.

    Attributes:
        kind: Whether the file is for an evaluation or for an inspection.
        method_ids: The id of each method in the file, by its label.
        metric_ids: The id of each metric in the file, by its label.
    """

    def __init__(self, db: sqlite3.Connection, kind: RunKind) -> None:
        self._db = db
        self.kind = kind
        self._run_id: int | None = None
        self._cleared_labels: set[str] = set()
        self._read_ids()
        self._check_kind()

    def settings(self) -> dict[str, Any]:
        """Return the configuration of the results. It is empty until a run has begun."""
        return read_settings(self._db)

    def statistics_digests(self) -> dict[str, str | None]:
        """Return for each method the digest of the statistics file that it was given, if any."""
        rows = self._db.execute("SELECT label, statistics FROM methods")
        return {label: digest for label, digest in rows if label not in self._cleared_labels}

    def identities(self) -> dict[str, Identity | None]:
        """Return the identity of each method and metric that has results.

        An identity is None if the results come from a release that did not record identities.
        """
        recorded = self.settings().get("identities", {})
        labels = [*self.method_ids, *self.metric_ids]
        return {label: recorded.get(label) for label in labels if self.examples(label, limit=1)}

    def checksums(self) -> dict[str, int]:
        """Return the checksum of each image that has been read, by its name."""
        return dict(self._db.execute("SELECT name, checksum FROM images JOIN facts ON id = image"))

    def facts(self, name: str) -> ImageFacts | None:
        """Return an image's facts, or None if the model has not seen it."""
        query = f"SELECT {', '.join(ImageFacts._fields)} FROM facts WHERE image = ?"
        row = self._db.execute(query, (self._image_ids.get(name, _NOT_STORED),)).fetchone()
        if row is None:
            return None
        columns = dict(zip(ImageFacts._fields, row, strict=True))
        if columns["boxes"] is not None:
            columns["boxes"] = [tuple(box) for box in json.loads(columns["boxes"])]
        return ImageFacts(**columns)

    def score(self, name: str, method: str, metric: str) -> float:
        """Return a score that the file holds."""
        query = "SELECT value FROM scores WHERE image = ? AND method = ? AND metric = ?"
        ids = (self._image_ids[name], self.method_ids[method], self.metric_ids[metric])
        (value,) = self._db.execute(query, ids).fetchone()
        return np.nan if value is None else value  # SQLite stores NaN as NULL.

    def examples(self, label: str, limit: int) -> list[tuple[str, str]]:
        """Return (image name, method label) for up to `limit` stored results of a label.

        A method's results are its maps, and a metric's results are its scores.
        """
        if label in self.method_ids:
            table = "maps"
            condition = f"method = {self.method_ids[label]}"
        else:
            table = "scores"
            condition = f"metric = {self.metric_ids[label]}"
        query = (
            f"SELECT name, label FROM {table} JOIN images ON images.id = image "
            f"JOIN methods ON methods.id = method WHERE {condition} ORDER BY image LIMIT ?"
        )
        return self._db.execute(query, (limit,)).fetchall()

    def needs_prediction(self, name: str, retry: bool) -> bool:
        """Tell whether an image still needs a prediction.

        An image that has failed before is tried again only with `retry`.
        """
        image_id = self._image_ids[name]
        if self._db.execute("SELECT 1 FROM facts WHERE image = ?", (image_id,)).fetchone():
            return False
        return retry or not self._failures(image_id)

    def missing(
        self, name: str, methods: Sequence[str], metrics: Sequence[str], retry: bool
    ) -> dict[str, list[str]]:
        """Return the methods that have work left on an image, each with its missing metrics.

        A method whose list is empty lacks only its map. Work that has failed before counts as
        missing only with `retry`.
        """
        image_id = self._image_ids.get(name, _NOT_STORED)
        failures = set() if retry else self._failures(image_id)
        image_has_failed = (None, None) in failures
        if image_has_failed:
            return {}
        map_rows = self._db.execute("SELECT method FROM maps WHERE image = ?", (image_id,))
        methods_with_map = {method_id for (method_id,) in map_rows}
        scored = self._db.execute("SELECT method, metric FROM scores WHERE image = ?", (image_id,))
        scored_or_failed = failures.union(scored)

        missing = {}
        for method in methods:
            method_id = self.method_ids.get(method, _NOT_STORED)
            map_has_failed = (method_id, None) in failures
            if map_has_failed:
                continue
            missing_metrics = [
                metric
                for metric in metrics
                if (method_id, self.metric_ids.get(metric, _NOT_STORED)) not in scored_or_failed
            ]
            if missing_metrics or method_id not in methods_with_map:
                missing[method] = missing_metrics
        return missing

    def work_for(self, item: Item, missing: Mapping[str, Sequence[str]]) -> ImageWork:
        """Return what is `missing` for an image, with the stored maps and facts to build on."""
        image_id = self._image_ids[item.name]
        methods = {
            method: MethodWork(metrics, read_map(self._db, image_id, self.method_ids[method]))
            for method, metrics in missing.items()
        }
        return ImageWork(item, methods, self.facts(item.name))

    def clear(self, redone: Sequence[str], dropped: Sequence[str]) -> None:
        """Delete the results of some methods or metrics, and the labels of the dropped ones too.

        This is not committed until the run begins, so a command that is refused loses nothing.
        """
        for label in dict.fromkeys([*redone, *dropped]):
            self._clear_label(label, drop=label in dropped)
        self._cleared_labels = {*redone, *dropped}

    def forget_images(self, names: Iterable[str]) -> None:
        """Delete all the results of some images, so that they are evaluated again."""
        rows = [(self._image_ids[name],) for name in names]
        with transaction(self._db):
            for table in ("facts", "maps", "scores", "problems"):
                self._db.executemany(f"DELETE FROM {table} WHERE image = ?", rows)

    def begin(
        self,
        *,
        settings: Mapping[str, Any],
        environment: Mapping[str, Any],
        statistics_digests: Mapping[str, str | None],
        metrics: Iterable[str],
        images: Iterable[str],
    ) -> None:
        """Record a new run and all that it is to do, so that a report can tell what is missing.

        Args:
            settings: The configuration of the results.
            environment: The software and the hardware of this run.
            statistics_digests: The methods' labels, each with the digest of its statistics file.
            metrics: The metrics' labels.
            images: The images' names.
        """
        db = self._db
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        with transaction(db):
            db.executemany(
                "INSERT OR REPLACE INTO settings VALUES (?, ?)",
                [(key, json.dumps(value)) for key, value in settings.items()],
            )
            new_run = db.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?)", (started, json.dumps(environment))
            )
            db.executemany(
                "INSERT INTO methods VALUES (NULL, ?, ?) "
                "ON CONFLICT (label) DO UPDATE SET statistics = excluded.statistics",
                statistics_digests.items(),
            )
            db.executemany(
                "INSERT OR IGNORE INTO metrics VALUES (NULL, ?, NULL)",
                [(label,) for label in metrics],
            )
            db.executemany(
                "INSERT OR IGNORE INTO images VALUES (NULL, ?)", [(name,) for name in images]
            )
        self._run_id = new_run.lastrowid
        self._read_ids()

    def commit(self, batch: Iterable[ImageResult]) -> None:
        """Store a batch whole or not at all, so that a resumed run forms the same batches."""
        with transaction(self._db):
            for result in batch:
                image_id = self._image_ids[result.name]
                self._replace_problems(image_id, result)
                if result.facts is not None:
                    self._insert_facts(image_id, result.facts)
                for method, map_result in result.maps.items():
                    self._insert_map(image_id, method, map_result)
                for (method, metric), score in result.scores.items():
                    self._insert_score(image_id, method, metric, score)

    def test_result(self, key: str) -> str | None:
        """Return the JSON that an inspection's test has stored under this key, if there is any."""
        if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'tests'").fetchone():
            return None
        row = self._db.execute("SELECT result FROM tests WHERE key = ?", (key,)).fetchone()
        return None if row is None else row[0]

    def commit_test_result(self, key: str, result: str) -> None:
        """Store the result of a test. The table is made on first use, as an evaluation has none."""
        with transaction(self._db):
            self._db.execute("CREATE TABLE IF NOT EXISTS tests (key TEXT PRIMARY KEY, result TEXT)")
            self._db.execute("INSERT OR REPLACE INTO tests VALUES (?, ?)", (key, result))

    def _read_ids(self) -> None:
        self.method_ids = read_ids(self._db, "methods")
        self.metric_ids = read_ids(self._db, "metrics")
        self._image_ids: dict[str, int] = dict(self._db.execute("SELECT name, id FROM images"))

    def _check_kind(self) -> None:
        settings = self.settings()
        if not settings:
            return
        # A file from before release 0.3 does not state its kind, but an inspection has no metrics.
        stored_kind = settings.get("kind", "evaluation" if self.metric_ids else "inspection")
        if stored_kind != self.kind:
            raise ValueError(
                f"This folder holds an {stored_kind}. Give the {self.kind} another --out."
            )

    def _failures(self, image_id: int) -> set[tuple[int | None, int | None]]:
        """Return (method id, metric id) for each of an image's errors.

        The metric is None if the map failed, and both are None if the image itself failed.
        """
        query = "SELECT method, metric FROM problems WHERE image = ? AND kind = 'error'"
        return set(self._db.execute(query, (image_id,)))

    def _clear_label(self, label: str, drop: bool) -> None:
        if label in self.method_ids:
            label_id = self.method_ids[label]
            label_table = "methods"
            id_columns = {"scores": "method", "problems": "method", "maps": "method"}
        else:
            label_id = self.metric_ids[label]
            label_table = "metrics"
            id_columns = {"scores": "metric", "problems": "metric"}
        if drop:
            id_columns[label_table] = "id"
        for table, column in id_columns.items():
            self._db.execute(f"DELETE FROM {table} WHERE {column} = ?", (label_id,))
            if drop:
                self._close_gap(table, column, label_id)
        self._read_ids()

    def _close_gap(self, table: str, column: str, deleted_id: int) -> None:
        """Lower each id above a deleted one by 1, since the format has ids 1, 2, 3 without gaps."""
        # The ids pass through negative values, so that no two rows ever have the same key.
        self._db.execute(
            f"UPDATE {table} SET {column} = -({column} - 1) WHERE {column} > ?", (deleted_id,)
        )
        self._db.execute(f"UPDATE {table} SET {column} = -{column} WHERE {column} < 0")

    def _insert_facts(self, image_id: int, facts: ImageFacts) -> None:
        boxes = None if facts.boxes is None else json.dumps(facts.boxes)
        self._db.execute(
            "INSERT OR REPLACE INTO facts VALUES "
            "(:image, :checksum, :label, :predicted, :target, :confidence, :boxes, :thumbnail)",
            {**facts._asdict(), "image": image_id, "boxes": boxes},
        )

    def _insert_map(self, image_id: int, method: str, result: MapResult) -> None:
        ids = (image_id, self.method_ids[method], self._run_id)
        numbers = (result.seconds, result.queries, json.dumps(result.diagnostics))
        self._db.execute(
            "INSERT INTO maps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*ids, *numbers, *result.stored_map),
        )

    def _insert_score(self, image_id: int, method: str, metric: str, score: MetricResult) -> None:
        metric_id = self.metric_ids[metric]
        parts = np.asarray(score.parts, FLOAT32).tobytes()
        self._db.execute(
            "INSERT INTO scores VALUES (?, ?, ?, ?, ?)",
            (image_id, self.method_ids[method], metric_id, score.value, parts),
        )
        # The levels say what each of a score's parts stands for, such as a curve's x values. They
        # are the same for all of a metric's scores, so they are stored once.
        self._db.execute(
            "UPDATE metrics SET levels = ? WHERE id = ? AND levels IS NULL",
            (json.dumps(score.levels), metric_id),
        )

    def _replace_problems(self, image_id: int, result: ImageResult) -> None:
        """Delete the old problems of whatever was just attempted, and insert the new ones."""
        # Each pair is a method and a metric. (None, None) stands for reading the image itself.
        attempted: list[tuple[str | None, str | None]] = [(None, None)]
        attempted += [(method, None) for method in result.maps]
        attempted += result.scores.keys()
        attempted += [(problem.method, problem.metric) for problem in result.problems]
        for method, metric in attempted:
            self._db.execute(
                "DELETE FROM problems WHERE image = ? AND method IS ? AND metric IS ?",
                (image_id, *self._optional_ids(method, metric)),
            )
        for problem in result.problems:
            # A message may quote a file's name that is not valid UTF-8, which SQLite refuses.
            message = problem.message.encode(errors="backslashreplace").decode()
            ids = self._optional_ids(problem.method, problem.metric)
            self._db.execute(
                "INSERT INTO problems VALUES (?, ?, ?, ?, ?)",
                (image_id, *ids, problem.kind, message),
            )

    def _optional_ids(
        self, method: str | None, metric: str | None
    ) -> tuple[int | None, int | None]:
        method_id = None if method is None else self.method_ids[method]
        metric_id = None if metric is None else self.metric_ids[metric]
        return method_id, metric_id


@contextmanager
def _sole_writer(out: Path) -> Iterator[None]:
    """Hold the folder's lock. The operating system releases it even if the run is killed."""
    lock = FileLock(out / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(
            f"Another evaluation is writing to {out}. Wait for it, or choose another folder; "
            "--ray spreads one run over many workers."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _reset_if_no_image_was_read(db: sqlite3.Connection) -> None:
    """Empty a file that has no results, so that the next run is free to use other settings."""
    if db.execute("SELECT 1 FROM facts").fetchone():
        return
    with transaction(db):
        for table in ("settings", "runs", "methods", "metrics", "images", "problems"):
            db.execute(f"DELETE FROM {table}")
