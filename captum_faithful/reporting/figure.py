"""A paper's figure: a row for each image, and a column for each method."""

import textwrap
from collections.abc import Sequence

from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from ..evaluation.results import Results, find_label
from ..methods.table import CONTROLS
from .gallery import heat_of, stored_photo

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
