"""Score the maps that `mhe_maps` has stored, print their tables, and chart quality by queries."""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem, spearmanr

from captum_faithful import LoadedModel, load_model
from captum_faithful.datasets import Sample
from captum_faithful.methods.table import CONTROLS

from .comparison import (
    Row,
    column,
    evaluate_method,
    make_row,
    print_paired,
    print_table,
    register_finished_maps,
    row_folder,
)
from .mhe_maps import N_COSTLY_IMAGES, make_maps_parser, map_file, maps_folder
from .protocol import imagenet_samples, is_selected, read_arrays

GAIN = "relevance_gain:steps=8"
METRICS = (GAIN, "pnn", "dis", "area")
FILLS = ("baseline", "blur", "colours")  # The gain is the mean over these ways to hide a pixel.
TITLES = ("queries", "gain", *FILLS, "PNN", "dis", "within 0.02", "area")
# A row whose name ends in 0.1 was made by that release.
COMPARED_PAIRS = (
    ("MHE-e", "MHE-e 0.1"),
    ("MHE-e", "GradCAM"),
    ("MHE-e", "RISE"),
    ("MHE-e", "shap Partition"),
    ("MHE-e", "ShapBPT"),
    ("MHE-e", "Greedy search"),
    ("MHE-e", "centre"),
    ("MHE", "MHE 0.1"),
    ("MHE-e 128", "MHE-e paper"),
    ("MHE-e 2048", "MHE-e"),
    ("MHE-pro", "MHE"),
)
_CHART_MARKERS = "os^vDPX*<>"
_CHART_TICKS = (128, 256, 512, 1024, 2048, 4096)


def main() -> None:
    parser = make_maps_parser(__doc__)
    parser.add_argument("--chart", type=Path, help="write the chart to this PNG file")
    arguments = parser.parse_args()
    samples = imagenet_samples(arguments.data, arguments.split)[: arguments.limit]
    rows = score_rows(arguments, samples)

    images = [sample.name for sample in samples]
    costly_images = images[:N_COSTLY_IMAGES]
    print_table(rows, TITLES, images)
    if len(costly_images) < len(images):
        print_table(rows, TITLES, costly_images)
    for first, second in COMPARED_PAIRS:
        print_paired(rows, first, second, "gain", "colours")
    print_paired(rows, "MHE", "MHE 0.1", "area")
    for name in ("MHE-e", "MHE"):
        print_stability(maps_folder(arguments), name, samples)
    if arguments.chart:
        draw_chart(rows, costly_images).savefig(arguments.chart, dpi=100)


def score_rows(arguments: argparse.Namespace, samples: Sequence[Sample]) -> dict[str, Row]:
    """Score every row that has stored maps, and then the controls."""
    model = load_model(arguments.model, size=arguments.size, device="cpu")
    folder = maps_folder(arguments)
    # The maps of a second seed serve only `print_stability`.
    stored_names = sorted(path.name for path in folder.iterdir() if "seed" not in path.name)
    rows = {}
    for name in stored_names:
        explained = [sample for sample in samples if map_file(folder, name, sample).exists()]
        if explained and is_selected(name, arguments):
            stored = [read_arrays(map_file(folder, name, sample)) for sample in explained]
            method = register_finished_maps([arrays["map"] for arrays in stored], model, explained)
            out = row_folder(arguments, folder.name, name)
            rows[name] = score_method(method, model, explained, out)
            # `evaluate` has only looked the maps up, so it has counted no queries.
            for sample, arrays in zip(explained, stored, strict=True):
                rows[name][sample.name]["queries"] = float(arrays["queries"])
    for name in CONTROLS:
        if is_selected(name, arguments):
            out = row_folder(arguments, folder.name, name)
            rows[name] = score_method(name, model, samples, out)
    return rows


def score_method(method: str, model: LoadedModel, samples: Sequence[Sample], out: Path) -> Row:
    results = evaluate_method(method, METRICS, model, samples, out)
    dis = results.scores(method, "dis")
    columns = {
        "queries": results.diagnostics(method)["queries"],
        "gain": results.scores(method, GAIN),
        "PNN": results.scores(method, "pnn"),
        "dis": dis,
        "within 0.02": dis <= 0.02,
        "area": results.scores(method, "area"),
    }
    fills, gains = results.parts(method, GAIN)
    for position, fill in enumerate(fills):
        columns[fill] = gains[:, position]
    return make_row(columns, results, samples)


def print_stability(folder: Path, name: str, samples: Sequence[Sample]) -> None:
    """Print how well two seeds' maps agree, and whether the reported error matches their spread."""
    correlations = []
    observed_variances = []
    reported_variances = []
    for sample in samples:
        files = [map_file(folder, name, sample), map_file(folder, f"{name}, seed 1", sample)]
        if not all(file.exists() for file in files):
            continue
        first, second = map(read_arrays, files)
        correlations.append(spearmanr(first["map"].ravel(), second["map"].ravel()).statistic)
        # The difference of two independent maps has twice the variance of either.
        observed_variances.append((first["map"] - second["map"]) ** 2 / 2)
        reported_variances.append(first["standard_error"] ** 2)
        reported_variances.append(second["standard_error"] ** 2)
    if not correlations:
        return
    ratio = np.sqrt(np.mean(reported_variances) / np.mean(observed_variances))
    print(
        f"{name}: two seeds agree by {np.mean(correlations):.3f} +- {sem(correlations):.3f}, and "
        f"the standard error is {ratio:.2f} times their spread ({len(correlations)} images)"
    )


def draw_chart(rows: Mapping[str, Row], images: Sequence[str]) -> Figure:
    """Draw each method's mean gain against its mean number of queries."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axis = figure.subplots()
    lines = _points_by_method(rows, images)
    for (method, points), marker in zip(lines.items(), _CHART_MARKERS, strict=False):
        queries, gains = zip(*sorted(points), strict=True)
        if method == "GradCAM":  # It asks no queries, and so has no place on that axis.
            axis.axhline(gains[0], color="grey", linestyle="--", label="GradCAM (gradients)")
        else:
            axis.plot(queries, gains, marker=marker, label=method)
    axis.set(xscale="log", xlabel="queries per image", ylabel="relevance gain (higher is better)")
    axis.set_xticks(_CHART_TICKS, labels=_CHART_TICKS)
    axis.minorticks_off()
    axis.grid(alpha=0.3)
    axis.set_title(f"ResNet-18, {len(images)} ImageNet validation images")
    figure.legend(loc="outside right center")
    return figure


def _points_by_method(
    rows: Mapping[str, Row], images: Sequence[str]
) -> dict[str, list[tuple[float, float]]]:
    """Return the (queries, gain) of each method at each budget, as in "MHE-e" and "MHE-e 128"."""
    points = defaultdict(list)
    for name, row in rows.items():
        is_complete = all(image in row for image in images)
        is_current_method = "0.1" not in name and name not in CONTROLS
        if is_complete and is_current_method:
            method = name.rstrip(" 0123456789")
            queries = column(row, "queries", images).mean()
            gain = column(row, "gain", images).mean()
            points[method].append((queries, gain))
    return points


if __name__ == "__main__":
    main()
