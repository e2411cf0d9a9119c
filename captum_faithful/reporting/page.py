"""The HTML page: one file, with no scripts and nothing to fetch."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ..evaluation.database import connected
from ..evaluation.results import Failure, Results, read_problems
from ..methods.table import CONTROLS
from . import charts
from .columns import UNFITTED, Column, Diagnostics, headline
from .gallery import best_and_worst
from .tables import Table, confidence_table, diagnostics_table
from .verdicts import accuracy_sentence, images_wanted, unbeaten_controls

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
        cost_chart=charts.cost_chart(main, diagnostics),
        curves=charts.curve_charts(results),
        by_confidence=by_confidence,
        confidence_chart=charts.confidence_chart(by_confidence, main.heading),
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
