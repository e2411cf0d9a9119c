"""Score the paper presets of MHE, MHE-pro or CoIBA beside the maps of the authors' methods."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from torch import nn

from captum_coiba import CoIBA
from captum_common.maps import before_resizing
from captum_faithful import LoadedModel, read_dataset, register_method
from captum_faithful.datasets import Sample

from .comparison import (
    CURVE_TITLES,
    RESNET_CURVES,
    VIT_CURVES,
    Row,
    evaluate_method,
    make_row,
    print_paired,
    print_table,
    register_finished_maps,
    row_folder,
)
from .protocol import is_selected, load_resnet, load_vit, make_parser, photo_statistics, read_arrays

PAPER_PRESET = "preset=paper"
AUTHORS_QUERIES = 4000  # Their code made each map of MHE and MHE-pro with so many.
# The file of the authors' maps has these names for the methods.
MHE_KEYS = {"MHE": "mhe", "MHE-pro": "mhe_pro"}


def main() -> None:
    parser = make_parser(__doc__, "reference")
    parser.add_argument("--data", type=Path, default=os.environ.get("CAPTUM_FAITHFUL_DATA"))
    parser.add_argument("method", choices=["mhe", "coiba"], help="coiba also needs --data")
    arguments = parser.parse_args()
    samples = read_dataset(arguments.reference / "images").samples
    if arguments.method == "mhe":
        compare_mhe(arguments, samples)
    elif arguments.data is None:
        parser.error("coiba needs --data, for the photos that it is calibrated on")
    else:
        compare_coiba(arguments, samples)


def authors_maps(reference: Path, key: str, samples: Sequence[Sample]) -> list[np.ndarray]:
    """Return the map (H, W) that the authors' method made of each sample."""
    maps = read_arrays(reference / "maps.npz")
    return [maps[f"{key}/{sample.name}"] for sample in samples]


def compare_mhe(arguments: argparse.Namespace, samples: Sequence[Sample]) -> None:
    model = load_resnet()
    rows = {}
    for method, key in MHE_KEYS.items():
        name = f"{method} authors"
        if is_selected(name, arguments):
            maps = authors_maps(arguments.reference, key, samples)
            out = row_folder(arguments, "mhe-reference", name)
            rows[name] = score_mhe(
                register_finished_maps(maps, model, samples), model, samples, out
            )
            for scores in rows[name].values():
                scores["queries"] = AUTHORS_QUERIES
        name = f"{method} paper"
        if is_selected(name, arguments):
            out = row_folder(arguments, "mhe-reference", name)
            rows[name] = score_mhe(f"{method}:{PAPER_PRESET}", model, samples, out)
    print_table(rows, ("queries", *CURVE_TITLES, "PNN", "area", "dis"))
    for method in MHE_KEYS:
        print_paired(rows, f"{method} paper", f"{method} authors", "ins - del", "PNN", "area")


def score_mhe(method: str, model: LoadedModel, samples: Sequence[Sample], out: Path) -> Row:
    results = evaluate_method(method, [*RESNET_CURVES, "pnn", "area", "dis"], model, samples, out)
    columns = {
        "queries": results.diagnostics(method)["queries"],
        **RESNET_CURVES.columns(results, method),
        "PNN": results.scores(method, "pnn"),
        "area": results.scores(method, "area"),
        "dis": results.scores(method, "dis"),
    }
    return make_row(columns, results, samples)


def compare_coiba(arguments: argparse.Namespace, samples: Sequence[Sample]) -> None:
    model = load_vit()
    reference_maps = authors_maps(arguments.reference, "coiba", samples)

    def calibrated_coiba(network: nn.Module) -> CoIBA:
        return CoIBA(network).load_statistics(photo_statistics(model, arguments))

    register_method("calibrated-coiba", calibrated_coiba)
    methods = {
        "authors": register_finished_maps(reference_maps, model, samples),
        "CoIBA paper": f"calibrated-coiba:{PAPER_PRESET}",
    }
    rows = {}
    for name, method in methods.items():
        if not is_selected(name, arguments):
            continue
        out = row_folder(arguments, "coiba-reference", name)
        results = evaluate_method(method, VIT_CURVES, model, samples, out)
        rows[name] = make_row(VIT_CURVES.columns(results, method), results, samples)
        for sample, reference_map in zip(samples, reference_maps, strict=True):
            # The authors' maps have a value for each token, so ours is taken back to that grid.
            pixel_map = results.map(method, sample.name)
            token_map = before_resizing(pixel_map[None, None], reference_map.shape)
            correlation = spearmanr(token_map.flatten(), reference_map.flatten()).statistic
            rows[name][sample.name]["rank correlation"] = correlation
    print_table(rows, (*CURVE_TITLES, "rank correlation"))
    print_paired(rows, "CoIBA paper", "authors", "ins - del")


if __name__ == "__main__":
    main()
