"""This module draws the report's charts.

A chart is a single small panel, so that it stays readable on a phone. Its title and its legend are
text on the page, where they can wrap. So no chart holds any of the user's text.
"""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ..evaluation.results import Results
from .pictures import data_url
from .tables import Column, Diagnostics, Table, estimate, metric_name

_CHART_INCHES = (3.9, 3.0)
_CHART_DPI = 170
# The methods cycle through ten colours and seven markers at once, which gives seventy pairs.
_METHOD_COLOURS = colormaps["tab10"]
# Each of matplotlib's markers has a character of the same shape, for the legend.
_MARKER_SYMBOLS = {"o": "●", "s": "■", "^": "▲", "v": "▼", "D": "◆", "P": "✚", "*": "★"}
# These metrics have curves, with these labels on the x and the y axis.
_CURVE_AXES = {
    "deletion": ("fraction of pixels removed", "confidence"),
    "insertion": ("fraction of pixels restored", "confidence"),
    "road": ("top-ranked fraction of pixels", "score"),
    "sensitivity_n": ("pixels in a set", "correlation"),
}


class Chart(NamedTuple):
    """A chart is a picture as a data URL, with the title that the page puts above it."""

    title: str
    url: str


class LegendEntry(NamedTuple):
    """An entry of the legend says how a method looks in every chart."""

    method: str
    colour: str
    symbol: str


def legend(methods: Sequence[str]) -> list[LegendEntry]:
    """Return the legend of all charts, given the results' methods in their order."""
    entries = []
    for index, method in enumerate(methods):
        style = _method_style(index)
        entries.append(LegendEntry(method, style["color"], _MARKER_SYMBOLS[style["marker"]]))
    return entries


def cost_charts(column: Column, diagnostics: Diagnostics) -> list[Chart]:
    """Return charts of each method's mean score against its seconds, and against its queries."""
    seconds_axis = _score_against_cost(column, diagnostics, "seconds")
    has_timings = any(estimate(numbers["seconds"]).n > 0 for numbers in diagnostics.values())
    if has_timings:
        seconds_axis.set_xscale("log")
        # The range is widened so that it includes a labelled power of ten. The minor ticks then
        # need no labels.
        low, high = seconds_axis.get_xlim()
        seconds_axis.set_xlim(low / 3, high * 3)
        seconds_axis.tick_params(which="minor", labelbottom=False)

    queries_axis = _score_against_cost(column, diagnostics, "queries")
    # A method may need no queries at all, and a plain logarithmic axis has no zero.
    queries_axis.set_xscale("symlog", linthresh=1)
    return [
        _finish_chart(seconds_axis, f"{column.heading} against seconds"),
        _finish_chart(queries_axis, f"{column.heading} against queries"),
    ]


def curve_charts(results: Results) -> list[Chart]:
    """Return a chart of the methods' mean curves for each metric that has a curve."""
    labels = [label for label in results.metrics if metric_name(label) in _CURVE_AXES]
    return [_curve_chart(results, label) for label in labels]


def confidence_charts(table: Table) -> list[Chart]:
    """Return the chart of a `confidence_table`, or none if no bin has enough images."""
    lines = confidence_lines(table)
    if np.isnan(lines).all():
        return []
    axis = _new_axis("confidence on the clean image", "mean score")
    for index, means in enumerate(lines):
        axis.plot(means, **_method_style(index))
    two_line_headings = [heading.replace(" to ", "\nto ") for heading in table.headings]
    axis.set_xticks(range(len(table.headings)), two_line_headings)
    return [_finish_chart(axis, table.title)]


def confidence_lines(table: Table) -> np.ndarray:
    """Return the means to draw, (methods, bins). A bin of too few images is NaN, and so a gap."""
    lines = [
        [cell.estimate.mean if cell.estimate.has_enough_images else np.nan for cell in cells]
        for cells in table.rows.values()
    ]
    return np.array(lines)


def _score_against_cost(column: Column, diagnostics: Diagnostics, cost: str) -> Axes:
    axis = _new_axis(f"{cost} per map", "mean score")
    for index, (method, values) in enumerate(column.values.items()):
        mean_cost = estimate(diagnostics[method][cost]).mean
        score = estimate(values)
        margin = score.margin if score.has_enough_images else None
        axis.errorbar(mean_cost, score.mean, margin, capsize=2, **_method_style(index))
    return axis


def _curve_chart(results: Results, label: str) -> Chart:
    """Draw each method's curve of one metric, averaged over the images."""
    name = metric_name(label)
    axis = _new_axis(*_CURVE_AXES[name])
    for index, method in enumerate(results.methods):
        x_values, curves = results.parts(method, label)  # `curves` is (images, points).
        means = [estimate(at_point).mean for at_point in curves.T]
        marker_step = max(len(x_values) // 7, 1)  # About seven markers identify a curve.
        axis.plot(x_values, means, markevery=marker_step, **_method_style(index))
    has_points = np.isfinite(axis.dataLim.x1)
    if name == "sensitivity_n" and has_points:
        axis.set_xscale("log")
    return _finish_chart(axis, label)


def _method_style(index: int) -> dict[str, Any]:
    """Return the keywords that give the method at this index the same look in every chart."""
    markers = list(_MARKER_SYMBOLS)
    return {
        "color": to_hex(_METHOD_COLOURS(index % _METHOD_COLOURS.N)),
        "marker": markers[index % len(markers)],
        "markersize": 6,
    }


def _new_axis(x_label: str, y_label: str) -> Axes:
    axis = Figure(figsize=_CHART_INCHES, layout="constrained").add_subplot()
    axis.set(xlabel=x_label, ylabel=y_label)
    axis.grid(alpha=0.3)
    return axis


def _finish_chart(axis: Axes, title: str) -> Chart:
    figure = axis.figure
    assert isinstance(figure, Figure)
    buffer = io.BytesIO()
    # The page's own background shows through, whether it is light or dark.
    figure.savefig(buffer, format="png", dpi=_CHART_DPI, transparent=True)
    return Chart(title, data_url(buffer.getvalue(), "png"))
