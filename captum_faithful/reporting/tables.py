"""This module works out the numbers of a report, which the page and the LaTeX export share.

It goes in two steps. A `Column` holds one score of every method on every image: either a metric, or
something that follows from the metrics. A `Table` holds the means of some columns, with their
confidence intervals.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import stats

import captum_metrics as metrics

from ..evaluation.metric_table import BUILT_IN, MEANINGS, USER_METRICS_GROUP, MetricRow
from ..evaluation.results import Results
from ..names import split_label
from .wording import counted

# `diagnostics[method][name]` has a number for each image, such as the seconds that its map took.
Diagnostics = Mapping[str, Mapping[str, np.ndarray]]

UNFITTED_TITLE = "dis before fitting"
# With fewer images, an interval says little: from two, it is 12.7 standard errors to either side.
FEWEST_IMAGES = 5
# The metric `pnn` is made of these terms, in this order. Each flag says whether higher is better.
_PNN_TERMS = {
    "P_dec": (True, "How much the confidence falls when the map's strong pixels are removed."),
    "N_inc": (True, "How much the confidence rises when the map's middling pixels are removed."),
    "N_mid": (False, "How far the confidence moves when the map's weak pixels are removed."),
}
_USER_METRIC_MEANING = "A metric that the author of this evaluation added with register_metric."
# A report's headline is the column whose title matches the earliest of these patterns.
_HEADLINES = ("relevance_gain", "insertion.* - deletion", "pnn", "insertion", "deletion")
_UPPER_QUANTILE = 0.975  # A two-sided 95% interval ends here.
_POWER = 0.8  # By convention, a test should find a real difference four times in five.


@dataclass(frozen=True)
class Column:
    """A column holds one score of every method on every image.

    Attributes:
        title: The score's name, with its options.
        group: The title of the table that it belongs in.
        higher_is_better: The direction of the score.
        values: For each method, an array with the score of each image, or NaN.
        meaning: A plain sentence on what the score measures.
        sources: The labels of the metrics that it is derived from. A metric itself has none.
    """

    title: str
    group: str
    higher_is_better: bool
    values: Mapping[str, np.ndarray]
    meaning: str = ""
    sources: tuple[str, ...] = ()

    @property
    def heading(self) -> str:
        """Return the title with an arrow that points in the better direction."""
        arrow = "↑" if self.higher_is_better else "↓"
        return f"{self.title}\N{NO-BREAK SPACE}{arrow}"


class Estimate(NamedTuple):
    """An estimate is a mean over `n` images, whose 95% interval is mean ± margin."""

    mean: float
    margin: float
    n: int

    @property
    def has_enough_images(self) -> bool:
        """Tell whether the interval is worth showing, and drawing conclusions from."""
        return self.n >= FEWEST_IMAGES

    @property
    def excludes_zero(self) -> bool:
        """Tell whether the mean is clearly not zero, which too few images can never show."""
        return self.has_enough_images and abs(self.mean) > self.margin


class Cell(NamedTuple):
    """A cell is an estimate, with the way in which a table shows it."""

    estimate: Estimate
    bold: bool = False
    shows_n: bool = False
    signed: bool = False  # It is a difference, and shows a plus sign too.
    tied: bool = False  # A paired test cannot tell it from the best of its column.

    @property
    def mean(self) -> str:
        """Return the mean as text, which is empty if there is none."""
        return self._format(self.estimate.mean, sign="+" if self.signed else "")

    @property
    def margin(self) -> str:
        """Return the margin as text, which is empty if there are too few images for one."""
        if not self.estimate.has_enough_images:
            return ""
        return self._format(self.estimate.margin, sign="")

    def _format(self, value: float, sign: str) -> str:
        if np.isnan(value):
            return ""
        magnitude = abs(self.estimate.mean)
        if magnitude >= 100:
            decimals = 0
        elif magnitude >= 10:
            decimals = 1
        else:
            decimals = 3
        return f"{value:{sign}.{decimals}f}"


class Table(NamedTuple):
    """A table has a row for each method, and in it a cell under each heading."""

    title: str
    headings: Sequence[str]
    rows: Mapping[str, Sequence[Cell]]


def report_columns(results: Results, diagnostics: Diagnostics) -> list[Column]:
    """Return a column for each metric, followed by those that are derived from that metric."""
    definitions = _metric_definitions(results)
    order = list(definitions)
    labels = sorted(results.metrics, key=lambda label: order.index(metric_name(label)))

    columns: list[Column] = []
    for label in labels:
        name = metric_name(label)
        column = _metric_column(results, label, definitions[name])
        columns.append(column)
        if name == "insertion":
            columns += _insertion_minus_deletion(column, earlier_columns=columns)
        elif name == "relevance_gain":
            columns += _gain_under_each_fill(column, results)
        elif name == "pnn":
            columns += _pnn_terms(column, results)
        elif label == "dis":
            columns += _dis_before_fitting(column, results, diagnostics)
    return columns


def headline_column(columns: Sequence[Column]) -> Column:
    """Return the report's main score, which ranks the gallery and is plotted against the cost."""
    for pattern in _HEADLINES:
        for column in columns:
            if re.match(pattern, column.title):
                return column
    return columns[0]


