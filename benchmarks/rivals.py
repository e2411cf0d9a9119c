"""Score every rival of the two papers against a random map, and give its time per image.

The transformer methods run on ViT-B, and the CAMs on ResNet-18. `evaluate` scores the maps. They
are made here, since the table gives processor time, and `evaluate` records the wall clock's.
"""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike

from captum_coiba import IBA, CoIBA, baselines
from captum_faithful import LoadedModel, cam
from captum_faithful.datasets import Sample
from captum_faithful.methods.reference import RandomMap

from .comparison import (
    CURVE_TITLES,
    RESNET_CURVES,
    VIT_CURVES,
    Curves,
    Row,
    evaluate_method,
    make_row,
    print_paired,
    print_table,
    register_finished_maps,
    row_folder,
)
from .protocol import (
    cached_arrays,
    imagenet_samples,
    is_selected,
    load_inputs,
    load_resnet,
    load_vit,
    make_parser,
)

N_IMAGES = 12


class Rival(NamedTuple):
    """A rival is an explainer's class, with the options for its `attribute`."""

    explainer_class: type
    options: Mapping[str, Any] = {}


class Table(NamedTuple):
    """A table compares some rivals on one model."""

    name: str
    load_model: Callable[[], LoadedModel]
    curves: Curves
    rivals: Mapping[str, Rival]


VIT_RIVALS = {
    "Random": Rival(RandomMap),
    "Rollout": Rival(baselines.AttentionRollout),
    "Generic": Rival(baselines.GenericAttention),
    "Chefer-LRP": Rival(baselines.CheferLRP),
    "LeGrad": Rival(baselines.LeGrad),
    "Beyond, by head": Rival(baselines.BeyondIntuition),
    "Beyond, by token": Rival(baselines.BeyondIntuition, {"form": "token"}),
    "IIA": Rival(baselines.IIA),
    "ViT-CX": Rival(baselines.ViTCX),
    "IBA": Rival(IBA),
    "CoIBA": Rival(CoIBA),
}
_CAM_CLASSES = [getattr(cam, name) for name in cam.__all__]
RESNET_RIVALS = {
    "Random": Rival(RandomMap),
    **{cam_class.get_name(): Rival(cam_class) for cam_class in _CAM_CLASSES},
}
TABLES = {
    "vit": Table("rivals-vit", load_vit, VIT_CURVES, VIT_RIVALS),
    "resnet": Table("rivals-resnet", load_resnet, RESNET_CURVES, RESNET_RIVALS),
}


class TimedExplainer:
    """This makes a rival's maps, and measures the processor time of each."""

    def __init__(self, rival: Rival, model: LoadedModel) -> None:
        explainer = rival.explainer_class(model.module)
        self._model = model
        self._attribute = partial(explainer.attribute, seed=0, **rival.options)
        self._is_first_call = True

    def make_map(self, sample: Sample) -> dict[str, ArrayLike]:
        """Return the sample's "map", (H, W), and the "seconds" that it took."""
        image = load_inputs(self._model, sample)
        if self._is_first_call:
            # The first call finds the layers, which is no part of the time per image.
            self._attribute(image)
            self._is_first_call = False
        started = time.process_time()
        attribution = self._attribute(image)
        seconds = time.process_time() - started
        return {"map": attribution[0].sum(0), "seconds": seconds}


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--models", nargs="+", default=list(TABLES))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Processor time is then the time on one core.
    samples = imagenet_samples(arguments.data, "report")[:N_IMAGES]
    for model_name in arguments.models:
        table = TABLES[model_name]
        model = table.load_model()
        rows = {}
        for name in table.rivals:
            if is_selected(name, arguments):
                rows[name] = score_rival(name, table, model, samples, arguments)
        print_comparisons(rows)


def score_rival(
    name: str,
    table: Table,
    model: LoadedModel,
    samples: Sequence[Sample],
    arguments: argparse.Namespace,
) -> Row:
    explainer = TimedExplainer(table.rivals[name], model)
    stored = []
    for sample in samples:
        file = arguments.cache / table.name / name / f"{sample.path.stem}.npz"
        stored.append(cached_arrays(file, partial(explainer.make_map, sample), arguments.again))

    method = register_finished_maps([arrays["map"] for arrays in stored], model, samples)
    out = row_folder(arguments, table.name, name)
    results = evaluate_method(method, table.curves, model, samples, out)
    row = make_row(table.curves.columns(results, method), results, samples)
    for sample, arrays in zip(samples, stored, strict=True):
        row[sample.name]["seconds"] = float(arrays["seconds"])
    return row


def print_comparisons(rows: Mapping[str, Row]) -> None:
    """Print the table, each method's lead over the random map, and CoIBA's lead over each."""
    print_table(rows, (*CURVE_TITLES, "seconds"))
    methods = [name for name in rows if name != "Random"]
    for name in methods:
        print_paired(rows, name, "Random", "ins - del")
    for name in methods:
        if name != "CoIBA":
            print_paired(rows, "CoIBA", name, "ins - del")


if __name__ == "__main__":
    main()
