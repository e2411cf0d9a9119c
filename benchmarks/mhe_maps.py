"""Make and store the maps that `mhe_quality` scores.

`evaluate` does not make them, since it would not keep MHE's maps of standard errors.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from captum_coiba import CoIBA
from captum_faithful import LoadedModel, load_model
from captum_faithful.datasets import Sample
from captum_mhe import MHE, MHEe, MHEExplanation, MHEPro
from captum_mhe.baselines import RISE

from .black_boxes import greedy_search, shap_bpt, shap_partition
from .costs import counted
from .gradient_rivals import grad_cam, group_cam, integrated_gradients
from .protocol import RESNET, SPLITS, cached_arrays, imagenet_samples, load_inputs, make_parser

N_COSTLY_IMAGES = 24  # The costly methods explain only so many images.
# With gradients, this many queries take about as long as 512 without them.
LONG_BUDGET = 200
# These numbers of MHE's explanation are stored beside its map.
_DIAGNOSTICS = ("confidence", "explained_confidence", "unfitted_confidence", "chain_agreement")

# A method explains one image, and returns a map (H, W) or MHE's whole explanation.
Method = Callable[[nn.Module, Tensor], Tensor | MHEExplanation]


def mhe_method(explainer_class: type, seed: int = 0, **options: Any) -> Method:
    """Return a method that runs a member of the MHE family with these options."""

    def explain(network: nn.Module, image: Tensor) -> MHEExplanation:
        return explainer_class(network).explain(image, seed=seed, **options)

    return explain


def rise(network: nn.Module, image: Tensor) -> Tensor:
    return RISE(network).attribute(image, seed=0)[0, 0]


def coiba(network: nn.Module, image: Tensor) -> Tensor:
    return CoIBA(network).attribute(image, seed=0)[0, 0]


CHEAP_METHODS: dict[str, Method] = {
    "MHE-e": mhe_method(MHEe),
    "MHE": mhe_method(MHE),
    "MHE, accepting all": mhe_method(MHE, epsilon=1e9),
    "MHE-e long": mhe_method(MHEe, n_samples=LONG_BUDGET),
    "MHE-e without gradients": mhe_method(MHEe, gradients=False),
    "CoIBA": coiba,
    "GradCAM": grad_cam,
    "Group-CAM": group_cam,
    "Integrated Gradients": integrated_gradients,
    "shap Partition": torch.no_grad()(shap_partition),
    "ShapBPT": torch.no_grad()(shap_bpt),
}
# These take long, or repeat a method with another seed.
COSTLY_METHODS: dict[str, Method] = {
    "MHE-pro": mhe_method(MHEPro),
    "MHE without gradients": mhe_method(MHE, gradients=False),
    "MHE-e paper": mhe_method(MHEe, preset="paper"),
    "RISE": rise,
    "Greedy search": torch.no_grad()(greedy_search),
    "MHE-e, seed 1": mhe_method(MHEe, seed=1),
    "MHE, seed 1": mhe_method(MHE, seed=1),
    "MHE-e long, seed 1": mhe_method(MHEe, seed=1, n_samples=LONG_BUDGET),
}
METHODS = CHEAP_METHODS | COSTLY_METHODS


def make_maps_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that choose the model and the images."""
    parser = make_parser(description, "data")
    parser.add_argument("--model", default=RESNET)
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--split", choices=SPLITS, default="report")
    parser.add_argument("--limit", type=int, help="only the first so many images")
    return parser


def maps_folder(arguments: argparse.Namespace) -> Path:
    """Return the folder of this model's maps, which holds a folder for each row."""
    return arguments.cache / f"{Path(arguments.model).name}-{arguments.size}"


def map_file(folder: Path, row_name: str, sample: Sample) -> Path:
    return folder / row_name / f"{sample.path.stem}.npz"


def make_map(method: Method, model: LoadedModel, sample: Sample) -> dict[str, ArrayLike]:
    """Return the arrays to store: the "map", its "queries", and what else MHE reports."""
    with counted(model.module, reads=None) as counts:
        explanation = method(model.module, load_inputs(model, sample))
    if isinstance(explanation, Tensor):
        return {"map": explanation, "queries": counts["rows"]}
    diagnostics = {name: getattr(explanation, name)[0] for name in _DIAGNOSTICS}
    return {
        "map": explanation.mask[0, 0],
        "queries": counts["rows"],
        "standard_error": explanation.standard_error[0, 0],
        **diagnostics,
    }


def main() -> None:
    arguments = make_maps_parser(__doc__).parse_args()
    model = load_model(arguments.model, size=arguments.size, device="cpu")
    samples = imagenet_samples(arguments.data, arguments.split)[: arguments.limit]
    for name in arguments.rows or METHODS:
        n_images = N_COSTLY_IMAGES if name in COSTLY_METHODS else len(samples)
        for sample in samples[:n_images]:
            file = map_file(maps_folder(arguments), name, sample)
            compute = partial(make_map, METHODS[name], model, sample)
            cached_arrays(file, compute, arguments.again)


if __name__ == "__main__":
    main()