def metric_name(label: str) -> str:
    """Return a metric's name without its options: "deletion" for "deletion:steps=4"."""
    return label.partition(":")[0]


def diagnostic_names(diagnostics: Diagnostics) -> list[str]:
    """Return the name of every number that any of the methods reports, each once."""
    names: list[str] = []
    for numbers in diagnostics.values():
        names += [name for name in numbers if name not in names]
    return names


def estimate(values: np.ndarray) -> Estimate:
    """Return the mean of the values that are not NaN, with its interval by Student's t."""
    defined = values[~np.isnan(values)].astype(float)
    n = len(defined)
    mean = defined.mean() if n > 0 else np.nan
    standard_error = defined.std(ddof=1) / n**0.5 if n > 1 else np.nan
    return _estimate_from(mean, standard_error, n)


def required_sample_size(difference: float, deviation: float) -> float:
    """Return how many images a paired test at the 5% level needs to find a mean difference.

    For a power of 80%, that is n = ((z_0.975 + z_0.8) * deviation / difference)² + 2, where
    `deviation` is the standard deviation of the images' differences. The 2 allows for Student's t
    being wider than the normal distribution.
    """
    if difference == 0:
        return math.inf
    z = stats.norm.ppf(_UPPER_QUANTILE) + stats.norm.ppf(_POWER)
    return (z * deviation / difference) ** 2 + 2


def score_tables(columns: Sequence[Column], n_images: int) -> list[Table]:
    """Return the methods' mean scores, in a table for each group of columns."""
    cells = [_score_cells(column, n_images) for column in columns]
    return _tables_by_group(columns, cells)


def paired_tables(columns: Sequence[Column], reference: str, n_images: int) -> list[Table]:
    """Return tables of each method's differences from the reference, taken image by image."""
    cells = [_paired_cells(column, reference, n_images) for column in columns]
    tables = _tables_by_group(columns, cells, title_suffix=f", minus {reference}")
    return [table for table in tables if table.rows]


def confidence_table(column: Column, confidences: np.ndarray) -> Table:
    """Return a table of one score's means, in bins of the confidence on the clean image."""
    has_confidence = ~np.isnan(confidences)
    rows = {}
    for method, values in column.values.items():
        bins = metrics.group_by_confidence(values[has_confidence], confidences[has_confidence])
        summaries = zip(
            bins.means.tolist(), bins.standard_errors.tolist(), bins.counts.tolist(), strict=True
        )
        rows[method] = [
            Cell(_estimate_from(mean, standard_error, n), shows_n=True)
            for mean, standard_error, n in summaries
        ]
    # Every method has the same bins, so the last one's edges serve for all.
    headings = [f"{low:g} to {high:g}" for low, high in pairwise(bins.edges.tolist())]
    return Table(f"{column.title}, by confidence", headings, rows)


def diagnostics_table(title: str, diagnostics: Diagnostics, names: Sequence[str]) -> Table:
    """Return a table of the named diagnostics' means, for the methods that report any of them."""
    no_values = np.zeros(0)
    rows = {}
    for method, numbers in diagnostics.items():
        if any(name in numbers for name in names):
            rows[method] = [Cell(estimate(numbers.get(name, no_values))) for name in names]
    headings = [name.replace("_", " ") for name in names]
    return Table(title, headings, rows)


