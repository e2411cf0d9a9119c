"""Means with confidence intervals, in tables that the page and the LaTeX export share."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import stats

import captum_metrics as metrics

from .columns import Column, Diagnostics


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
