"""This module draws a report's pictures: the figure of maps, the gallery and the charts.

The page is a single file, so its pictures are returned as data URLs, which hold the image itself.
Text that comes from the user is drawn with `parse_math=False`, since it may hold dollar signs.
"""

import base64
import io
import json
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from captum_common.maps import soft_map
from captum_common.plotting import shortened

from ..evaluation.database import connected
from ..evaluation.results import Results, find_label
from ..methods.table import CONTROLS
from .tables import Column, Diagnostics, Table, estimate, metric_name

# A map is drawn in these colours over its photo, which is grey and still shows through.
_HEAT_COLOURS = "inferno"
_HEAT_OPACITY = 0.65
_HEAT_PIXELS = 224  # A page holds a map at no more than this size.
_MAP_INCHES = 1.5  # This is the side of each panel of `plot_maps`.

_GALLERY_LENGTH = 4  # The page shows this many of a method's best maps, and of its worst.
_GALLERY_PIXELS = 192  # This is the longer side of a photo on the page.

_CHART_HEIGHT_INCHES = 3.6
_CURVES_PER_CHART = 2
# The methods cycle through ten colours and seven markers at once, which gives seventy pairs.
_METHOD_COLOURS = colormaps["tab10"]
_METHOD_MARKERS = "os^vDPX"
# These metrics have curves, with these labels on the x and the y axis.
_CURVE_AXES = {
    "deletion": ("fraction of pixels removed", "confidence"),
    "insertion": ("fraction of pixels restored", "confidence"),
    "road": ("top-ranked fraction of pixels", "score"),
    "sensitivity_n": ("pixels in a set", "correlation"),
}


class Picture(NamedTuple):
    """A picture is one map as a page shows it: the photo, the overlay and their caption."""

    image_name: str
    class_name: str
    confidence: float
    score: float
    photo_url: str
    overlay_url: str


def plot_maps(
    results: Results, images: int | Sequence[str] = 6, methods: Sequence[str] | None = None
) -> Figure:
    """Draw stored maps side by side, with a row for each image and a column for each method.

    Each map shows its positive part, scaled to its own peak.

    Args:
        results: What `evaluate` or `read_results` returned.
        images: The images' names, or a number n for the first n images that were evaluated. The
            results store the first 16 at the model's input size, and the rest at up to 128 pixels.
        methods: The methods to show. None shows all but the controls, which are maps that never ask
            the model, such as random noise.

    Examples:
        >>> plot_maps(results, images=4).savefig("maps.pdf")
    """
    image_names = _images_to_plot(results, images)
    labels = _methods_to_plot(results, methods)
    titles = ["Image", *labels]

    # The extra width is for the colour bar, and the extra height for the titles.
    width = _MAP_INCHES * len(titles) + 1
    height = _MAP_INCHES * len(image_names) + 0.4
    figure = Figure(figsize=(width, height), layout="constrained")
    grid = figure.subplots(len(image_names), len(titles), squeeze=False)
    for row, image_name in zip(grid, image_names, strict=True):
        _draw_map_row(row, results, image_name, labels)
    for axis, title in zip(grid[0], titles, strict=True):
        axis.set_title(textwrap.fill(title, 20), fontsize=9, parse_math=False)
    for axis in grid.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)

    colours = ScalarMappable(cmap=_HEAT_COLOURS)
    bar = figure.colorbar(colours, ax=grid, shrink=0.4, pad=0.01, alpha=_HEAT_OPACITY)
    bar.set_label("share of the map's peak", fontsize=8)
    bar.ax.tick_params(labelsize=7)
    return figure


def best_and_worst(results: Results, column: Column, method: str) -> dict[str, list[Picture]]:
    """Return pictures of a method's "Best" and "Worst" maps by one score. No image is in both."""
    scores = column.values[method]
    scored_images = np.flatnonzero(~np.isnan(scores)).tolist()
    ranking = sorted(scored_images, key=lambda i: scores[i], reverse=column.higher_is_better)
    n_best = min(_GALLERY_LENGTH, math.ceil(len(ranking) / 2))
    best = ranking[:n_best]
    worst_first = list(reversed(ranking[n_best:]))
    worst = worst_first[:_GALLERY_LENGTH]

    gallery = {}
    for title, images in [("Best", best), ("Worst", worst)]:
        if images:
            gallery[title] = [map_picture(results, method, i, scores[i]) for i in images]
    return gallery


def map_picture(results: Results, method: str, image_index: int, score: float = np.nan) -> Picture:
    """Return the picture of one stored map. The photo shows the image's boxes, if it has any."""
    image_name = results.images[image_index]
    photo, boxes = _stored_photo(results, image_index)
    heat = heat_map(results, method, image_name)
    photo = at_page_size(photo)
    overlay = overlaid(photo, heat)

    # The boxes are in the pixels of the model's input, as the map is.
    for x0, y0, x1, y1 in boxes * photo.width / heat.shape[1]:
        # A box ends before x1 and y1, but PIL's rectangle includes its second corner.
        corners = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        ImageDraw.Draw(photo).rectangle(corners, outline="lime", width=2)
    return Picture(
        image_name=image_name,
        class_name=_target_name(results, image_index),
        confidence=results.confidences[image_index],
        score=score,
        photo_url=jpeg_url(photo),
        overlay_url=jpeg_url(overlay),
    )