def accuracy_sentence(results: Results) -> str:
    """Return a sentence on how often the model is right, or "" if there are no labels."""
    is_labelled = results.labels >= 0
    n_labelled = is_labelled.sum()
    if n_labelled == 0:
        return ""
    is_right = results.predictions == results.labels
    # A percentage could round to 100 although there is a mistake.
    share = f"{is_right[is_labelled].sum():,} of {counted(n_labelled, 'labelled image')}"
    settings = results.settings
    # `settings["scores"]` describes the model's output, such as "logits of independent classes".
    is_multi_label = "independent" in settings["scores"] and len(settings["class_names"]) > 2
    if is_multi_label:
        return f"The top class is among the labels in {share}."
    return f"The model is right on {share}."


def _metric_definitions(results: Results) -> dict[str, MetricRow]:
    """Return the built-in metrics in the order of the papers' tables, and then the user's."""
    definitions = dict(BUILT_IN)
    for name, higher_is_better in results.settings.get("own_metrics", {}).items():
        # A report never calls a metric, so the user's function is not needed.
        definitions[name] = MetricRow(
            function="", group=USER_METRICS_GROUP, higher_is_better=higher_is_better
        )
    for label in results.metrics:
        if metric_name(label) not in definitions:
            raise ValueError(f"This release has no metric {label}. Upgrade captum-faithful.")
    return definitions


def _metric_column(results: Results, label: str, definition: MetricRow) -> Column:
    name, options = split_label(label)
    group = definition.group
    if name == "pnn":
        # PNN and its three terms fill a table, so each set of options gets a table of its own.
        group += _options_suffix(label)
    higher_is_better = definition.higher_is_better
    if name == "road" and options.get("order") == "lerf":
        # The least relevant pixels are removed first, so a good map keeps the score high.
        higher_is_better = True
    values = {method: results.scores(method, label) for method in results.methods}
    meaning = MEANINGS.get(name, _USER_METRIC_MEANING)
    return Column(label, group, higher_is_better, values, meaning)


def _insertion_minus_deletion(insertion: Column, earlier_columns: Sequence[Column]) -> list[Column]:
    """Return the difference from each deletion column that was measured in the same way."""
    deletions = [
        column
        for column in earlier_columns
        if metric_name(column.title) == "deletion" and _share_protocol(column, insertion)
    ]
    columns = []
    for deletion in sorted(deletions, key=lambda column: column.title):
        if _options_suffix(deletion.title) == _options_suffix(insertion.title):
            title = f"insertion - {deletion.title}"
        else:
            title = f"{insertion.title} - {deletion.title}"
        differences = {
            method: values - deletion.values[method] for method, values in insertion.values.items()
        }
        column = Column(
            title,
            insertion.group,
            higher_is_better=True,
            values=differences,
            meaning="Both curves in one number, which is large if the map ranks the pixels well.",
            sources=(insertion.title, deletion.title),
        )
        columns.append(column)
    return columns


def _share_protocol(deletion: Column, insertion: Column) -> bool:
    """Tell whether two curves follow the same paper's protocol, with the same number of steps."""
    _, deletion_options = split_label(deletion.title)
    _, insertion_options = split_label(insertion.title)
    defaults = {"protocol": "coiba", "steps": None}
    return all(
        deletion_options.get(option, default) == insertion_options.get(option, default)
        for option, default in defaults.items()
    )


def _gain_under_each_fill(gain: Column, results: Results) -> list[Column]:
    """Return a column for each way of filling the hidden pixels, if the gain averages several."""
    parts = {}
    for method in gain.values:
        # Every method has the same fills.
        fills, parts[method] = results.parts(method, gain.title)
    if len(fills) < 2:
        return []
    columns = []
    for index, fill in enumerate(fills):
        title = f"gain under {fill}{_options_suffix(gain.title)}"
        values = {method: by_fill[:, index] for method, by_fill in parts.items()}
        column = Column(
            title,
            gain.group,
            higher_is_better=True,
            values=values,
            meaning="The relevance gain under one way of filling the hidden pixels.",
            sources=(gain.title,),
        )
        columns.append(column)
    return columns


