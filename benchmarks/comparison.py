"""Score one method at a time with `evaluate`, and print the methods' scores side by side.

Each method is a row of a table, and has a results folder of its own in the cache. The tables are
printed here, since the manual gives standard errors, whereas `write_report` gives 95% intervals.
"""

import argparse
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.stats import sem
from torch import Tensor, nn

from captum_faithful import Dataset, LoadedModel, Results, evaluate, read_image, register_method
from captum_faithful.datasets import Sample

from .protocol import load_inputs

Columns = dict[str, np.ndarray]  # Each has one value for every image in `Results.images`.
Scores = dict[str, float]  # The keys are the titles of a table's columns.
Row = dict[str, Scores]  # The keys are the names of images.

CURVE_TITLES = ("deletion", "insertion", "ins - del")
_LARGEST_SCORE = 20  # A larger mean, such as a number of queries, is printed without decimals.
_SHEET_COLUMNS = 12


class Curves(NamedTuple):
    """A protocol's deletion and insertion are named as `evaluate` takes them."""

    deletion: str
    insertion: str

    def columns(self, results: Results, method: str) -> Columns:
        """Return the areas under the two curves, and their difference."""
        deletion = results.scores(method, self.deletion)
        insertion = results.scores(method, self.insertion)
        return {"deletion": deletion, "insertion": insertion, "ins - del": insertion - deletion}


# The reference figures of the papers' authors were measured with these curves.
RESNET_CURVES = Curves("deletion:steps=14", "insertion:steps=14,kernel_size=11,sigma=5")
VIT_CURVES = Curves("deletion:steps=14,baselines=black", "insertion:steps=14")


def row_folder(arguments: argparse.Namespace, benchmark: str, row_name: str) -> Path:
    """Return the folder for a row's results. With --again, delete what it holds."""
    folder = arguments.cache / "results" / benchmark / row_name
    if arguments.again and folder.exists():
        shutil.rmtree(folder)
    return folder


def evaluate_method(
    method: str, metrics: Sequence[str], model: LoadedModel, samples: Sequence[Sample], out: Path
) -> Results:
    """Explain and score each image's predicted class, with seed 0, unless `out` has done so."""
    # With this layout, `evaluate` applies no EXIF rotation, and so agrees with `load_inputs`.
    dataset = Dataset("imagenet", samples[0].path.parent, samples)
    results = evaluate(
        dataset, model, method, metrics, out=out, controls=False, retry=True, batch_size=1
    )
    stop_at_failure(results)
    return results


def stop_at_failure(results: Results) -> None:
    """End the program if anything has failed, since the means would then lack some images."""
    if results.failures:
        failure = results.failures[0]
        raise SystemExit(f"{failure.method} failed on {failure.image}: {failure.message}")


class FunctionExplainer:
    """This lets `register_method` take a function from a model and one image to a map (H, W)."""

    def __init__(self, make_map: Callable[[nn.Module, Tensor], Tensor], network: nn.Module) -> None:
        self._make_map = make_map
        self._network = network

    @torch.no_grad()
    def attribute(self, inputs: Tensor, target: int) -> Tensor:
        return self._make_map(self._network, inputs.detach())[None, None]


def register_finished_maps(
    maps: Sequence[np.ndarray], model: LoadedModel, samples: Sequence[Sample]
) -> str:
    """Register a method that answers each sample with its map (H, W), and return its name.

    That is how `evaluate` scores maps which were made elsewhere.
    """
    images = load_inputs(model, *samples)

    def look_up(network: nn.Module, image: Tensor) -> Tensor:
        # A method is not told an image's name, so the image is recognised by its pixels.
        distances = (images - image).abs().sum((1, 2, 3))
        return torch.from_numpy(maps[int(distances.argmin())])

    name = "finished-maps"
    register_method(name, partial(FunctionExplainer, look_up))
    return name


def make_row(columns: Columns, results: Results, samples: Sequence[Sample]) -> Row:
    """Return the scores of these samples. The results may hold more, and in another order."""
    row = {}
    for sample in samples:
        position = results.images.index(sample.name)
        row[sample.name] = {title: float(values[position]) for title, values in columns.items()}
    return row


def column(row: Row, title: str, images: Sequence[str] | None = None) -> np.ndarray:
    """Return one score of these images, or of all the row's. It is NaN where an image lacks it."""
    if images is None:
        images = list(row)
    return np.array([row[image].get(title, np.nan) for image in images])


def print_table(
    rows: Mapping[str, Row], titles: Sequence[str], images: Sequence[str] | None = None
) -> None:
    """Print the means in Markdown. Given `images`, leave out the rows that lack any of them."""
    print()
    print_heading(["images", *titles])
    for name, row in rows.items():
        shown_images = list(row) if images is None else images
        if all(image in row for image in shown_images):
            means = [column(row, title, shown_images).mean() for title in titles]
            print_cells([name, len(shown_images), *map(_format_mean, means)])


def print_heading(titles: Sequence[str]) -> None:
    """Begin a table in Markdown. Its first column holds the rows' names, and has no title."""
    print(f"| | {' | '.join(titles)} |")
    print("|" + "---|" * (len(titles) + 1))


def print_cells(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_paired(rows: Mapping[str, Row], first: str, second: str, *titles: str) -> None:
    """Print two rows' mean differences, with standard errors, on the images that both have."""
    if first not in rows or second not in rows:
        return
    images = [image for image in rows[first] if image in rows[second]]
    if len(images) < 2:
        return
    for title in titles:
        first_scores = column(rows[first], title, images)
        second_scores = column(rows[second], title, images)
        differences = first_scores - second_scores
        ratio = first_scores.mean() / second_scores.mean()
        print(
            f"{first} - {second}, {title}: {differences.mean():+.3f} +- {sem(differences):.3f} "
            f"(ratio {ratio:.2f}, {len(images)} images)"
        )


def draw_sheet(
    model: LoadedModel, samples: Sequence[Sample], maps: Mapping[str, Sequence[ArrayLike]]
) -> Figure:
    """Draw each photo above its map from each method. Black is zero."""
    names = ("photo", *maps)
    n_bands = -(-len(samples) // _SHEET_COLUMNS)
    n_rows = n_bands * len(names)
    figure = Figure(figsize=(_SHEET_COLUMNS + 0.3, n_rows), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)
    axes = figure.subplots(n_rows, _SHEET_COLUMNS, subplot_kw={"xticks": [], "yticks": []})
    for number, sample in enumerate(samples):
        band, column = divmod(number, _SHEET_COLUMNS)
        photo_axis, *map_axes = axes[band * len(names) : (band + 1) * len(names), column]
        photo = model.pixels(read_image(sample.path, upright=False))
        photo_axis.imshow(photo.permute(1, 2, 0))
        for axis, method_maps in zip(map_axes, maps.values(), strict=True):
            axis.imshow(method_maps[number], cmap="inferno", vmin=0)
    for axis, name in zip(axes[:, 0], names * n_bands, strict=True):
        axis.set_ylabel(name)
    return figure


def _format_mean(mean: float) -> str:
    if np.isnan(mean):
        return ""
    if mean > _LARGEST_SCORE:
        return f"{mean:.0f}"
    return f"{mean:.3f}"
