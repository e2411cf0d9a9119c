"""The page's charts, each as an address that holds the picture itself.

Each method's best and worst maps, over their images.

A paper's figure: a row for each image, and a column for each method.
"""

import base64
import io
import json
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from captum_common.maps import soft_map
from captum_common.plotting import shortened

from ..evaluation.database import connected
from ..evaluation.results import Results, find_label
from ..methods.table import CONTROLS
from .tables import Column, Diagnostics, Table, estimate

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


_SHOWN = 4
_WIDTH = 192
_OPACITY = 0.65


class Picture(NamedTuple):
    image: str
    class_name: str
    confidence: float
    score: float
    photo: str
    overlay: str


def best_and_worst(results: Results, column: Column, method: str) -> dict[str, list[Picture]]:
    values = column.values[method]
    known = np.flatnonzero(~np.isnan(values))
    ranked = known[
        np.argsort(-values[known] if column.higher_is_better else values[known], kind="stable")
    ]
    n_best = min(_SHOWN, (len(ranked) + 1) // 2)
    ends = {"Best": ranked[:n_best], "Worst": ranked[n_best:][::-1][:_SHOWN]}
    return {
        title: [picture(results, method, int(image), values[image]) for image in images]
        for title, images in ends.items()
        if len(images)
    }


def picture(results: Results, method: str, image: int, score: float = np.nan) -> Picture:
    (photo, boxes), heat = (
        stored_photo(results, image),
        heat_of(results, method, results.images[image]),
    )
    photo = at_page_size(photo)
    overlay = overlaid(photo, heat)
    for x0, y0, x1, y1 in boxes * photo.width / heat.shape[1]:
        corners = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        ImageDraw.Draw(photo).rectangle(corners, outline="lime", width=2)
    name = results.settings["class_names"][results.targets[image]]
    known = results.images[image], name, results.confidences[image], score
    return Picture(*known, address(photo), address(overlay))


def stored_photo(results: Results, image: int) -> tuple[Image.Image, np.ndarray]:
    """With its boxes, (n, 4), in the model's input."""
    with connected(results.path) as db:
        query = "SELECT thumbnail, boxes FROM facts WHERE image = ?"
        thumbnail, boxes = db.execute(query, (image + 1,)).fetchone()
    with Image.open(io.BytesIO(thumbnail), formats=["JPEG"]) as small:
        return small.convert("RGB"), np.reshape(json.loads(boxes or "[]"), (-1, 4))


def heat_of(results: Results, method: str, image: str) -> np.ndarray:
    return soft_map(results.map(method, image)[None, None], "positive")[0, 0].numpy()


def at_page_size(photo: Image.Image) -> Image.Image:
    return ImageOps.contain(photo, (_WIDTH, _WIDTH))


def overlaid(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    return Image.blend(photo.convert("L").convert("RGB"), colours.resize(photo.size), _OPACITY)


def address(drawn: Image.Image) -> str:
    buffer = io.BytesIO()
    drawn.save(buffer, "JPEG", quality=82)
    return data_address(buffer.getvalue(), "jpeg")


_INCHES = 1.5


def plot_maps(
    results: Results, images: int | Sequence[str] = 6, methods: Sequence[str] | None = None
) -> Figure:
    """Draw stored maps side by side. Each shows its positive part, scaled to its own peak.

    Args:
        results: What `evaluate` or `read_results` returned.
        images: Their names, or how many from the start of the seeded sample. The first 16 are
            stored at the model's size, and the others at up to 128 pixels.
        methods: None is all but the controls.

    Examples:
        >>> plot_maps(results, images=4).savefig("maps.pdf")
    """
    seen = [
        name for name, target in zip(results.images, results.targets, strict=True) if target >= 0
    ]
    names = seen[:images] if isinstance(images, int) else list(images)
    if unknown := set(names) - set(seen) or not names:
        raise ValueError(
            f"The results have no such images ({unknown}). Their names are in .images."
        )
    methods = methods or [m for m in results.methods if m not in CONTROLS] or results.methods
    labels = [results.methods[find_label(method, results.methods)] for method in methods]
    size = _INCHES * (len(labels) + 1) + 1, _INCHES * len(names) + 0.4
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(names), len(labels) + 1, squeeze=False)
    for (first, *others), name in zip(grid, names, strict=True):
        place = results.images.index(name)
        photo = stored_photo(results, place)[0]
        extent = first.imshow(photo).get_extent()
        title = results.settings["class_names"][results.targets[place]].split(",")[0]
        first.set_ylabel(textwrap.shorten(title, 22, placeholder="…"), fontsize=8, parse_math=False)
        for axis, label in zip(others, labels, strict=True):
            axis.imshow(photo.convert("L"), cmap="gray", vmin=0, vmax=255)
            try:
                heat = heat_of(results, label, name)
                axis.imshow(heat, "inferno", alpha=0.65, extent=extent)
                axis.set_xlabel("" if heat.any() else "nothing positive", fontsize=8)
            except ValueError:
                axis.set_xlabel("no map", fontsize=8)
    for axis, title in zip(grid[0], ["Image", *labels], strict=True):
        axis.set_title(textwrap.fill(title, 20), fontsize=9, parse_math=False)
    for axis in grid.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    bar = figure.colorbar(ScalarMappable(cmap="inferno"), ax=grid, shrink=0.4, pad=0.01, alpha=0.65)
    bar.set_label("share of the map's peak", fontsize=8)
    bar.ax.tick_params(labelsize=7)
    return figure