def _pnn_terms(pnn: Column, results: Results) -> list[Column]:
    """Return a column for each of the three terms of PNN."""
    terms = {}
    for method in pnn.values:
        _, terms[method] = results.parts(method, pnn.title)
    columns = []
    for index, (name, (higher_is_better, meaning)) in enumerate(_PNN_TERMS.items()):
        # If no image has been scored yet, `by_term` is empty. PNN's own values, which are then all
        # NaN, fill the column instead.
        values = {
            method: by_term[:, index] if by_term.size else pnn.values[method]
            for method, by_term in terms.items()
        }
        title = name + _options_suffix(pnn.title)
        columns.append(Column(title, pnn.group, higher_is_better, values, meaning, (pnn.title,)))
    return columns


def _dis_before_fitting(dis: Column, results: Results, diagnostics: Diagnostics) -> list[Column]:
    """Return a column with `dis` of the unfitted maps, or no column if no map was fitted.

    `dis` is the distance between the confidences on the clean and on the masked image. MHE can
    *fit* its map: raise it to a power, gamma, that is chosen to make this very distance small.
    """
    unfitted = {}
    for method, numbers in diagnostics.items():
        # A gamma of 1 leaves a map as it is. A method or an image without a gamma counts as 1.
        gammas = np.nan_to_num(numbers.get("gamma", 1), nan=1)
        if (gammas != 1).any():
            unfitted[method] = np.abs(results.confidences - numbers["unfitted_confidence"])
    if not unfitted:
        return []
    values = {**dis.values, **unfitted}
    column = Column(
        UNFITTED_TITLE,
        dis.group,
        higher_is_better=False,
        values=values,
        meaning="The same as dis, but of each map as it was before its method tuned it to dis.",
        sources=(dis.title,),
    )
    return [column]


def _options_suffix(label: str) -> str:
    """Return what follows a metric's name: ":steps=4" for "deletion:steps=4"."""
    return label.removeprefix(metric_name(label))


def _estimate_from(mean: float, standard_error: float, n: int) -> Estimate:
    degrees_of_freedom = max(n - 1, 1)
    margin = standard_error * stats.t.ppf(_UPPER_QUANTILE, degrees_of_freedom)
    return Estimate(float(mean), float(margin), n)


def _score_cells(column: Column, n_images: int) -> dict[str, Cell]:
    """Return each method's cell. The best mean is bold, and those that tie with it are marked."""
    scores = {method: estimate(values) for method, values in column.values.items()}
    means = {method: score.mean for method, score in scores.items() if score.n > 0}
    best_method = None
    if len(means) > 1:
        pick_best = max if column.higher_is_better else min
        best_method = pick_best(means, key=lambda method: means[method])

    cells = {}
    for method, score in scores.items():
        cell = Cell(score, shows_n=score.n < n_images)
        if best_method is not None:
            gap = estimate(column.values[method] - column.values[best_method])
            is_best = score.mean == means[best_method]
            is_tied = gap.n > 0 and not gap.excludes_zero
            cell = cell._replace(bold=is_best, tied=is_tied)
        cells[method] = cell
    return cells


def _paired_cells(column: Column, reference: str, n_images: int) -> dict[str, Cell]:
    """Return each other method's difference, which is bold if its interval leaves out zero."""
    cells = {}
    for method, values in column.values.items():
        if method != reference:
            gap = estimate(values - column.values[reference])
            cells[method] = Cell(gap, bold=gap.excludes_zero, shows_n=gap.n < n_images, signed=True)
    return cells


def _tables_by_group(
    columns: Sequence[Column], cells: Sequence[Mapping[str, Cell]], title_suffix: str = ""
) -> list[Table]:
    """Arrange the cells in a table for each group. `cells[i][method]` belongs to `columns[i]`."""
    indices_by_group = defaultdict(list)
    for index, column in enumerate(columns):
        indices_by_group[column.group].append(index)
    tables = []
    for group, indices in indices_by_group.items():
        methods = list(cells[0])
        headings = [columns[index].heading for index in indices]
        rows = {method: [cells[index][method] for index in indices] for method in methods}
        tables.append(Table(group + title_suffix, headings, rows))
    return tables
