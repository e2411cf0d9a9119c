"""`captum-faithful funnybirds`."""

from argparse import Namespace
from dataclasses import astuple, fields
from typing import Any

from torch import Tensor
from torch.nn.functional import interpolate

from ..funnybirds import FunnyBirdsScores, evaluate_funnybirds
from ..runner import Runner
from .loading import model_from
from .terminal import print_table


class _OnRenders:
    """A model and a method, for FunnyBirds' own images: no crop, and nearest-neighbour resizing."""

    def __init__(self, runner: Runner, seed: int) -> None:
        self._runner, self._seed = runner, seed
        self.network = runner.model.module

    def __call__(self, images: Tensor) -> Any:
        return self.network(self._prepared(images))

    def attribute(self, images: Tensor, target: int) -> Tensor:
        return self._runner.run(self._prepared(images.detach()), target, self._seed).map[None]

    def _prepared(self, images: Tensor) -> Tensor:
        preprocessing = self._runner.model._preprocessing
        return preprocessing.normalisation.apply(interpolate(images, preprocessing.size))


def run(arguments: Namespace) -> int:
    model = model_from(arguments)
    runners = [Runner(variant, model, arguments.statistics) for variant in arguments.variants]
    for runner in runners:
        runner.prepare()
    options = {name: getattr(arguments, name) for name in ("published", "limit", "seed")}
    rows = []
    try:
        for runner in runners:
            both = _OnRenders(runner, arguments.seed)
            *scores, n_images = astuple(
                evaluate_funnybirds(both, both, arguments.dataset, **options)
            )
            rows.append((runner.variant.label, *(f"{score:.3f}" for score in scores), n_images))
    finally:
        if rows:
            print_table(("method", *(field.name for field in fields(FunnyBirdsScores))), rows)
    return 0
