"""This module exports results as CSV files and LaTeX tables.

Names of images, classes and methods come from the user. They are escaped, so that neither a
spreadsheet nor LaTeX takes them for code.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from captum_common.storage import replacing
from captum_common.warnings import RunWarning, warn

from ..evaluation.results import Results
from .tables import Cell, Column, Diagnostics, Table, diagnostic_names, estimate

# A spreadsheet runs a cell that starts like this as a formula.
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")

# Our LaTeX files start with this mark. An existing file without it is never overwritten.
LATEX_MARK = r"% Needs \usepackage{booktabs}"
# The package booktabs defines \toprule. If that exists, a paper's preamble has run, and the paper
# has included this file. If not, these lines begin a document, and \faithfulend, on the file's last
# line, ends it.
_PREAMBLE = (
    r"\ifdefined\toprule\let\faithfulend\relax\else",
    r"\documentclass{article}\usepackage[landscape,margin=15mm]{geometry}\usepackage{booktabs}",
    r"\def\faithfulend{\end{document}}\begin{document}\fi",
)
_LAST_LATIN_1_CHARACTER = "\xff"
_BEYOND_PDFLATEX = (
    "The tables hold letters beyond Latin-1, which pdflatex may refuse. Use lualatex or xelatex, "
    "with a font that has them."
)
_LATEX_ESCAPES = {
    "&": r"\&",
    "%": r"\%",
    "$": r"\$",
    "#": r"\#",
    "_": r"\_",
    "{": r"\{",
    "}": r"\}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    # A row ends with \\, and LaTeX would read a next row that starts with [ or * as \\[...] or \\*.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file. An existing file is replaced only if it has the same first headings."""
    with replacing(path, csv_mark(header), text=True) as file:
        writer = csv.writer(file)
        writer.writerow(csv_cell(heading) for heading in header)
        for row in rows:
            writer.writerow(csv_cell(value) for value in row)


def csv_mark(header: Sequence[str]) -> bytes:
    """Return the first two headings, by which a CSV file of this kind is recognised."""
    return ",".join(header[:2]).encode()


def csv_cell(value: object) -> str:
    """Return a value as a cell's text. Text that looks like a formula gets an apostrophe first."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.9g}"
    if not isinstance(value, str):
        return str(value)
    # A file's name may hold bytes that are not valid UTF-8.
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if _FORMULA_START.match(text) else text


def write_scores(path: Path, results: Results, columns: Sequence[Column]) -> None:
    """Write a row for each image and method, with the metrics and then the derived scores.

    A score that is not defined is written as nan. The cell is empty if the metric has failed, or
    has not run yet.
    """
    by_title = {column.title: column for column in columns}
    metric_columns = [by_title[label] for label in results.metrics]
    derived_columns = [column for column in columns if column.sources]
    ordered_columns = metric_columns + derived_columns
    header = ["image", "method", *(column.title for column in ordered_columns)]
    write_csv(path, header, _score_rows(results, ordered_columns))


def write_maps(path: Path, results: Results, diagnostics: Diagnostics) -> None:
    """Write a row for each map, with its image's classes and its method's diagnostics."""
    names = diagnostic_names(diagnostics)
    header = ["image", "method", "target", "class", "confidence", "predicted", "label", *names]
    write_csv(path, header, _map_rows(results, diagnostics, names))


def write_summary(path: Path, columns: Sequence[Column]) -> None:
    """Write each method's mean of each score, with the ends of its 95% interval."""
    rows = []
    for column in columns:
        for method, values in column.values.items():
            mean, margin, n = estimate(values)
            rows.append([method, column.title, mean, mean - margin, mean + margin, n])
    write_csv(path, ["method", "metric", "mean", "low", "high", "n"], rows)


def write_latex(path: Path, tables: Sequence[Table], caption: str) -> None:
    """Write the tables as a file that can be compiled by itself, or included in a paper."""
    body = list(_PREAMBLE)
    for table in tables:
        body += ["", *_latex_table(table, caption)]
    body += ["", r"\faithfulend"]

    comments = [rf"{LATEX_MARK}. Use \input in your paper, or compile this file as it is."]
    if any(character > _LAST_LATIN_1_CHARACTER for character in "".join(body)):
        comments.append(f"% {_BEYOND_PDFLATEX}")
        warn(RunWarning(_BEYOND_PDFLATEX))
    with replacing(path, LATEX_MARK.encode(), text=True) as file:
        file.write("\n".join(comments + body) + "\n")


