"""The per-image numbers that a report shows: the metrics, and what follows from them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..evaluation.metric_table import BUILT_IN, OWN_GROUP, MetricRow
from ..evaluation.results import Results
from ..options import split_label

Diagnostics = Mapping[str, Mapping[str, np.ndarray]]  # by method, then by name

_PNN_PARTS = (("P_dec", True), ("N_inc", True), ("N_mid", False))
GAIN = "insertion - deletion"
UNFITTED = "dis before fitting"


@dataclass(frozen=True)
class Column:
    title: str
    group: str
    higher_is_better: bool
    values: Mapping[str, np.ndarray]  # by method, one per image

    @property
    def heading(self) -> str:
        return f"{self.title}\N{NO-BREAK SPACE}{'↑' if self.higher_is_better else '↓'}"


def report_columns(results: Results, diagnostics: Diagnostics) -> list[Column]:
    """In the order of the papers' tables."""
    columns: list[Column] = []
    own_metrics = results.settings.get("own_metrics", {})
    rows = BUILT_IN | {name: MetricRow("", OWN_GROUP, up) for name, up in own_metrics.items()}
    if unknown := [label for label in results.metrics if split_label(label)[0] not in rows]:
        raise ValueError(f"This release has no metric {unknown[0]}. Upgrade captum-faithful.")
    for label in sorted(results.metrics, key=lambda label: list(rows).index(split_label(label)[0])):
        name, options = split_label(label)
        _, group, higher, _ = rows[name]
        if name == "pnn":  # with its three terms, each variant fills a table
            group += label.removeprefix(name)
        values = {method: results.scores(method, label) for method in results.methods}
        own = Column(
            label, group, higher or (name, options.get("order")) == ("road", "lerf"), values
        )
        columns += [own, *_derived(own, columns, results, diagnostics)]
    return columns


def headline(columns: Sequence[Column]) -> Column:
    """The one score by which maps are ranked, and quality is set against cost."""
    for pattern in ("relevance_gain", "insertion.* - deletion", "pnn", "insertion", "deletion"):
        if found := [column for column in columns if re.match(pattern, column.title)]:
            return found[0]
    return columns[0]


def _derived(
    own: Column, earlier: Sequence[Column], results: Results, diagnostics: Diagnostics
) -> Iterator[Column]:
    name, options = split_label(own.title)
    suffix = own.title.removeprefix(name)
    if name == "insertion":
        twins = [c for c in earlier if split_label(c.title)[0] == "deletion"]
        twins = [c for c in twins if _protocol(c.title) == _protocol(own.title)]
        for twin in sorted(twins, key=lambda column: column.title):
            gains = {method: own.values[method] - twin.values[method] for method in own.values}
            alike = twin.title == f"deletion{suffix}"
            yield Column(
                GAIN + suffix if alike else f"{own.title} - {twin.title}", own.group, True, gains
            )
    if name == "relevance_gain":
        found = {method: results.parts(method, own.title) for method in own.values}
        fills = next(iter(found.values()))[0]
        for place, fill in enumerate(fills if len(fills) > 1 else ()):
            gains = {method: values[:, place] for method, (_, values) in found.items()}
            yield Column(f"gain under {fill}{suffix}", own.group, True, gains)
    if name == "pnn":
        parts = {method: results.parts(method, own.title)[1] for method in own.values}
        for place, (title, higher) in enumerate(_PNN_PARTS):
            terms = {m: p[:, place] if p.size else own.values[m] for m, p in parts.items()}
            yield Column(title + suffix, own.group, higher, terms)
    if name == "dis" and not options:
        unfitted = {
            method: np.abs(results.confidences - numbers["unfitted_confidence"])
            for method, numbers in diagnostics.items()
            if (np.nan_to_num(numbers.get("gamma", 1), nan=1) != 1).any()
        }
        if unfitted:
            yield Column(UNFITTED, own.group, False, {**own.values, **unfitted})


def _protocol(label: str) -> tuple[object, object]:
    options = split_label(label)[1]
    return options.get("protocol", "coiba"), options.get("steps")
