"""This module reads a results file, also while a run is still adding to it.

The file counts its images, methods and metrics from 1. The arrays here count them from 0.
"""

import json
import os
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from ..methods.table import find_name
from ..names import import_extra, make_label, split_label
from .database import FILE_NAME, FLOAT32, connected, read_ids, read_map, read_settings

# A large run has millions of scores, which would take much memory as Python tuples.
_ROWS_PER_FETCH = 10_000


class Failure(NamedTuple):
    """A failure records an image, a map or a score that could not be made.

    Attributes:
        image: The image's name.
        method: The method's label, or None if the image itself failed.
        metric: The metric's label, or None if the image or the map failed.
        message: The cause.
    """

    image: str
    method: str | None
    metric: str | None
    message: str


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """`evaluate` and `read_results` return this. Every array has one entry per image.

    Attributes:
        path: The SQLite file.
        settings: The configuration: the model, the data set, the target, the seed and more.
        images: The images' names, in the order of the seeded sample.
        methods: The methods' labels, each with its options in alphabetical order.
        metrics: The metrics' labels, written in the same way.
        failures: Every image, map and score that failed, with its cause.
        confidences: The model's confidence in the class that was explained. It is NaN for an image
            that has failed or is still to do.
        targets: The classes that were explained, or -1.
        predictions: The classes that were predicted, or -1.
        labels: The true classes as the model numbers them, or -1.
    """

    path: Path
    settings: Mapping[str, Any]
    images: Sequence[str]
    methods: Sequence[str]
    metrics: Sequence[str]
    failures: Sequence[Failure]
    confidences: np.ndarray
    targets: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray
    # Both are (methods, metrics, images). The second tells a score of NaN from a missing one.
    _values: np.ndarray
    _scored: np.ndarray

    def scores(self, method: str, metric: str) -> np.ndarray:
        """Return each image's score. It is NaN if it is undefined, has failed or is still to do."""
        method_index = find_label(method, self.methods)
        metric_index = find_label(metric, self.metrics)
        return self._values[method_index, metric_index].copy()

    def parts(self, method: str, metric: str) -> tuple[list[Any], np.ndarray]:
        """Return the numbers that a score is computed from, such as the points of a curve.

        Returns:
            A label for each number, and the numbers, (images, labels). For a deletion curve, the
            labels are the shares of pixels removed, and the numbers are the confidences.
        """
        method_index = find_label(method, self.methods)
        metric_index = find_label(metric, self.metrics)
        is_scored = self._scored[method_index, metric_index]
        with connected(self.path) as db:
            levels = _read_levels(db, metric_id=metric_index + 1)
            parts = np.full((len(self.images), len(levels)), np.nan, np.float32)
            if not levels:
                return levels, parts
            query = "SELECT image - 1, parts FROM scores WHERE method = ? AND metric = ?"
            for image_index, content in db.execute(query, (method_index + 1, metric_index + 1)):
                # A run may have added scores since these results were read.
                if image_index < len(self.images) and is_scored[image_index]:
                    parts[image_index] = np.frombuffer(content, FLOAT32)
        return levels, parts

    def diagnostics(self, method: str) -> dict[str, np.ndarray]:
        """Return each map's "seconds" and "queries", and any numbers that the method reports."""
        method_id = find_label(method, self.methods) + 1
        n_images = len(self.images)
        columns = {"seconds": np.full(n_images, np.nan), "queries": np.full(n_images, np.nan)}
        query = (
            "SELECT image - 1, seconds, queries, diagnostics FROM maps "
            "WHERE method = ? AND image <= ?"
        )
        with connected(self.path) as db:
            for image_index, seconds, queries, reported in db.execute(query, (method_id, n_images)):
                numbers = {"seconds": seconds, "queries": queries, **json.loads(reported)}
                for name, number in numbers.items():
                    if name not in columns:
                        columns[name] = np.full(n_images, np.nan)
                    columns[name][image_index] = number
        return columns

    def map(self, method: str, image: str) -> Tensor:
        """Return a map as it was scored: (H, W), at the size of the model's input."""
        if image not in self.images:
            raise ValueError(f"The results have no image {image!r}. Their names are in .images.")
        image_id = self.images.index(image) + 1
        method_id = find_label(method, self.methods) + 1
        with connected(self.path) as db:
            stored_map = read_map(db, image_id, method_id)
        if stored_map is None:
            raise ValueError(f"{method} has no map of {image}: it failed, or is still to do.")
        height, width = self.settings["preprocessing"]["size"]
        return stored_map.unpack().at_size((height, width))[0, 0]

    def to_pandas(self) -> Any:
        """Return a `DataFrame` that has a row for each image and method.

        Its columns are the image's classes, the cost of the map, and each metric's score.

        Examples:
            >>> results.to_pandas().groupby("method")["relevance_gain"].mean()
        """
        pandas = import_extra("pandas")
        frames = []
        for method, scores in zip(self.methods, self._values, strict=True):
            diagnostics = self.diagnostics(method)
            columns = {
                "image": self.images,
                "method": method,
                "target": self.targets,
                "prediction": self.predictions,
                "label": self.labels,
                "confidence": self.confidences,
                "seconds": diagnostics["seconds"],
                "queries": diagnostics["queries"],
            }
            columns.update(zip(self.metrics, scores, strict=True))
            frames.append(pandas.DataFrame(columns))
        return pandas.concat(frames, ignore_index=True)

    def __repr__(self) -> str:
        return (
            f"Results({len(self.images)} images, methods={list(self.methods)}, "
            f"metrics={list(self.metrics)}, {len(self.failures)} failures)"
        )


