"""Every rival of the two papers against a random map, with its time per image.

The transformer methods run on ViT-B, and the CAMs on ResNet-18.
"""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from captum_coiba import IBA
from captum_coiba import baselines as transformer
from captum_faithful import LoadedModel, cam
from captum_faithful.methods.reference import RandomMap

from . import resnet, vit
from .harness import Scores, make_parser, print_paired, print_table, sample_images, stored_row

N_IMAGES = 12
ON_VIT: dict[str, tuple[type, dict[str, Any]]] = {
    "Random": (RandomMap, {}),
    "Rollout": (transformer.AttentionRollout, {}),
    "Generic": (transformer.GenericAttention, {}),
    "Chefer-LRP": (transformer.CheferLRP, {}),
    "LeGrad": (transformer.LeGrad, {}),
    "Beyond, by head": (transformer.BeyondIntuition, {}),
    "Beyond, by token": (transformer.BeyondIntuition, {"form": "token"}),
    "IIA": (transformer.IIA, {}),
    "ViT-CX": (transformer.ViTCX, {}),
    "IBA": (IBA, {}),
    "CoIBA 0.1": (vit.ReleasedCoIBA, {}),
}
ON_RESNET: dict[str, tuple[type, dict[str, Any]]] = {
    "Random": (RandomMap, {}),
    **{getattr(cam, name).get_name(): (getattr(cam, name), {}) for name in cam.__all__},
}


class Timed:
    """A method on the network itself, so that no stored output shortens its time."""

    def __init__(self, model: LoadedModel, kind: type, options: dict[str, Any]) -> None:
        self._attribute = partial(kind(model.module).attribute, seed=0, **options)
        self._calibrates = hasattr(kind, "calibrate")
        self.seconds = 0.0

    def __call__(self, *arguments: Any) -> Tensor:
        x = arguments[-1]
        if self._calibrates:  # once, which is not part of the time per image
            self._attribute(x)
            self._calibrates = False
        started = time.process_time()
        maps = self._attribute(x)
        self.seconds = time.process_time() - started
        return maps


def scored(judge: Any, method: Timed, path: Path) -> Scores:
    return judge(method, path) | {"seconds": method.seconds}


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--models", nargs="+", default=["vit", "resnet"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that processor time is the time on one core
    paths = sample_images(arguments.data, "report")[:N_IMAGES]
    tables = {"vit": (vit.Judge, ON_VIT), "resnet": (resnet.Judge, ON_RESNET)}
    for model in arguments.models:
        make_judge, methods = tables[model]
        judge, rows = make_judge(arguments.cache), {}
        for name, (kind, options) in methods.items():
            score = partial(scored, judge, Timed(judge.loaded, kind, options))
            rows[name] = stored_row(arguments, f"rivals-{model}/{name}", paths, score)
        print_table(rows, (*vit.COLUMNS, "seconds"))
        for name in list(rows)[1:]:
            print_paired(rows, name, "Random", "ins - del")
        for name in list(rows)[1:-1]:
            print_paired(rows, "CoIBA 0.1", name, "ins - del")


if __name__ == "__main__":
    main()
