"""`write_report` writes all the files of a report, and this module composes its page.

The page is one HTML file, with nothing to fetch. Beside the tables and the pictures,
it says in sentences what a table of means would hide: which method wins, that one does no better
than a control, or that there are too few images to tell two apart. A *control* is a map that never
asks the model, such as random noise.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from captum_common.storage import replacing

from ..evaluation.database import connected
from ..evaluation.results import (
    Failure,
    Results,
    date_of_last_run,
    find_label,
    read_problems,
    read_results,
)
from ..methods.table import CONTROLS
from . import charts, exports, pictures, ranking, tables, wording
from .page import write_page
from .tables import Column, Diagnostics, Table, estimate

# Every method reports these diagnostics.
_COSTS = ("seconds", "queries")
# A run may have thousands of failures, so the page lists only so many messages and images.
_MOST_CAUSES = 100
_MOST_EXAMPLES = 5
# An empty map has the least area, and a fixed map agrees with itself under every seed. So the page
# does not point out that a method loses to a control in these scores.
_SCORES_THAT_CONTROLS_WIN = ("area", "seed_agreement")
# The page suggests no sample above this size, which is twice ImageNet's validation set.
_MOST_IMAGES_TO_SUGGEST = 100_000


class _Cause(NamedTuple):
    """A cause is the message of a failure or a warning, with the images that share it."""

    method: str | None
    metric: str | None
    message: str
    n_images: int
    examples: Sequence[str]


class _Coverage(NamedTuple):
    """A method's coverage is the number of images in each state of being scored."""

    complete: int
    undefined: int  # All the metrics have run, but a score is NaN.
    failed: int
    to_do: int


class _Run(NamedTuple):
    """A run is one call of `evaluate`, with the machine and the software that it used."""

    started: str
    environment: Mapping[str, Any]


def write_report(
    results: Results | str | os.PathLike[str],
    *,
    reference: str | None = None,
    caption: str | None = None,
) -> Path:
    """Write report.html, four CSV files, tables.tex and a figure of maps beside the results.

    Args:
        results: What `evaluate` returned, or the folder that it wrote to.
        reference: The method whose scores are subtracted from the others', image by image, in the
            tables of paired differences. By default, it is the first method.
        caption: The caption of the LaTeX tables. By default, it names the model and the data set.

    Returns:
        The path of the page.
    """
    if not isinstance(results, Results):
        results = read_results(results)
    if not results.methods or not results.metrics:
        raise ValueError(f"{results.path} holds no scores. Run 'evaluate' with this --out first.")
    reference_index = 0 if reference is None else find_label(reference, results.methods)
    reference = results.methods[reference_index]

    n_images = len(results.images)
    diagnostics = {method: results.diagnostics(method) for method in results.methods}
    columns = tables.report_columns(results, diagnostics)
    score_tables = tables.score_tables(columns, n_images)
    paired_tables = tables.paired_tables(columns, reference, n_images)

    folder = results.path.parent
    exports.write_scores(folder / "scores.csv", results, columns)
    exports.write_maps(folder / "maps.csv", results, diagnostics)
    exports.write_summary(folder / "summary.csv", columns)
    exports.write_csv(folder / "failures.csv", Failure._fields, results.failures)

    if not caption:
        model_name = wording.name_without_folders(results.settings["model"])
        images = wording.counted(n_images, "image")
        caption = f"{model_name}, {images} of {wording.dataset_name(results.settings)}."
    exports.write_latex(folder / "tables.tex", score_tables + paired_tables, caption)

    page = folder / "report.html"
    content = _page_content(results, columns, diagnostics, score_tables, paired_tables, reference)
    write_page(page, "reporting/report.html.jinja", **content)
    _write_map_figures(results, folder)
    return page


def unbeaten_controls(columns: Sequence[Column]) -> list[str]:
    """Return a sentence for each method that fails to clearly beat a control in some column."""
    return [f"{method} {remark}" for method, remark in _remarks_on_controls(columns).items()]


def _remarks_on_controls(columns: Sequence[Column]) -> dict[str, str]:
    """Return the sentences of `unbeaten_controls` by method, each without the method's name."""
    # `unbeaten[method][control]` lists the titles of the columns that show no clear lead.
    unbeaten: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for column in columns:
        if column.title.startswith(_SCORES_THAT_CONTROLS_WIN):
            continue
        methods = [method for method in column.values if method not in CONTROLS]
        controls = [control for control in CONTROLS if control in column.values]
        for method, control in product(methods, controls):
            if ranking.fails_to_beat(column, method, control):
                unbeaten[method][control].append(column.title)
    return {
        method: f"does not clearly beat the control {_list_controls(titles_by_control)}."
        for method, titles_by_control in unbeaten.items()
    }


def _list_controls(titles_by_control: Mapping[str, Sequence[str]]) -> str:
    """Return a text such as "random or centre (dis, pnn), nor edges (pnn)"."""
    controls_by_titles = defaultdict(list)
    for control, titles in titles_by_control.items():
        controls_by_titles[", ".join(titles)].append(control)
    groups = [
        f"{' or '.join(controls)} ({titles})" for titles, controls in controls_by_titles.items()
    ]
    return ", nor ".join(groups)


def _sample_size_advice(column: Column, method: str, other: str) -> str:
    """Return a sentence on what would tell two methods apart, or "" if they already can be."""
    differences = column.values[method] - column.values[other]
    gap = estimate(differences)
    if gap.excludes_zero or not gap.has_enough_images:
        return ""
    n_needed = tables.required_sample_size(gap.mean, float(np.nanstd(differences, ddof=1)))
    if n_needed > _MOST_IMAGES_TO_SUGGEST:
        return "More images are unlikely to help."
    more_images = wording.counted(max(math.ceil(n_needed) - gap.n, 1), "more image")
    return (
        f"If the difference of {abs(gap.mean):.3f} is real, about {more_images} would show it "
        "four times in five."
    )


