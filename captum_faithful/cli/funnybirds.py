"""`captum-faithful funnybirds`."""

import shutil
from argparse import Namespace
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate

from captum_common.files import check_replaceable
from captum_common.identity import checksum_of

from ..code_identity import code_identity
from ..funnybirds import FunnyBirdsScores, evaluate_funnybirds
from ..methods.runner import Runner, statistics_files
from ..methods.statistics_cache import cached_path
from ..reporting.exports import write_csv
from .loading import model_from
from .terminal import print_table


class _OnRenders(nn.Module):
    """A model and a method, for FunnyBirds' own images: no crop, and nearest-neighbour resizing."""

    def __init__(self, runner: Runner, seed: int) -> None:
        super().__init__()
        self._runner, self._seed = runner, seed
        self.network = runner.model.module
        self.output_kind = runner.model.output

    def forward(self, images: Tensor) -> Any:
        return self.network(self._prepared(images))

    def attribute(self, images: Tensor, target: int) -> Tensor:
        return self._runner.run(self._prepared(images.detach()), target, self._seed).map[None]

    def _prepared(self, images: Tensor) -> Tensor:
        preprocessing = self._runner.model._preprocessing
        return preprocessing.from_pixels(interpolate(images, preprocessing.size))


def run(arguments: Namespace) -> int:
    model = model_from(arguments)
    model._preprocessing.check_linear("FunnyBirds")
    files = statistics_files(arguments.variants, arguments.statistics)
    runners = [Runner(variant, model, files.get(variant.label)) for variant in arguments.variants]
    for runner in runners:
        runner.prepare()
    options = {name: getattr(arguments, name) for name in ("published", "limit", "seed")}
    header, rows = ("method", *(field.name for field in fields(FunnyBirdsScores))), []
    if arguments.out:
        check_replaceable(arguments.out, ",".join(header[:2]).encode())
    folders = [_progress_folder(runner, arguments) for runner in runners]
    try:
        for runner, folder in zip(runners, folders, strict=True):
            both = _OnRenders(runner, arguments.seed)
            scores = evaluate_funnybirds(
                arguments.dataset, both, both, **options, resume_from=folder
            )
            rows.append((runner.variant.label, *astuple(scores)))
            if arguments.out:
                write_csv(arguments.out, header, rows)
    finally:
        if rows:
            print_table(
                header, [(row[0], *(f"{v:.3f}" for v in row[1:-1]), row[-1]) for row in rows]
            )
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return 0


def _progress_folder(runner: Runner, arguments: Namespace) -> Path:
    """Named by all that a bird's scores depend on."""
    files = arguments.dataset.resolve(), arguments.statistics and checksum_of(arguments.statistics)
    method = runner.variant.label, code_identity(runner.variant.method.load())
    return cached_path(
        runner.model, "funnybirds", method, files, arguments.published, arguments.seed
    )