def _score_rows(results: Results, columns: Sequence[Column]) -> Iterator[list[object]]:
    scored_flags = [_is_scored(results, column) for column in columns]
    for image_index, image in enumerate(results.images):
        for method_index, method in enumerate(results.methods):
            cells = [
                float(column.values[method][image_index])
                if is_scored[method_index, image_index]
                else ""
                for column, is_scored in zip(columns, scored_flags, strict=True)
            ]
            yield [image, method, *cells]


def _is_scored(results: Results, column: Column) -> np.ndarray:
    """Return whether the results hold every metric that a column needs, (methods, images)."""
    labels = column.sources or (column.title,)
    metric_indices = [results.metrics.index(label) for label in labels]
    return np.all(results._scored[:, metric_indices], axis=1)


def _map_rows(
    results: Results, diagnostics: Diagnostics, names: Sequence[str]
) -> Iterator[list[object]]:
    for index, image in enumerate(results.images):
        class_cells = _class_cells(results, index)
        for method, numbers in diagnostics.items():
            # A map that was never made has no timing.
            has_map = not np.isnan(numbers["seconds"][index])
            if has_map:
                number_cells = [numbers[name][index] if name in numbers else "" for name in names]
                yield [image, method, *class_cells, *number_cells]


def _class_cells(results: Results, image_index: int) -> list[object]:
    """Return an image's cells under "target", "class", "confidence", "predicted" and "label"."""
    target = results.targets[image_index]
    predicted = results.predictions[image_index]
    label = results.labels[image_index]
    # The results hold -1 where there is no class.
    return [
        target,
        results.settings["class_names"][target] if target >= 0 else "",
        results.confidences[image_index],
        predicted if predicted >= 0 else "",
        label if label >= 0 else "",
    ]


def _latex_table(table: Table, caption: str) -> list[str]:
    """Return the lines of one table."""
    full_caption = _latex_text(f"{table.title}. {caption} {_legend(table)}")
    alignments = "l" + "r" * len(table.headings)
    headings = [_latex_text(heading) for heading in table.headings]
    rows = [
        _latex_row(_latex_text(method), [_latex_cell(cell) for cell in cells])
        for method, cells in table.rows.items()
    ]
    return [
        r"\begin{table}[htbp]",
        r"\centering\small",
        r"\caption{" + full_caption + "}",
        r"\begin{tabular}{" + alignments + "}",
        r"\toprule",
        _latex_row("Method", headings),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]


def _legend(table: Table) -> str:
    """Return the sentence that tells a reader what the table's numbers and marks mean."""
    for cells in table.rows.values():
        shows_differences = any(cell.signed for cell in cells)
        if shows_differences:
            return "Paired differences with 95% intervals, bold where those leave out zero."
    return (
        "Means with 95% intervals. The best is bold, and its ties by a paired test are underlined."
    )


def _latex_row(first_cell: str, cells: Sequence[str]) -> str:
    return " & ".join([first_cell, *cells]) + r" \\"


def _latex_cell(cell: Cell) -> str:
    if cell.mean == "":
        return "--"
    if cell.bold:
        formula = r"\mathbf{" + cell.mean + "}"
    elif cell.tied:
        formula = r"\underline{" + cell.mean + "}"
    else:
        formula = cell.mean
    if cell.margin:
        formula += rf" \pm {cell.margin}"
    # Where there is no margin, the number of images says why.
    if cell.shows_n or not cell.margin:
        return f"${formula}$ ($n={cell.estimate.n}$)"
    return f"${formula}$"


def _latex_text(text: str) -> str:
    """Escape LaTeX's special characters, and replace each unprintable character by a space."""
    printable = [character if character.isprintable() else " " for character in text]
    return "".join(_LATEX_ESCAPES.get(character, character) for character in printable)
