"""Make and store the maps that `mhe_quality` scores.

`evaluate` does not make them, for two reasons. It would not keep MHE's maps of standard errors. And
an earlier release must be able to make a row too, which is why only the public API is used here:

PYTHONPATH=RELEASE:. python -P -m benchmarks.mhe_maps --rows MHE MHE-e --suffix " 0.1"
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from captum_faithful import LoadedModel, load_model
from captum_faithful.cam import GradCAM
from captum_faithful.datasets import Sample
from captum_mhe import MHE, MHEe, MHEExplanation, MHEPro
from captum_mhe.baselines import RISE

from .black_boxes import greedy_search, shap_bpt, shap_partition
from .protocol import RESNET, SPLITS, cached_arrays, imagenet_samples, load_inputs, make_parser

N_COSTLY_IMAGES = 24  # The costly methods explain only so many images.
_IMAGES_PER_PASS = 16
# These numbers of MHE's explanation are stored beside its map.
_DIAGNOSTICS = ("confidence", "explained_confidence", "unfitted_confidence", "chain_agreement")


class BlackBox:
    """A black box runs a timm CNN, frozen for speed on a CPU, and counts the images it is given."""

    @torch.no_grad()
    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.n_queries = 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript warns that it is deprecated.
            traced = torch.jit.trace(model.module, torch.zeros(1, 3, *model.size))
            self._frozen = torch.jit.optimize_for_inference(traced)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        self.n_queries += len(images)
        chunks = images.float().contiguous().split(_IMAGES_PER_PASS)
        return torch.cat([self._frozen(chunk) for chunk in chunks])


# A method explains one image, and returns a map (H, W) or MHE's whole explanation.
Method = Callable[[BlackBox, Tensor], Tensor | MHEExplanation]


def mhe_method(explainer_class: type, seed: int = 0, **options: Any) -> Method:
    """Return a method that runs a member of the MHE family with these options."""

    def explain(black_box: BlackBox, image: Tensor) -> MHEExplanation:
        return explainer_class(black_box).explain(image, seed=seed, **options)

    return explain


def grad_cam(black_box: BlackBox, image: Tensor) -> Tensor:
    return GradCAM(black_box.model.module).attribute(image)[0, 0]


def rise(black_box: BlackBox, image: Tensor) -> Tensor:
    return RISE(black_box).attribute(image, seed=0)[0, 0]


CHEAP_METHODS: dict[str, Method] = {
    "MHE-e": mhe_method(MHEe),
    "MHE": mhe_method(MHE),
    "MHE-e 128": mhe_method(MHEe, n_samples=128),
    "GradCAM": grad_cam,
    "shap Partition": shap_partition,
    "ShapBPT": shap_bpt,
}
# These take over 1000 queries, or repeat a method with another seed.
COSTLY_METHODS: dict[str, Method] = {
    "MHE-pro": mhe_method(MHEPro),
    "MHE-e 2048": mhe_method(MHEe, n_samples=2048),
    "MHE-e paper": mhe_method(MHEe, preset="paper"),
    "RISE": rise,
    "Greedy search": greedy_search,
    "MHE-e, seed 1": mhe_method(MHEe, seed=1),
    "MHE, seed 1": mhe_method(MHE, seed=1),
}
METHODS = CHEAP_METHODS | COSTLY_METHODS


def make_maps_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that choose the model and the images."""
    parser = make_parser(description, "data")
    parser.add_argument("--model", default=RESNET)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--split", choices=SPLITS, default="report")
    parser.add_argument("--limit", type=int, help="only the first so many images")
    return parser


def maps_folder(arguments: argparse.Namespace) -> Path:
    """Return the folder of this model's maps, which holds a folder for each row."""
    return arguments.cache / f"{arguments.model}-{arguments.size}"


def map_file(folder: Path, row_name: str, sample: Sample) -> Path:
    return folder / row_name / f"{sample.path.stem}.npz"


def make_map(method: Method, black_box: BlackBox, sample: Sample) -> dict[str, ArrayLike]:
    """Return the arrays to store: the "map", its "queries", and what else MHE reports."""
    black_box.n_queries = 0
    explanation = method(black_box, load_inputs(black_box.model, sample))
    if isinstance(explanation, Tensor):
        return {"map": explanation, "queries": black_box.n_queries}
    diagnostics = {name: getattr(explanation, name)[0] for name in _DIAGNOSTICS}
    return {
        "map": explanation.mask[0, 0],
        "queries": black_box.n_queries,
        "standard_error": explanation.standard_error[0, 0],
        **diagnostics,
    }


def main() -> None:
    parser = make_maps_parser(__doc__)
    parser.add_argument("--suffix", default="", help="added to the names of the rows")
    arguments = parser.parse_args()
    black_box = BlackBox(load_model(arguments.model, size=arguments.size, device="cpu"))
    samples = imagenet_samples(arguments.data, arguments.split)[: arguments.limit]
    for name in arguments.rows or METHODS:
        n_images = N_COSTLY_IMAGES if name in COSTLY_METHODS else len(samples)
        for sample in samples[:n_images]:
            file = map_file(maps_folder(arguments), name + arguments.suffix, sample)
            compute = partial(make_map, METHODS[name], black_box, sample)
            cached_arrays(file, compute, arguments.again)


if __name__ == "__main__":
    main()