def stored_photo_url(results: Results, image_index: int) -> str:
    """Return the stored copy of the model's input, with any boxes drawn on it in green."""
    photo, boxes = _stored_photo(results, image_index)
    # The boxes are in the pixels of the model's input.
    _, input_width = results.settings["preprocessing"]["size"]
    for x0, y0, x1, y1 in boxes * photo.width / input_width:
        # A box ends before x1 and y1, but PIL's rectangle includes its second corner.
        corners = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        ImageDraw.Draw(photo).rectangle(corners, outline="lime", width=2)
    return jpeg_url(photo)


def heat_url(results: Results, method: str, image_index: int) -> str | None:
    """Return a stored map's colours, to lay over its photo, or None if the image has no map."""
    try:
        heat = heat_map(results, method, results.images[image_index])
    except ValueError:
        return None
    rgba = colormaps[_HEAT_COLOURS](heat, bytes=True)
    colours = Image.fromarray(rgba[..., :3])
    colours.thumbnail((_HEAT_PIXELS, _HEAT_PIXELS))
    return jpeg_url(colours)


def heat_map(results: Results, method: str, image_name: str) -> np.ndarray:
    """Return the positive part of a stored map, (H, W), scaled to a peak of 1."""
    raw_map = results.map(method, image_name)
    return soft_map(raw_map[None, None], "positive")[0, 0].numpy()


def at_page_size(photo: Image.Image) -> Image.Image:
    return ImageOps.contain(photo, (_GALLERY_PIXELS, _GALLERY_PIXELS))


