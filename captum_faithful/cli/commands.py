"""`captum-faithful calibrate`.

`captum-faithful evaluate`.

`captum-faithful funnybirds`.

`captum-faithful inspect`.

`captum-faithful report`.
"""

import random
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import interpolate
from tqdm.auto import tqdm

from captum_coiba.statistics import FORMAT
from captum_common.storage import check_replaceable

from ..evaluation.database import connected
from ..evaluation.results import Results, read_problems
from ..evaluation.run import evaluate
from ..funnybirds import FunnyBirdsScores, evaluate_funnybirds
from ..images import UnreadableImageError, images_in, read_image
from ..inspection.run import inspect_model
from ..methods.runner import MethodRunner, statistics_files
from ..reporting.exports import write_csv
from ..reporting.report import write_report
from ..reporting.tables import (
    accuracy_sentence,
    estimate,
    headline,
    report_columns,
    unbeaten_controls,
)
from .explain import run_explain
from .loading import dataset_and_model, model_from
from .terminal import print_message, print_table, printable


def run_calibrate(arguments: Namespace) -> int:
    if not arguments.folder.is_dir():
        raise ValueError(f"There is no folder {arguments.folder}.")
    if arguments.out.is_dir():
        raise ValueError(f"--out must be a file, but {arguments.out} is a folder.")
    check_replaceable(arguments.out, FORMAT.encode())
    paths = list(images_in(arguments.folder))
    if len(paths) < 2:
        raise ValueError(
            f"Calibration needs two images or more; {arguments.folder} has {len(paths)}."
        )
    if arguments.limit and arguments.limit < len(paths):
        paths = random.Random(arguments.seed).sample(paths, arguments.limit)
    model = model_from(arguments)
    runner = MethodRunner(arguments.variants[0], model)
    if "statistics" not in runner.row.needs:
        raise ValueError(f"Only coiba and iba are calibrated, not {runner.variant.label}.")
    skipped: list[Path] = []

    def inputs() -> Iterator[Tensor]:
        for path in tqdm(paths, unit="image", leave=False):
            try:
                yield model.preprocess(read_image(path, pixel_range=arguments.pixel_range))
            except UnreadableImageError as error:
                print_message(error, "skipped")
                skipped.append(path)

    runner.explainer.calibrate(inputs()).save_statistics(arguments.out)
    print(f"Statistics of {len(paths) - len(skipped)} images are in {printable(arguments.out)}")
    return 1 if skipped else 0


def run_evaluate(arguments: Namespace) -> int:
    dataset, model, shared = dataset_and_model(arguments)
    print(model._input_description, flush=True)
    own = {
        name: getattr(arguments, name)
        for name in ("controls", "target", "statistics", "redo", "drop")
    }
    results = evaluate(dataset, model, arguments.method, arguments.metric, **shared, **own)
    _print_summary(results)
    print(f"For intervals, curves and maps: captum-faithful report {printable(arguments.out)}")
    # What an earlier command left broken, and this one did not ask for, is not its failure.
    asked = (
        {variant.label for variant in arguments.variants} if arguments.method else results.methods
    )
    return int(any(failure.method in (None, *asked) for failure in results.failures))


def _print_summary(results: Results) -> None:
    """The report's means, with a row per score, and what the methods warned of."""
    diagnostics = {method: results.diagnostics(method) for method in results.methods}

    def mean(values: np.ndarray) -> str:
        value, _, n = estimate(values)
        return f"{value:.3f}" + (f" (n={n})" if n < len(results.images) else "")

    columns = report_columns(results, diagnostics)
    rows = [
        (
            column.title,
            "higher" if column.higher_is_better else "lower",
            *map(mean, column.values.values()),
        )
        for column in columns
    ]
    if accuracy := accuracy_sentence(results):
        print(accuracy)
    print_table(("score", "better", *results.methods), rows)
    for sentence in unbeaten_controls([headline(columns)]):
        print(printable(sentence))
    with connected(results.path) as db:
        warned = {
            (method, image)
            for image, method, metric, _ in read_problems(db, "warning")
            if method and not metric
        }
    for method, count in sorted(Counter(method for method, _ in warned).items()):
        print_message(f"{count} of the maps of {method} have warnings. See the report.", "warning")


class _OnRenders(nn.Module):
    """A model and a method, for FunnyBirds' own images: no crop, and nearest-neighbour resizing."""

    def __init__(self, runner: MethodRunner, seed: int) -> None:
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


def run_funnybirds(arguments: Namespace) -> int:
    model = model_from(arguments)
    model._preprocessing.check_linear("FunnyBirds")
    files = statistics_files(arguments.variants, arguments.statistics)
    runners = [
        MethodRunner(variant, model, files.get(variant.label)) for variant in arguments.variants
    ]
    for runner in runners:
        runner.prepare()
    options = {name: getattr(arguments, name) for name in ("published", "limit", "seed")}
    header, rows = ("method", *(field.name for field in fields(FunnyBirdsScores))), []
    if arguments.out:
        check_replaceable(arguments.out, ",".join(header[:2]).encode())
    try:
        for runner in runners:
            both = _OnRenders(runner, arguments.seed)
            scores = evaluate_funnybirds(arguments.dataset, both, both, **options)
            rows.append((runner.variant.label, *astuple(scores)))
            if arguments.out:
                write_csv(arguments.out, header, rows)
    finally:
        if rows:
            print_table(
                header, [(row[0], *(f"{v:.3f}" for v in row[1:-1]), row[-1]) for row in rows]
            )
    return 0


def run_inspect(arguments: Namespace) -> int:
    dataset, model, shared = dataset_and_model(arguments)
    found = inspect_model(
        dataset, model, per_class=arguments.per_class, method=arguments.method, **shared
    )
    for finding in found.findings:
        print(printable(finding))
    verdict = "" if found.findings else "No shortcut was confirmed. "
    print(f"{verdict}The page is {printable(found.page)}; findings.csv is beside it.")
    return int(bool(found.results.failures))


def run_report(arguments: Namespace) -> int:
    page = write_report(arguments.folder, reference=arguments.reference)
    print(f"The report is {printable(page)}; the CSV files, tables.tex and a figure are beside it.")
    return 0


COMMANDS = {
    "explain": run_explain,
    "calibrate": run_calibrate,
    "evaluate": run_evaluate,
    "inspect": run_inspect,
    "funnybirds": run_funnybirds,
    "report": run_report,
}