def read_results(out: str | os.PathLike[str]) -> Results:
    """Open what `evaluate` wrote, given its folder or the file itself."""
    path = Path(out).absolute()
    if not path.is_file():
        path /= FILE_NAME
    with connected(path) as db:
        db.execute("BEGIN")  # All the queries see one snapshot, even if a run is writing.
        settings = read_settings(db)
        if not settings:
            raise ValueError(f"{path} holds no results yet. Run 'evaluate' again.")
        images = [name for (name,) in db.execute("SELECT name FROM images ORDER BY id")]
        methods = list(read_ids(db, "methods"))
        metrics = list(read_ids(db, "metrics"))
        values, is_scored = _read_scores(db, shape=(len(methods), len(metrics), len(images)))
        return Results(
            path=path,
            settings=settings,
            images=images,
            methods=methods,
            metrics=metrics,
            failures=[Failure(*row) for row in read_problems(db, "error")],
            confidences=_read_fact(db, "confidence", len(images), missing=np.nan),
            targets=_read_fact(db, "target", len(images), missing=-1),
            predictions=_read_fact(db, "predicted", len(images), missing=-1),
            labels=_read_fact(db, "label", len(images), missing=-1),
            _values=values,
            _scored=is_scored,
        )


def read_problems(db: sqlite3.Connection, kind: Literal["error", "warning"]) -> sqlite3.Cursor:
    """Return a row of image, method, metric and message for each problem of this kind."""
    return db.execute(
        "SELECT images.name, methods.label, metrics.label, message FROM problems "
        "JOIN images ON images.id = image "
        "LEFT JOIN methods ON methods.id = method "
        "LEFT JOIN metrics ON metrics.id = metric "
        "WHERE kind = ? ORDER BY image, method, metric",
        (kind,),
    )


def date_of_last_run(results: Results) -> str:
    """Return the day on which the latest run began, in UTC, such as "2026-03-14"."""
    with connected(results.path) as db:
        (date,) = db.execute("SELECT date(max(started)) FROM runs").fetchone()
    return date or ""


def find_label(text: str, labels: Sequence[str]) -> int:
    """Return the index of a label, which may be spelled in any way that `evaluate` takes."""
    label = text
    # The name of a user's function has only one spelling.
    is_exact = text in labels or text.startswith("python:")
    if not is_exact:
        spelling, options = split_label(text)
        name = find_name(spelling)
        if name is None:  # It is not a method's name, so it may be a metric's.
            name = spelling.lower().replace("-", "_")
        label = make_label(name, options)
    if label not in labels:
        raise ValueError(f"The results have no {label!r}. They have: {', '.join(labels)}.")
    return labels.index(label)


def _read_scores(
    db: sqlite3.Connection, shape: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores, (methods, metrics, images), and for each whether the file holds it."""
    values = np.full(shape, np.nan)
    is_scored = np.zeros(shape, dtype=bool)
    cursor = db.execute("SELECT method - 1, metric - 1, image - 1, value FROM scores")
    while rows := cursor.fetchmany(_ROWS_PER_FETCH):
        table = np.array(rows, dtype=float)  # SQLite stores NaN as NULL, which becomes NaN again.
        methods, metrics, images = table[:, :3].astype(int).T
        values[methods, metrics, images] = table[:, 3]
        is_scored[methods, metrics, images] = True
    return values, is_scored


def _read_fact(db: sqlite3.Connection, column: str, n_images: int, missing: float) -> np.ndarray:
    """Return a column of the table `facts`, with `missing` for each image that has no value."""
    values = np.full(n_images, missing)
    query = f"SELECT image - 1, {column} FROM facts WHERE {column} IS NOT NULL"
    for image_index, value in db.execute(query):
        values[image_index] = value
    return values


def _read_levels(db: sqlite3.Connection, metric_id: int) -> list[Any]:
    (levels,) = db.execute("SELECT levels FROM metrics WHERE id = ?", (metric_id,)).fetchone()
    return json.loads(levels) if levels else []