def overlaid(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    """Return the photo in grey, under the colours of a map whose values lie in [0, 1]."""
    rgba = colormaps[_HEAT_COLOURS](heat, bytes=True)
    colours = Image.fromarray(rgba[..., :3]).resize(photo.size)
    grey = photo.convert("L").convert("RGB")
    return Image.blend(grey, colours, _HEAT_OPACITY)


def jpeg_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return _data_url(buffer.getvalue(), "jpeg")


def cost_chart(column: Column, diagnostics: Diagnostics) -> str:
    """Return a chart of each method's mean score against its seconds, and against its queries."""
    methods = list(column.values)
    figure, (seconds_axis, queries_axis) = _new_chart(n_panels=2)
    for cost, axis in [("seconds", seconds_axis), ("queries", queries_axis)]:
        for index, method in enumerate(methods):
            mean_cost = estimate(diagnostics[method][cost]).mean
            score = estimate(column.values[method])
            style = _method_style(index)
            axis.errorbar(mean_cost, score.mean, score.margin, capsize=2, linestyle="", **style)
        _label_axes(axis, f"{cost} per map", column.heading)

    # A method may need no queries at all, and a plain logarithmic axis has no zero.
    queries_axis.set_xscale("symlog", linthresh=1)
    has_timings = any(estimate(numbers["seconds"]).n > 0 for numbers in diagnostics.values())
    if has_timings:
        seconds_axis.set_xscale("log")
        # The range is widened so that it includes a labelled power of ten. The minor ticks then
        # need no labels.
        low, high = seconds_axis.get_xlim()
        seconds_axis.set_xlim(low / 3, high * 3)
        seconds_axis.tick_params(which="minor", labelbottom=False)
    return _finish_chart(figure, methods)


def curve_charts(results: Results) -> list[str]:
    """Return charts of the methods' mean curves, with a panel for each metric that has one."""
    labels = [label for label in results.metrics if metric_name(label) in _CURVE_AXES]
    charts = []
    for start in range(0, len(labels), _CURVES_PER_CHART):
        chart_labels = labels[start : start + _CURVES_PER_CHART]
        figure, axes = _new_chart(n_panels=len(chart_labels))
        for axis, label in zip(axes, chart_labels, strict=True):
            _draw_mean_curves(axis, results, label)
        charts.append(_finish_chart(figure, results.methods))
    return charts


def confidence_chart(table: Table, score_heading: str) -> str:
    """Return a chart of a `confidence_table`, with a line for each method."""
    figure, (axis,) = _new_chart(n_panels=1)
    for index, cells in enumerate(table.rows.values()):
        axis.plot([cell.estimate.mean for cell in cells], **_method_style(index))
    axis.set_xticks(range(len(table.headings)), table.headings)
    _label_axes(axis, "confidence on the clean image", score_heading)
    return _finish_chart(figure, list(table.rows))


@contextmanager
def ignoring_missing_glyphs() -> Iterator[None]:
    """Silence matplotlib's warnings that its font lacks some characters of the user's text."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield


def _images_to_plot(results: Results, images: int | Sequence[str]) -> list[str]:
    # The target is -1 for an image whose evaluation has failed, or has not run yet.
    available = [
        name for name, target in zip(results.images, results.targets, strict=True) if target >= 0
    ]
    names = available[:images] if isinstance(images, int) else list(images)
    unknown = set(names) - set(available)
    if unknown or not names:
        raise ValueError(
            f"The results have no such images ({unknown or names}). Their names are in .images."
        )
    return names


def _methods_to_plot(results: Results, methods: Sequence[str] | None) -> Sequence[str]:
    if methods:
        return [results.methods[find_label(method, results.methods)] for method in methods]
    real_methods = [method for method in results.methods if method not in CONTROLS]
    return real_methods if real_methods else results.methods


def _draw_map_row(
    axes: Sequence[Axes], results: Results, image_name: str, methods: Sequence[str]
) -> None:
    """Draw the photo on the first of the axes, and each method's map on one of the others."""
    photo_axis, *map_axes = axes
    image_index = results.images.index(image_name)
    photo, _boxes = _stored_photo(results, image_index)
    extent = photo_axis.imshow(photo).get_extent()
    # ImageNet's class names are lists of synonyms, such as "tabby, tabby cat".
    first_synonym = _target_name(results, image_index).split(",")[0]
    class_name = textwrap.shorten(first_synonym, 22, placeholder="…")
    photo_axis.set_ylabel(class_name, fontsize=8, parse_math=False)

    for axis, method in zip(map_axes, methods, strict=True):
        axis.imshow(photo.convert("L"), cmap="gray", vmin=0, vmax=255)
        try:
            heat = heat_map(results, method, image_name)
        except ValueError:
            axis.set_xlabel("no map", fontsize=8)
            continue
        axis.imshow(heat, _HEAT_COLOURS, alpha=_HEAT_OPACITY, extent=extent)
        axis.set_xlabel("" if heat.any() else "nothing positive", fontsize=8)


def _target_name(results: Results, image_index: int) -> str:
    return results.settings["class_names"][results.targets[image_index]]


def _stored_photo(results: Results, image_index: int) -> tuple[Image.Image, np.ndarray]:
    """Return an image's thumbnail, and its boxes, (n, 4), in the pixels of the model's input."""
    image_id = image_index + 1  # The database counts from 1.
    with connected(results.path) as db:
        query = "SELECT thumbnail, boxes FROM facts WHERE image = ?"
        jpeg, boxes_json = db.execute(query, (image_id,)).fetchone()
    boxes = json.loads(boxes_json) if boxes_json else []
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as thumbnail:
        return thumbnail.convert("RGB"), np.reshape(boxes, (-1, 4))


def _draw_mean_curves(axis: Axes, results: Results, label: str) -> None:
    """Draw each method's curve of one metric, averaged over the images."""
    for index, method in enumerate(results.methods):
        x_values, curves = results.parts(method, label)  # `curves` is (images, points).
        means = [estimate(at_point).mean for at_point in curves.T]
        marker_step = max(len(x_values) // 7, 1)  # About seven markers identify a curve.
        axis.plot(x_values, means, markevery=marker_step, **_method_style(index))
    name = metric_name(label)
    has_points = np.isfinite(axis.dataLim.x1)
    if name == "sensitivity_n" and has_points:
        axis.set_xscale("log")
    x_label, y_label = _CURVE_AXES[name]
    _label_axes(axis, x_label, y_label)
    axis.set_title(label, fontsize=10, parse_math=False)


def _method_style(index: int) -> dict[str, Any]:
    """Return the keywords that give the method at this index the same look in every chart."""
    return {
        "color": _METHOD_COLOURS(index % _METHOD_COLOURS.N),
        "marker": _METHOD_MARKERS[index % len(_METHOD_MARKERS)],
        "markersize": 5,
    }


def _new_chart(n_panels: int) -> tuple[Figure, list[Axes]]:
    width = 2.8 + 4 * n_panels  # The first term is for the legend.
    figure = Figure(figsize=(width, _CHART_HEIGHT_INCHES), layout="constrained")
    figure.subplots(1, n_panels)
    return figure, figure.axes


def _label_axes(axis: Axes, x_label: str, y_label: str) -> None:
    axis.set_xlabel(x_label)
    axis.set_ylabel(shortened(y_label, 44), parse_math=False)
    axis.grid(alpha=0.3)


def _finish_chart(figure: Figure, methods: Sequence[str]) -> str:
    """Add a legend of the methods, and return the chart as a data URL."""
    # The legend's symbols come from empty lines, so that they look alike in every kind of chart.
    symbols = []
    for index in range(len(methods)):
        symbols += figure.axes[0].plot([], [], **_method_style(index))
    names = [shortened(method, 60) for method in methods]
    legend = figure.legend(symbols, names, loc="outside right center", fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)

    # The figure grows if the legend has many lines, or names of over 25 characters.
    legend_inches = 0.2 * len(methods)
    figure.set_figheight(max(_CHART_HEIGHT_INCHES, legend_inches))
    longest_name = max(len(name) for name in names)
    extra_characters = max(longest_name - 25, 0)
    figure.set_figwidth(figure.get_figwidth() + 0.06 * extra_characters)

    buffer = io.BytesIO()
    with ignoring_missing_glyphs():
        figure.savefig(buffer, format="png", dpi=130)
    return _data_url(buffer.getvalue(), "png")


def _data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
