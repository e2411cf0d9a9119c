"""The page's charts, each as an address that holds the picture itself."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from captum_common.plotting import shortened

from ..evaluation.results import Results
from .columns import Column, Diagnostics
from .tables import Table, estimate

# What is along each axis.
_CURVES = {
    "deletion": ("fraction of pixels removed", "confidence"),
    "insertion": ("fraction of pixels restored", "confidence"),
    "road": ("top-ranked fraction of pixels", "score"),
    "sensitivity_n": ("pixels in a set", "correlation"),
}


def data_address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def cost_chart(column: Column, diagnostics: Diagnostics) -> str:
    figure, axes = _figure(2)
    for axis, cost in zip(axes, ("seconds", "queries"), strict=True):
        for method, style in _styles(list(column.values)):
            x, y = estimate(diagnostics[method][cost]).mean, estimate(column.values[method])
            axis.errorbar(x, y.mean, y.margin, capsize=2, **style | {"linestyle": ""})
        if cost == "queries":  # of which a method may need none
            axis.set_xscale("symlog", linthresh=1)
        elif any(estimate(found[cost]).n for found in diagnostics.values()):
            axis.set_xscale("log")
            low, high = axis.get_xlim()
            axis.set_xlim(low / 3, high * 3)  # so that whole powers of ten label it
            axis.tick_params(which="minor", labelbottom=False)
        _label(axis, f"{cost} per map", column.heading)
    return _finished(figure, list(column.values))


def curve_charts(results: Results) -> list[str]:
    """Two metrics to a picture."""
    labels = [label for label in results.metrics if label.partition(":")[0] in _CURVES]
    charts = []
    for pair in (labels[start : start + 2] for start in range(0, len(labels), 2)):
        figure, axes = _figure(len(pair))
        for axis, label in zip(axes, pair, strict=True):
            for method, style in _styles(results.methods):
                levels, values = results.parts(method, label)
                means = [estimate(at_level).mean for at_level in values.T]
                axis.plot(levels, means, markevery=max(len(levels) // 7, 1), **style)
            if label.startswith("sensitivity_n") and np.isfinite(axis.dataLim.x1):
                axis.set_xscale("log")
            _label(axis, *_CURVES[label.partition(":")[0]])
            axis.set_title(label, fontsize=10, parse_math=False)
        charts.append(_finished(figure, results.methods))
    return charts


def confidence_chart(table: Table, heading: str) -> str:
    figure, (axis,) = _figure(1)
    for method, style in _styles(list(table.rows)):
        axis.plot([cell.estimate.mean for cell in table.rows[method]], **style)
    axis.set_xticks(range(len(table.headings)), table.headings)
    _label(axis, "confidence on the clean image", heading)
    return _finished(figure, list(table.rows))


def _styles(methods: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Ten colours and seven markers tell seventy methods apart."""
    colours = cycle(map(colormaps["tab10"], range(10)))
    for method, colour, marker in zip(methods, colours, cycle("os^vDPX"), strict=False):
        yield method, {"color": colour, "marker": marker, "markersize": 5}


def _figure(n_panels: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(2.8 + 4 * n_panels, 3.6), layout="constrained")
    return figure, figure.subplots(1, n_panels, squeeze=False)[0]


def _label(axis: Any, x: str, y: str) -> None:
    axis.set_xlabel(x)
    axis.set_ylabel(shortened(y, 44), parse_math=False)
    axis.grid(alpha=0.3)


def _finished(figure: Figure, methods: Sequence[str]) -> str:
    axis = figure.axes[0]
    handles = [axis.plot([], [], **style)[0] for _, style in _styles(methods)]
    names = [shortened(method, 60) for method in methods]
    legend = figure.legend(handles, names, loc="outside right center", fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_figheight(max(3.6, 0.2 * len(methods)))
    figure.set_figwidth(figure.get_figwidth() + 0.06 * max(max(map(len, names)) - 25, 0))
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        figure.savefig(buffer, format="png", dpi=130)
    return data_address(buffer.getvalue(), "png")
