"""Score the maps that `mhe_maps` has stored, print their tables, and draw a sheet of them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import sem, spearmanr
from torch import Tensor

from captum_faithful import LoadedModel, load_model, read_image, register_metric, sample_photo
from captum_faithful.datasets import Sample
from captum_faithful.methods.table import CONTROLS
from captum_metrics import relevance_gain

from .comparison import (
    Row,
    draw_sheet,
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
PHOTO_GAIN = "gain_under_photo"
METRICS = (GAIN, PHOTO_GAIN, "pnn", "dis", "area")
FILLS = ("baseline", "blur", "colours")  # The gain is the mean over these ways to hide a pixel.
TITLES = (
    "queries",
    "relevance_gain",
    *FILLS,
    "photo",
    "PNN",
    "dis",
    "within 0.02",
    "area",
    "washed out",
)
COMPARED_PAIRS = (
    ("MHE-e", "GradCAM"),
    ("MHE-e", "Group-CAM"),
    ("MHE-e", "Integrated Gradients"),
    ("MHE-e", "RISE"),
    ("MHE-e", "shap Partition"),
    ("MHE-e", "ShapBPT"),
    ("MHE-e", "Greedy search"),
    ("MHE-e", "MHE-e without gradients"),
    ("MHE-e long", "MHE-e"),
    ("MHE", "MHE, accepting all"),
    ("MHE-pro", "MHE"),
    ("CoIBA", "GradCAM"),
)
# A map is washed out if it has no dark background: its lowest tenth lies above this value.
_GREY = 0.25
_SHEET_ROWS = ("MHE", "MHE-e", "GradCAM")


def main() -> None:
    parser = make_maps_parser(__doc__)
    parser.add_argument("--sheet", type=Path, help="draw the first maps into this JPEG file")
    arguments = parser.parse_args()
    samples = imagenet_samples(arguments.data, arguments.split)[: arguments.limit]
    model = load_model(arguments.model, size=arguments.size, device="cpu")
    rows = score_rows(arguments, model, samples)

    images = [sample.name for sample in samples]
    costly_images = images[:N_COSTLY_IMAGES]
    print_table(rows, TITLES, images)
    if len(costly_images) < len(images):
        print_table(rows, TITLES, costly_images)
    for first, second in COMPARED_PAIRS:
        print_paired(rows, first, second, "relevance_gain", "colours", "photo")
    for name in ("MHE-e", "MHE", "MHE-e long"):
        print_stability(maps_folder(arguments), name, samples)
    if arguments.sheet:
        shown = samples[:N_COSTLY_IMAGES]
        maps = {name: stored_maps(maps_folder(arguments), name, shown) for name in _SHEET_ROWS}
        draw_sheet(model, shown, maps).savefig(arguments.sheet, dpi=100)


def stored_maps(folder: Path, name: str, samples: Sequence[Sample]) -> list[np.ndarray]:
    return [read_arrays(map_file(folder, name, sample))["map"] for sample in samples]


def score_rows(
    arguments: argparse.Namespace, model: LoadedModel, samples: Sequence[Sample]
) -> dict[str, Row]:
    """Score every row that has stored maps, and then the controls."""
    other_photo = model.preprocess(read_image(sample_photo("coffee")))

    def gain_under_photo(network: object, inputs: Tensor, maps: Tensor, target: Tensor) -> Tensor:
        """Return the gain if an unrelated photo hides the pixels. No method samples with that."""
        return relevance_gain(
            network, inputs, maps, other_photo, target=target, fills="baseline", steps=8
        )

    register_metric(PHOTO_GAIN, gain_under_photo, higher_is_better=True)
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
                rows[name][sample.name]["washed out"] = is_washed_out(arrays["map"])
    for name in CONTROLS:
        if is_selected(name, arguments):
            out = row_folder(arguments, folder.name, name)
            rows[name] = score_method(name, model, samples, out)
    return rows


def is_washed_out(heat: np.ndarray) -> bool:
    return bool(np.quantile(heat - heat.min(), 0.1) > _GREY * np.ptp(heat))


def score_method(method: str, model: LoadedModel, samples: Sequence[Sample], out: Path) -> Row:
    results = evaluate_method(method, METRICS, model, samples, out)
    dis = results.scores(method, "dis")
    columns = {
        "queries": results.diagnostics(method)["queries"],
        "relevance_gain": results.scores(method, GAIN),
        "photo": results.scores(method, PHOTO_GAIN),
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


if __name__ == "__main__":
    main()
