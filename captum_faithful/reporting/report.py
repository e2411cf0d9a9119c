"""`write_report`.

The HTML page: one file, with no scripts and nothing to fetch.
"""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from captum_common.storage import replacing

from ..evaluation.database import connected
from ..evaluation.results import Failure, Results, find_label, read_problems, read_results
from ..methods.table import CONTROLS
from . import exports
from .pictures import best_and_worst, confidence_chart, cost_chart, curve_charts, plot_maps
from .tables import (
    UNFITTED,
    Column,
    Diagnostics,
    Table,
    accuracy_sentence,
    confidence_table,
    diagnostics_table,
    headline,
    images_wanted,
    paired_tables,
    report_columns,
    score_tables,
    unbeaten_controls,
)

PAGE_MARK = b"default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_COST = ("seconds", "queries")
_MOST_CAUSES, _MOST_EXAMPLES = 100, 5


class Cause(NamedTuple):
    """One message, with the images that share it."""

    method: str | None
    metric: str | None
    message: str
    n_images: int
    examples: Sequence[str]


def render_page(
    results: Results,
    columns: Sequence[Column],
    diagnostics: Diagnostics,
    scores: Sequence[Table],
    paired: Sequence[Table],
    reference: str,
) -> str:
    main = headline(columns)
    by_confidence = confidence_table(main, results.confidences)
    own = dict.fromkeys(key for found in diagnostics.values() for key in found if key not in _COST)
    with connected(results.path) as db:
        warnings = _causes(read_problems(db, "warning"))
        rows = db.execute("SELECT started, environment FROM runs ORDER BY id")
        runs = {text: (started, json.loads(text)) for started, text in rows}  # alike ones once
    return render(
        "reporting/report.html.jinja",
        settings=results.settings,
        n_images=len(results.images),
        accuracy=accuracy_sentence(results),
        coverage=_coverage(results),
        failures=_causes(results.failures),
        warnings=warnings,
        most_causes=_MOST_CAUSES,
        scores=scores,
        fitted=any(column.title == UNFITTED for column in columns),
        paired=paired,
        main=main,
        has_controls=bool(set(CONTROLS) & set(results.methods)),
        unbeaten={
            table.title: unbeaten_controls([c for c in columns if c.group == table.title])
            for table in scores
        },
        images_wanted=images_wanted(main, reference),
        cost=diagnostics_table("Per map", diagnostics, _COST),
        cost_chart=cost_chart(main, diagnostics),
        curves=curve_charts(results),
        by_confidence=by_confidence,
        confidence_chart=confidence_chart(by_confidence, main.heading),
        diagnostics=diagnostics_table("Means", diagnostics, list(own)),
        gallery={method: best_and_worst(results, main, method) for method in results.methods},
        runs=list(runs.values()),
    )


def render(template: str, **values: Any) -> str:
    """Every value is escaped, so the user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("captum_faithful", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values)


def _coverage(results: Results) -> dict[str, list[int]]:
    """For each method, how many images are complete, have an undefined score, failed, or wait."""
    places = {image: place for place, image in enumerate(results.images)}
    coverage = {}
    for method, values, scored in zip(
        results.methods, results._values, results._scored, strict=True
    ):
        failed = np.zeros(len(places), dtype=bool)
        failed[[places[f.image] for f in results.failures if f.method in (None, method)]] = True
        done, undefined = scored.all(0), np.isnan(values).any(0)
        kinds = (done & ~undefined, done & undefined, ~done & failed, ~done & ~failed)
        coverage[method] = [int(kind.sum()) for kind in kinds]
    return coverage


def _causes(problems: Iterable[Failure | Sequence[Any]]) -> list[Cause]:
    """The most frequent first."""
    images = defaultdict(list)
    for image, method, metric, message in problems:
        images[method, metric, message].append(image)
    causes = (Cause(*key, len(names), names[:_MOST_EXAMPLES]) for key, names in images.items())
    return sorted(causes, key=lambda cause: -cause.n_images)


def write_report(
    results: Results | str | os.PathLike[str],
    *,
    reference: str | None = None,
    caption: str | None = None,
) -> Path:
    """Write report.html, four CSV files, tables.tex and a figure of maps beside the results.

    Args:
        results: What `evaluate` returned, or the folder that it wrote to.
        reference: The method that the others are set against in the paired differences. None is
            the first.
        caption: For the LaTeX tables. None names the model and the data set.

    Returns:
        The path of the page.
    """
    results = results if isinstance(results, Results) else read_results(results)
    if not (results.methods and results.metrics):
        raise ValueError(f"{results.path} holds no scores. Run 'evaluate' with this --out first.")
    reference = results.methods[0 if reference is None else find_label(reference, results.methods)]
    folder, n_images, settings = results.path.parent, len(results.images), results.settings
    diagnostics = {method: results.diagnostics(method) for method in results.methods}
    columns = report_columns(results, diagnostics)
    scores, paired = score_tables(columns, n_images), paired_tables(columns, reference, n_images)
    sheets = {
        "scores.csv": exports.score_rows(results),
        "maps.csv": exports.map_rows(results, diagnostics),
        "summary.csv": exports.summary_rows(columns),
        "failures.csv": iter([Failure._fields, *results.failures]),
    }
    for name, rows in sheets.items():
        exports.write_csv(folder / name, next(rows), rows)
    caption = caption or f"{settings['model']}, {n_images} images of {Path(settings['root']).name}."
    page = render_page(results, columns, diagnostics, scores, paired, reference)
    for name, mark, text in (
        ("tables.tex", exports.LATEX_MARK.encode(), exports.latex([*scores, *paired], caption)),
        ("report.html", PAGE_MARK, page),
    ):
        with replacing(folder / name, mark, text=True) as file:
            file.write(text)
    if (results.targets >= 0).any():
        figure = plot_maps(results)
        for kind in ("pdf", "png"):
            with (
                replacing(folder / f"maps.figure.{kind}", kind.upper().encode()) as file,
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("ignore", message="Glyph .* missing from font")
                figure.savefig(file, format=kind, dpi=150)
    return folder / "report.html"
