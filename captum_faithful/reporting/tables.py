"""Means with confidence intervals, in tables that the page and the LaTeX export share.

The per-image numbers that a report shows: the metrics, and what follows from them.

What the tables do not show, in sentences: a control unbeaten, or too few images.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import stats

import captum_metrics as metrics

from ..evaluation.metric_table import BUILT_IN, OWN_GROUP, MetricRow
from ..evaluation.results import Results
from ..methods.table import CONTROLS
from ..names import split_label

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


class Estimate(NamedTuple):
    mean: float
    margin: float  # half the width of the 95% interval
    n: int


class Cell(NamedTuple):
    estimate: Estimate
    bold: bool = False
    shows_n: bool = False
    signed: bool = False
    tied: bool = False  # with the best

    @property
    def mean(self) -> str:
        return _figure(self.estimate.mean, self.estimate.mean, "+" * self.signed)

    @property
    def margin(self) -> str:
        return _figure(self.estimate.margin, self.estimate.mean, "")


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Mapping[str, Sequence[Cell]]  # by method


def estimate(values: np.ndarray) -> Estimate:
    known = values[~np.isnan(values)].astype(float)
    error = known.std(ddof=1) / len(known) ** 0.5 if len(known) > 1 else np.nan
    return _with_margin(known.mean() if len(known) else np.nan, error, len(known))


def score_tables(columns: Sequence[Column], n_images: int) -> list[Table]:
    """The best mean of each column is bold, and is tied with those that a paired test cannot tell
    from it. A mean that lacks images says how many it has."""
    cells = []
    for column in columns:
        found = {method: estimate(values) for method, values in column.values.items()}
        means = [e.mean for e in found.values() if e.n]
        best = (max if column.higher_is_better else min)(means) if len(means) > 1 else None
        leader = next((column.values[m] for m, e in found.items() if e.mean == best), np.nan)
        gaps = {method: estimate(values - leader) for method, values in column.values.items()}
        tied = {method: abs(gap.mean) <= gap.margin for method, gap in gaps.items()}
        cells.append(
            {m: Cell(e, e.mean == best, e.n < n_images, tied=tied[m]) for m, e in found.items()}
        )
    return _grouped(columns, cells, "")


def paired_tables(columns: Sequence[Column], reference: str, n_images: int) -> list[Table]:
    """Each method less the reference, image by image. Bold where the interval leaves out zero."""
    cells = []
    for column in columns:
        own = column.values[reference]
        found = {m: estimate(v - own) for m, v in column.values.items() if m != reference}
        cells.append(
            {m: Cell(e, abs(e.mean) > e.margin, e.n < n_images, True) for m, e in found.items()}
        )
    return [table for table in _grouped(columns, cells, f", minus {reference}") if table.rows]


def confidence_table(column: Column, confidences: np.ndarray) -> Table:
    known, rows = ~np.isnan(confidences), {}
    for method, values in column.values.items():
        groups = metrics.group_by_confidence(values[known], confidences[known])
        bins = zip(
            groups.means.tolist(),
            groups.standard_errors.tolist(),
            groups.counts.tolist(),
            strict=True,
        )
        rows[method] = [Cell(_with_margin(*one), shows_n=True) for one in bins]
    headings = [f"{low:g} to {high:g}" for low, high in pairwise(groups.edges.tolist())]
    return Table(f"{column.title}, by confidence", headings, rows)


def diagnostics_table(title: str, diagnostics: Diagnostics, names: Sequence[str]) -> Table:
    nothing = np.zeros(0)
    rows = {
        method: [Cell(estimate(found.get(name, nothing))) for name in names]
        for method, found in diagnostics.items()
        if any(name in found for name in names)
    }
    return Table(title, [name.replace("_", " ") for name in names], rows)


def _grouped(
    columns: Sequence[Column], cells: Sequence[Mapping[str, Cell]], suffix: str
) -> list[Table]:
    tables = []
    for group in dict.fromkeys(column.group for column in columns):
        places = [place for place, column in enumerate(columns) if column.group == group]
        rows = {method: [cells[place][method] for place in places] for method in cells[0]}
        tables.append(Table(group + suffix, [columns[place].heading for place in places], rows))
    return tables


def _with_margin(mean: float, standard_error: float, n: int) -> Estimate:
    return Estimate(float(mean), float(standard_error * stats.t.ppf(0.975, max(n - 1, 1))), n)


def _figure(value: float, scale: float, sign: str) -> str:
    """Empty for NaN."""
    digits = 0 if abs(scale) >= 100 else 1 if abs(scale) >= 10 else 3
    return "" if np.isnan(value) else f"{value:{sign}.{digits}f}"


_NO_CONTEST = ("area", "seed_agreement")  # an empty map and a fixed one win these by right
_POWER = 0.8
_HOPELESS = 100_000  # images


def unbeaten_controls(columns: Sequence[Column]) -> list[str]:
    """To beat one, the 95% interval of the lead, image by image, must lie above zero."""
    lost: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for column in columns:
        methods = [method for method in column.values if method not in CONTROLS]
        controls = [name for name in CONTROLS if name in column.values]
        for method in methods if not column.title.startswith(_NO_CONTEST) else ():
            for control in controls:
                difference = column.values[method] - column.values[control]
                lead = estimate(difference if column.higher_is_better else -difference)
                if lead.n and not lead.mean > lead.margin:
                    lost[method][control].append(column.title)
    return [
        f"{method} does not clearly beat {_grouped_verdicts(found)}."
        for method, found in lost.items()
    ]


def _grouped_verdicts(titles_by_control: Mapping[str, Sequence[str]]) -> str:
    """Controls that are unbeaten in the same scores are named together."""
    controls = defaultdict(list)
    for control, titles in titles_by_control.items():
        controls[", ".join(titles)].append(control)
    groups = (f"{' or '.join(names)} ({titles})" for titles, names in controls.items())
    return f"the control {', nor '.join(groups)}"


def images_wanted(column: Column, reference: str) -> list[str]:
    """For each method that cannot yet be told from the reference."""
    sentences = []
    for method, values in column.values.items():
        differences = values - column.values[reference]
        lead = estimate(differences)
        if method in (reference, *CONTROLS) or not abs(lead.mean) <= lead.margin:
            continue
        pair = f"{method} and {reference} cannot be told apart by {column.title}"
        needed = images_to_tell(lead.mean, float(np.nanstd(differences, ddof=1)))
        sentences.append(
            f"{pair}, and more images are unlikely to help."
            if needed > _HOPELESS
            else f"{pair}. If the difference of {lead.mean:+.3f} is real, about "
            f"{max(math.ceil(needed) - lead.n, 1)} more images would show it four times in five."
        )
    return sentences


def images_to_tell(lead: float, spread: float) -> float:
    """The sample at which a paired test at 5% has a power of 80%; the 2 allows for Student's t."""
    z = stats.norm.ppf(0.975) + stats.norm.ppf(_POWER)
    return (z * spread / lead) ** 2 + 2 if lead else math.inf


def accuracy_sentence(results: Results) -> str:
    """Return how often the model is right, or nothing if there are no labels."""
    labelled = results.labels >= 0
    if not labelled.any():
        return ""
    share = f"{(results.predictions == results.labels)[labelled].mean():.1%}"
    if "independent" in results.settings["scores"] and len(results.settings["class_names"]) > 2:
        return f"The top class is among the labels in {share} of {labelled.sum()} labelled images."
    return f"The model's accuracy is {share}, on {labelled.sum()} labelled images."
