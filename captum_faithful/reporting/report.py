"""`write_report`."""

import os
import warnings
from pathlib import Path

from captum_common.files import replacing

from ..evaluation.results import Failure, Results, find_label, read_results
from . import exports
from .columns import report_columns
from .figure import plot_maps
from .page import PAGE_MARK, render_page
from .tables import paired_tables, score_tables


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
