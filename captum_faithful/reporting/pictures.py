"""This module draws pictures: the figure of maps, and the photos and maps of a page.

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
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from captum_common.maps import soft_map

from ..evaluation.database import connected
from ..evaluation.results import Results, find_label
from ..methods.table import CONTROLS
from .tables import Column

# A map is drawn in these colours over its photo, which is grey and still shows through.
_HEAT_COLOURS = "inferno"
_HEAT_OPACITY = 0.65
_HEAT_PIXELS = 224  # A page holds a map at no more than this size.
_MAP_INCHES = 1.5  # This is the side of each panel of `plot_maps`.

_GALLERY_LENGTH = 4  # The page shows this many of a method's best maps, and of its worst.


class ScoredMap(NamedTuple):
    """A scored map is an entry of the report's gallery: a photo, its map and their caption."""

    image_name: str
    class_name: str
    confidence: float
    score: float
    photo_url: str
    heat_url: str | None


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


def best_and_worst(results: Results, column: Column, method: str) -> dict[str, list[ScoredMap]]:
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
            gallery[title] = [_scored_map(results, method, i, scores[i]) for i in images]
    return gallery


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


def jpeg_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return data_url(buffer.getvalue(), "jpeg")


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


def _scored_map(results: Results, method: str, image_index: int, score: float) -> ScoredMap:
    return ScoredMap(
        image_name=results.images[image_index],
        class_name=_target_name(results, image_index),
        confidence=results.confidences[image_index],
        score=score,
        photo_url=stored_photo_url(results, image_index),
        heat_url=heat_url(results, method, image_index),
    )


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


def data_url(content: bytes, image_format: str) -> str:
    """Return an image file's content as a URL, given a format such as "png"."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
