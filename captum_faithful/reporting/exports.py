"""CSV and LaTeX, in which the user's text stays text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from captum_common.storage import replacing
from captum_common.warnings import RunWarning, warn

from ..evaluation.results import Results
from .tables import Cell, Column, Diagnostics, Table, estimate

LATEX_MARK = r"% Needs \usepackage{booktabs}"
_PREAMBLE = (  # only for a file that no document has loaded
    r"\ifdefined\toprule\let\faithfulend\relax\else",
    r"\documentclass{article}\usepackage[landscape,margin=15mm]{geometry}\usepackage{booktabs}",
    r"\def\faithfulend{\end{document}}\begin{document}\fi",
)
_BEYOND_PDFLATEX = RunWarning(
    "The tables hold letters beyond Latin-1, which pdflatex may refuse. Use lualatex or xelatex, "
    "with a font that has them."
)
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # after \\ they would be options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """A file of the same kind is known by its first two headings."""
    with replacing(path, ",".join(header[:2]).encode(), text=True) as file:
        csv.writer(file).writerows(map(as_written, row) for row in chain([header], rows))


def as_written(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula; an apostrophe marks it as text."""
    if isinstance(value, str):
        text = value.encode(errors="backslashreplace").decode()
        return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text
    return f"{value:.9g}" if isinstance(value, float) else value


def score_rows(results: Results) -> Iterator[Sequence[Any]]:
    """A score that is not defined is nan. One that has failed, or is still to do, is empty."""
    yield "image", "method", *results.metrics
    for place, image in enumerate(results.images):
        cells = np.where(
            results._scored[..., place], results._values[..., place].astype(object), ""
        )
        for method, row in zip(results.methods, cells, strict=True):
            yield image, method, *row


def map_rows(results: Results, diagnostics: Diagnostics) -> Iterator[Sequence[Any]]:
    keys = list(dict.fromkeys(key for found in diagnostics.values() for key in found))
    names = [*results.settings["class_names"], ""]  # -1 is no class
    yield "image", "method", "target", "class", "confidence", "predicted", "label", *keys
    classes = (array.tolist() for array in (results.targets, results.predictions, results.labels))
    for place, (image, target, *others) in enumerate(zip(results.images, *classes, strict=True)):
        known = (
            target,
            names[target],
            results.confidences[place],
            *(c if c >= 0 else "" for c in others),
        )
        for method, found in diagnostics.items():
            if not np.isnan(found["seconds"][place]):
                yield image, method, *known, *(found[k][place] if k in found else "" for k in keys)


def summary_rows(columns: Sequence[Column]) -> Iterator[Sequence[Any]]:
    yield "method", "metric", "mean", "low", "high", "n"
    for column in columns:
        for method, values in column.values.items():
            mean, margin, n = estimate(values)
            yield method, column.title, mean, mean - margin, mean + margin, n


def latex(tables: Sequence[Table], caption: str) -> str:
    lines = [rf"{LATEX_MARK}. Use \input in your paper, or compile this file as it is.", *_PREAMBLE]
    for table in tables:
        rows = ([_escaped(method), *map(_cell, cells)] for method, cells in table.rows.items())
        lines += [
            "",
            r"\begin{table}[htbp]",
            r"\centering\small",
            rf"\caption{{{_escaped(f'{table.title}. {caption} {_key_to(table)}')}}}",
            rf"\begin{{tabular}}{{l{'r' * len(table.headings)}}}",
            r"\toprule",
            " & ".join(["Method", *map(_escaped, table.headings)]) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    lines += ["", r"\faithfulend"]
    if max("".join(lines)) > "\xff":
        lines.insert(1, f"% {_BEYOND_PDFLATEX}")
        warn(_BEYOND_PDFLATEX)
    return "\n".join(lines) + "\n"


def _key_to(table: Table) -> str:
    if any(cell.signed for cells in table.rows.values() for cell in cells):
        return "Paired differences with 95% intervals, bold where those leave out zero."
    return (
        "Means with 95% intervals. The best is bold, and its ties by a paired test are underlined."
    )


def _cell(cell: Cell) -> str:
    if not cell.mean:
        return "--"
    mean = rf"\mathbf{{{cell.mean}}}" if cell.bold else cell.mean
    mean = rf"\underline{{{mean}}}" if cell.tied and not cell.bold else mean
    margin = rf" \pm {cell.margin}" if cell.margin else ""
    return f"${mean}{margin}$" + (f" ($n={cell.estimate.n}$)" if cell.shows_n else "")


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(c, c if c.isprintable() else " ") for c in text)
