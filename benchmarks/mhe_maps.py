"""Make and store the maps that `mhe_quality` scores.

It uses the public API alone, so that an earlier release can make a row too:
PYTHONPATH=RELEASE:. python -P -m benchmarks.mhe_maps --rows MHE MHE-e --suffix " 0.1"
"""

import argparse
import io
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_common.storage import write_atomically
from captum_faithful import load_model
from captum_faithful.cam import GradCAM
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE

from .black_boxes import greedy_search, shap_bpt, shap_partition
from .harness import SPLITS, load, make_parser, sample_images

N_COSTLY = 24  # images, for the rows of over 1000 queries
_RECORDED = ("confidence", "explained_confidence", "unfitted_confidence", "chain_agreement")


class Network:
    """A timm CNN as a black box that counts its queries, frozen for speed on a CPU."""

    @torch.no_grad()
    def __init__(self, name: str, size: int) -> None:
        self.loaded, self.n_queries = load_model(name, size=size, device="cpu"), 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of TorchScript's deprecation
            traced = torch.jit.trace(self.loaded.module, torch.zeros(1, 3, size, size))
            self._frozen = torch.jit.optimize_for_inference(traced)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        self.n_queries += len(images)
        return torch.cat([self._frozen(chunk) for chunk in images.float().contiguous().split(16)])


def ours(kind: type, **options: Any) -> Callable[[Network, Tensor], Any]:
    return lambda model, x: kind(model).explain(x, **{"seed": 0, **options})


CHEAP: dict[str, Callable[[Network, Tensor], Any]] = {
    "MHE-e": ours(MHEe),
    "MHE": ours(MHE),
    "MHE-e 128": ours(MHEe, n_samples=128),
    "GradCAM": lambda model, x: GradCAM(model.loaded.module).attribute(x)[0, 0],
    "shap Partition": shap_partition,
    "ShapBPT": shap_bpt,
}
COSTLY: dict[str, Callable[[Network, Tensor], Any]] = {
    "MHE-pro": ours(MHEPro),
    "MHE-e 2048": ours(MHEe, n_samples=2048),
    "MHE-e paper": ours(MHEe, preset="paper"),
    "RISE": lambda model, x: RISE(model).attribute(x, seed=0)[0, 0],
    "Greedy search": greedy_search,
    "MHE-e, seed 1": ours(MHEe, seed=1),
    "MHE, seed 1": ours(MHE, seed=1),
}


def parse(description: str | None, **more: Any) -> argparse.Namespace:
    parser = make_parser(description, "data")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--split", choices=SPLITS, default="report")
    parser.add_argument("--limit", type=int, help="only the first so many images")
    for name, options in more.items():
        parser.add_argument(f"--{name}", **options)
    arguments = parser.parse_args()
    arguments.network = Network(arguments.model, arguments.size)
    arguments.paths = sample_images(arguments.data, arguments.split)[: arguments.limit]
    arguments.folder = arguments.cache / f"{arguments.model}-{arguments.size}"
    return arguments


def make(network: Network, method: Callable[[Network, Tensor], Any], path: Path) -> bytes:
    network.n_queries = 0
    result = method(network, load(network.loaded, path))
    fields = {"map": result}
    if not isinstance(result, Tensor):
        fields = {name: getattr(result, name)[0] for name in _RECORDED}
        fields |= {"map": result.mask[0, 0], "standard_error": result.standard_error[0, 0]}
    np.savez_compressed(buffer := io.BytesIO(), queries=network.n_queries, **fields)
    return buffer.getvalue()


def main() -> None:
    arguments = parse(__doc__, suffix={"default": "", "help": "added to the names of the rows"})
    for name in arguments.rows or CHEAP | COSTLY:
        made = partial(make, arguments.network, (CHEAP | COSTLY)[name])
        for path in arguments.paths[: N_COSTLY if name in COSTLY else None]:
            file = arguments.folder / f"{name}{arguments.suffix}" / f"{path.stem}.npz"
            if arguments.again or not file.exists():
                write_atomically(file, made(path))


if __name__ == "__main__":
    main()