def _method_names(methods: Sequence[str]) -> dict[str, str]:
    """Return what the page calls each method: its label, without any absolute path's folders."""
    names = {}
    short_names = [wording.name_without_folders(method) for method in methods]
    for number, (method, name) in enumerate(zip(methods, short_names, strict=True), start=1):
        # Two labels may differ only in a folder.
        is_ambiguous = short_names.count(name) > 1
        names[method] = f"{name} (method {number})" if is_ambiguous else name
    return names


def _page_content(
    results: Results,
    columns: Sequence[Column],
    diagnostics: Diagnostics,
    score_tables: Sequence[Table],
    paired_tables: Sequence[Table],
    reference: str,
) -> dict[str, object]:
    """Return the variables of report.html.jinja, in the order of the page's sections."""
    headline = tables.headline_column(columns)
    confidence_table = tables.confidence_table(headline, results.confidences)
    columns_by_table = {
        table.title: [column for column in columns if column.group == table.title]
        for table in score_tables
    }
    remarks_by_table = {
        title: _remarks_on_controls(table_columns)
        for title, table_columns in columns_by_table.items()
    }
    standing = ranking.rank(headline)
    advice_on_lead = ""
    if standing and standing.second:
        advice_on_lead = _sample_size_advice(headline, standing.winner, standing.second)
    real_methods = [method for method in results.methods if method not in CONTROLS]
    advice_by_method = {
        method: _sample_size_advice(headline, method, reference)
        for method in real_methods
        if method != reference
    }
    gallery = {
        method: pictures.best_and_worst(results, headline, method) for method in real_methods
    }
    method_specific = [name for name in tables.diagnostic_names(diagnostics) if name not in _COSTS]
    with connected(results.path) as db:
        warnings = [Failure(*row) for row in read_problems(db, "warning")]
    return {
        "settings": results.settings,
        "dataset_name": wording.dataset_name(results.settings),
        "date": date_of_last_run(results),
        "method_names": _method_names(results.methods),
        "n_images": len(results.images),
        "fewest_images": tables.FEWEST_IMAGES,
        "standing": standing,
        "advice_on_lead": advice_on_lead,
        "accuracy": tables.accuracy_sentence(results),
        "score_tables": score_tables,
        "has_fitted_maps": any(column.title == tables.UNFITTED_TITLE for column in columns),
        "has_controls": any(method in CONTROLS for method in results.methods),
        "columns_by_table": columns_by_table,
        "remarks_by_table": remarks_by_table,
        "reference": reference,
        "paired_tables": paired_tables,
        "advice_by_method": advice_by_method,
        "headline": headline,
        "legend": charts.legend(results.methods),
        "cost_charts": charts.cost_charts(headline, diagnostics),
        "cost_table": tables.diagnostics_table("Per map", diagnostics, _COSTS),
        "curve_charts": charts.curve_charts(results),
        "confidence_charts": charts.confidence_charts(confidence_table),
        "confidence_table": confidence_table,
        "gallery": {method: groups for method, groups in gallery.items() if groups},
        "diagnostics_table": tables.diagnostics_table("Means", diagnostics, method_specific),
        "coverage": {method: _coverage(results, method) for method in results.methods},
        "failures": _causes(results.failures),
        "warnings": _causes(warnings),
        "most_causes": _MOST_CAUSES,
        "runs": _distinct_runs(results),
    }


def _coverage(results: Results, method: str) -> _Coverage:
    method_index = results.methods.index(method)
    # These arrays have a flag for each image.
    is_scored = results._scored[method_index].all(axis=0)
    has_nan = np.isnan(results._values[method_index]).any(axis=0)
    # If a failure names no method, the image itself has failed, which affects every method.
    failed_images = {
        failure.image for failure in results.failures if failure.method in (None, method)
    }
    has_failed = np.array([image in failed_images for image in results.images], dtype=bool)
    return _Coverage(
        complete=int(np.sum(is_scored & ~has_nan)),
        undefined=int(np.sum(is_scored & has_nan)),
        failed=int(np.sum(~is_scored & has_failed)),
        to_do=int(np.sum(~is_scored & ~has_failed)),
    )


def _causes(problems: Iterable[Failure]) -> list[_Cause]:
    """Group the problems that differ only in their image, with the most frequent first."""
    images_by_cause = defaultdict(list)
    for image, method, metric, message in problems:
        images_by_cause[method, metric, message].append(image)
    causes = [
        _Cause(method, metric, message, len(images), images[:_MOST_EXAMPLES])
        for (method, metric, message), images in images_by_cause.items()
    ]
    return sorted(causes, key=lambda cause: cause.n_images, reverse=True)


def _distinct_runs(results: Results) -> list[_Run]:
    """Return the latest run in each environment."""
    runs = {}
    with connected(results.path) as db:
        for started, environment in db.execute("SELECT started, environment FROM runs ORDER BY id"):
            runs[environment] = _Run(started, json.loads(environment))
    return list(runs.values())


def _write_map_figures(results: Results, folder: Path) -> None:
    """Save the figure of `plot_maps` as a PDF and as a PNG file, if there is an image to show."""
    has_images = (results.targets >= 0).any()
    if not has_images:
        return
    figure = pictures.plot_maps(results)
    for file_format, mark in [("pdf", b"PDF"), ("png", b"PNG")]:
        path = folder / f"maps.figure.{file_format}"
        with replacing(path, mark) as file, pictures.ignoring_missing_glyphs():
            figure.savefig(file, format=file_format, dpi=150)
