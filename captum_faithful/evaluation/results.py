"""Reading a results file, whole or while a run is still adding to it."""

import json
import os
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..methods.table import find_name
from ..names import import_extra, labelled, split_label
from .database import connected, labels_in, read_map, read_settings, results_file


class Failure(NamedTuple):
    """What went wrong. Without a method it was the image; without a metric, the map."""

    image: str
    method: str | None
    metric: str | None
    message: str


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """What `evaluate` and `read_results` return. Every array has one entry per image.

    Attributes:
        path: The SQLite file.
        settings: The configuration: the model, the data set, the target, the seed and more.
        images: Their names, in the order of the seeded sample.
        methods: Their labels, with the options in alphabetical order.
        metrics: Likewise.
        failures: Every image, map and score that failed, with its cause.
        confidences: Of the class explained. NaN for an image that has failed or is still to do.
        targets: The classes explained, or -1.
        predictions: The classes predicted, or -1.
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
    _values: np.ndarray  # (methods, metrics, images)
    _scored: np.ndarray  # the same, boolean: a NaN among these is a score that is not defined

    def scores(self, method: str, metric: str) -> np.ndarray:
        """NaN where the score is not defined, has failed, or is still to do."""
        return self._values[
            find_label(method, self.methods), find_label(metric, self.metrics)
        ].copy()

    def parts(self, method: str, metric: str) -> tuple[list[Any], np.ndarray]:
        """The levels, and (images, levels) values, of a metric's curve or of PNN's terms."""
        key = find_label(method, self.methods) + 1, find_label(metric, self.metrics) + 1
        with connected(self.path) as db:
            (text,) = db.execute("SELECT levels FROM metrics WHERE id = ?", key[1:]).fetchone()
            levels = json.loads(text or "[]")
            values = np.full((len(self.images), len(levels)), np.nan, np.float32)
            query = "SELECT image, parts FROM scores WHERE method = ? AND metric = ?"
            for image, parts in db.execute(query, key) if levels else ():
                if image <= len(values) and self._scored[key[0] - 1, key[1] - 1, image - 1]:
                    values[image - 1] = np.frombuffer(parts, "<f4")
        return levels, values

    def diagnostics(self, method: str) -> dict[str, np.ndarray]:
        """Each map's "seconds" and "queries", and whatever numbers the method reports."""
        missing = partial(np.full, len(self.images), np.nan)
        found = defaultdict(missing, seconds=missing(), queries=missing())
        query = (
            "SELECT image, seconds, queries, diagnostics FROM maps WHERE method = ? AND image <= ?"
        )
        with connected(self.path) as db:
            rows = db.execute(query, (find_label(method, self.methods) + 1, len(self.images)))
            for image, seconds, queries, own in rows:
                for name, value in {
                    "seconds": seconds,
                    "queries": queries,
                    **json.loads(own),
                }.items():
                    found[name][image - 1] = value
        return dict(found)

    def map(self, method: str, image: str) -> Tensor:
        """The stored map as it was scored: (H, W), in the frame of the model's input."""
        if image not in self.images:
            raise ValueError(f"The results have no image {image!r}. Their names are in .images.")
        with connected(self.path) as db:
            stored = read_map(
                db, self.images.index(image) + 1, find_label(method, self.methods) + 1
            )
        if stored is None:
            raise ValueError(f"{method} has no map of {image}: it failed, or is still to do.")
        height, width = self.settings["preprocessing"]["size"]
        return stored.unpack().at_size((height, width))[0, 0]

    def to_pandas(self) -> Any:
        """A row for each image and method: the classes, the cost, and a column for each metric.

        Examples:
            >>> results.to_pandas().groupby("method")["relevance_gain"].mean()
        """
        pandas = import_extra("pandas")
        classes = {"target": self.targets, "prediction": self.predictions, "label": self.labels}
        cost = ("seconds", "queries")
        frames = [
            {"image": self.images, "method": method, **classes, "confidence": self.confidences}
            | {key: own for key, own in self.diagnostics(method).items() if key in cost}
            | dict(zip(self.metrics, values, strict=True))
            for method, values in zip(self.methods, self._values, strict=True)
        ]
        return pandas.concat(map(pandas.DataFrame, frames), ignore_index=True)

    def __repr__(self) -> str:
        return (
            f"Results({len(self.images)} images, methods={list(self.methods)}, "
            f"metrics={list(self.metrics)}, {len(self.failures)} failures)"
        )


def read_results(out: str | os.PathLike[str]) -> Results:
    """Open what `evaluate` wrote, given its folder or the file itself."""
    path = results_file(Path(out)).absolute()
    with connected(path) as db:
        db.execute("BEGIN")  # one snapshot, though a run may be writing
        settings = read_settings(db)
        if not settings:
            raise ValueError(f"{path} holds no results yet. Run 'evaluate' again.")
        # An id is a position counted from 1.
        images = [name for (name,) in db.execute("SELECT name FROM images ORDER BY id")]
        methods, metrics = (list(labels_in(db, table)) for table in ("methods", "metrics"))
        values = np.full((len(methods), len(metrics), len(images)), np.nan)
        scored = np.zeros(values.shape, dtype=bool)
        rows = db.execute("SELECT method - 1, metric - 1, image - 1, value FROM scores")
        while chunk := rows.fetchmany(10_000):
            table = np.array(chunk, dtype=float)
            places = tuple(table[:, :3].astype(int).T)
            values[places], scored[places] = table[:, 3], True
        facts = np.full((len(images), 4), np.nan)
        query = "SELECT image, confidence, target, predicted, label FROM facts"
        for image, *known in db.execute(query):
            facts[image - 1] = known
        failures = [Failure(*row) for row in read_problems(db, "error")]
    targets, predictions, labels = np.nan_to_num(facts[:, 1:], nan=-1).astype(int).T
    per_image = (facts[:, 0], targets, predictions, labels, values, scored)
    return Results(path, settings, images, methods, metrics, failures, *per_image)


def read_problems(db: sqlite3.Connection, kind: str) -> sqlite3.Cursor:
    """The image, the method, the metric and the message of each "error" or "warning"."""
    return db.execute(
        "SELECT images.name, methods.label, metrics.label, message FROM problems "
        "JOIN images ON images.id = image LEFT JOIN methods ON methods.id = method "
        "LEFT JOIN metrics ON metrics.id = metric WHERE kind = ? ORDER BY image, method, metric",
        (kind,),
    )


def find_label(wanted: str, labels: Sequence[str]) -> int:
    """The label's place. It may be written as it was given, with its options in any order."""
    if wanted not in labels and not wanted.startswith("python:"):
        name, options = split_label(wanted)
        wanted = labelled(find_name(name) or name.lower().replace("-", "_"), options)
    if wanted not in labels:
        raise ValueError(f"The results have no {wanted!r}. They have: {', '.join(labels)}.")
    return labels.index(wanted)
