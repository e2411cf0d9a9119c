"""These commands turn their options into a call of the library, and print what it returns.

Each `run_` function takes the parsed arguments, and returns the exit status. Among the arguments,
`variants` holds each `--method`, parsed into the method and its options. The `explain` command has
more to do, and so has a module of its own.
"""

import os
import random
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields, replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from tqdm.auto import tqdm

from captum_coiba.statistics import FORMAT
from captum_common.storage import check_replaceable

from ..datasets import Dataset, read_dataset
from ..evaluation.database import connected
from ..evaluation.results import Results, read_problems
from ..evaluation.run import evaluate
from ..funnybirds import FunnyBirdsScores, evaluate_funnybirds
from ..images import UnreadableImageError, images_in, read_image
from ..methods.runner import MethodRunner, statistics_files
from ..models.loaded import LoadedModel
from ..models.loading import load_model
from ..reporting.exports import csv_mark, write_csv
from ..reporting.report import unbeaten_controls, write_report
from ..reporting.tables import accuracy_sentence, estimate, headline_column, report_columns
from .terminal import print_message, print_table, printable

_MOST_UNTESTED_PRINTED = 5
_ABOVE_THE_LIMIT = 3  # This is the exit status when --fail-above is exceeded.
_FUNNYBIRDS_HEADER = ("method", *(field.name for field in fields(FunnyBirdsScores)))


def run_calibrate(arguments: Namespace) -> int:
    """Measure CoIBA's or IBA's statistics on a folder of images, and save them."""
    if not arguments.folder.is_dir():
        raise ValueError(f"There is no folder {arguments.folder}.")
    if arguments.out.is_dir():
        raise ValueError(f"--out must be a file, but {arguments.out} is a folder.")
    check_replaceable(arguments.out, FORMAT.encode())
    paths = _calibration_images(arguments)
    model = model_from(arguments)
    runner = MethodRunner(arguments.variants[0], model)
    if "statistics" not in runner.method.needs:
        raise ValueError(f"Only coiba and iba are calibrated, not {runner.variant.label}.")
    skipped: list[Path] = []

    def readable_inputs() -> Iterator[Tensor]:
        for path in tqdm(paths, unit="image", leave=False):
            try:
                yield model.preprocess(read_image(path, pixel_range=arguments.pixel_range))
            except UnreadableImageError as error:
                print_message(error, "skipped")
                skipped.append(path)

    runner.explainer.calibrate(readable_inputs()).save_statistics(arguments.out)
    print(f"Statistics of {len(paths) - len(skipped)} images are in {printable(arguments.out)}")
    return 1 if skipped else 0


def run_evaluate(arguments: Namespace) -> int:
    """Score the methods on a data set, and print their mean scores."""
    dataset = _dataset_from(arguments)
    model = _model_for_workers(arguments)
    print(model._input_description, flush=True)
    results = evaluate(
        dataset,
        model,
        arguments.method,
        arguments.metric,
        controls=arguments.controls,
        target=arguments.target,
        statistics=arguments.statistics,
        redo=arguments.redo,
        drop=arguments.drop,
        **_run_options(arguments),
    )
    _print_mean_scores(results)
    _print_warning_counts(results)
    print(f"For intervals, curves and maps: captum-faithful report {printable(arguments.out)}")

    # The output folder may hold failures of methods that only an earlier command asked for. They do
    # not affect this command's exit status. A failure without a method concerns the image itself,
    # and always does.
    requested = results.methods
    if arguments.method:
        requested = [variant.label for variant in arguments.variants]
    has_failed = any(
        failure.method is None or failure.method in requested for failure in results.failures
    )
    return 1 if has_failed else 0


def run_inspect(arguments: Namespace) -> int:
    """Look for shortcuts that a classifier relies on, and print those that are confirmed."""
    # This imports timm, which would cost the other commands time and 150 MB of memory.
    from ..inspection.run import inspect_model

    dataset = _dataset_from(arguments)
    model = _model_for_workers(arguments)
    inspection = inspect_model(
        dataset,
        model,
        per_class=arguments.per_class,
        method=arguments.method,
        suspects=arguments.suspect or (),
        retest=arguments.retest,
        fail_above=arguments.fail_above,
        **_run_options(arguments),
    )
    given = [*inspection.suspects, *inspection.retests]
    for text in dict.fromkeys(map(str, [*inspection.findings, *given])):
        print(printable(text))
    for name, reason in islice(inspection.untested.items(), _MOST_UNTESTED_PRINTED):
        print(printable(f"'{name}' was not tested. {reason}"))
    if len(inspection.untested) > _MOST_UNTESTED_PRINTED:
        print(f"In all, {len(inspection.untested)} classes were not tested.")
    if inspection.verdict == "untested":
        print("No class could be tested for shortcuts, so this is no all-clear.")
    elif inspection.verdict == "none confirmed":
        print("No shortcut was confirmed in the classes that were tested.")
    print(f"The page is {printable(inspection.page)}; the other files are beside it.")

    if inspection.failed:
        worst = max([*inspection.findings, *given], key=lambda finding: finding.turned)
        print(printable(f"The model fails --fail-above {arguments.fail_above:g}. {worst}"))
        return _ABOVE_THE_LIMIT
    # A gate must not pass a model of which nothing was tested.
    has_idle_gate = arguments.fail_above is not None and inspection.verdict == "untested"
    return 1 if inspection.results.failures or (has_idle_gate and not given) else 0


def run_report(arguments: Namespace) -> int:
    """Write the report of an evaluation."""
    page = write_report(arguments.folder, reference=arguments.reference)
    print(f"The report is {printable(page)}; the CSV files, tables.tex and a figure are beside it.")
    return 0


def run_funnybirds(arguments: Namespace) -> int:
    """Run the FunnyBirds protocols for each method, and print the scores."""
    model = model_from(arguments)
    model._preprocessing.check_linear("FunnyBirds")
    statistics = statistics_files(arguments.variants, arguments.statistics)
    runners = [
        MethodRunner(variant, model, statistics.get(variant.label))
        for variant in arguments.variants
    ]
    # A wrong option or output file should stop the command before the first long run.
    for runner in runners:
        runner.prepare()
    if arguments.out:
        check_replaceable(arguments.out, csv_mark(_FUNNYBIRDS_HEADER))

    scores_by_method: list[tuple[str, FunnyBirdsScores]] = []
    try:
        for runner in runners:
            adapter = _FunnyBirdsAdapter(runner, arguments.seed)
            scores = evaluate_funnybirds(
                arguments.dataset,
                model=adapter,
                explainer=adapter,
                published=arguments.published,
                limit=arguments.limit,
                seed=arguments.seed,
            )
            scores_by_method.append((runner.variant.label, scores))
            if arguments.out:
                _write_funnybirds_scores(arguments.out, scores_by_method)
    finally:
        # The methods that have finished are shown even after an error or Ctrl-C.
        if scores_by_method:
            _print_funnybirds_scores(scores_by_method)
    return 0


def model_from(arguments: Namespace, default_name: str = "") -> LoadedModel:
    """Load the model that the options describe. Without --model, that is `default_name`."""
    if arguments.model is None and (arguments.checkpoint or arguments.prompt):
        raise ValueError("--checkpoint and --prompt need --model, to say which network is meant.")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    class_names = arguments.class_names
    if class_names is not None and class_names.is_dir():
        layout = getattr(arguments, "layout", None)  # Only some commands have --layout.
        class_names = read_dataset(class_names, layout=layout).class_names
    references = [
        read_image(path, pixel_range=arguments.pixel_range) for path in arguments.similar_to or ()
    ]
    # Only a user's transform is given a file's raw values, and so needs to know their range.
    has_user_transform = (arguments.transform or "").startswith("python:")
    return load_model(
        arguments.model or default_name,
        checkpoint=arguments.checkpoint,
        class_names=class_names,
        prompts=arguments.prompt,
        similar_to=references,
        transform=arguments.transform,
        pixel_range=arguments.pixel_range if has_user_transform else None,
        mean=arguments.mean,
        std=arguments.std,
        size=arguments.size,
        output=arguments.scores,
        one_at_a_time=arguments.one_at_a_time,
        device=arguments.device,
        dtype=arguments.dtype,
    )


def _calibration_images(arguments: Namespace) -> list[Path]:
    """Return the folder's images, or a seeded sample of them if --limit asks for fewer."""
    paths = list(images_in(arguments.folder))
    if len(paths) < 2:
        raise ValueError(
            f"Calibration needs two images or more; {arguments.folder} has {len(paths)}."
        )
    if arguments.limit and arguments.limit < len(paths):
        return random.Random(arguments.seed).sample(paths, arguments.limit)
    return paths


def _dataset_from(arguments: Namespace) -> Dataset:
    """Read the data set, and say how it was understood."""
    dataset = read_dataset(
        arguments.dataset,
        layout=arguments.layout,
        split=arguments.split,
        annotations=arguments.annotations,
        pixel_range=arguments.pixel_range,
    )
    print(f"{len(dataset.samples)} images, laid out as {dataset.layout}", flush=True)
    return dataset


def _model_for_workers(arguments: Namespace) -> LoadedModel:
    """Load the model for a run that may be spread over Ray's workers.

    This may change `arguments.ray` and `arguments.device`. `--device cuda` on a machine with
    several GPUs turns Ray on, if it is installed. With Ray, "auto" and "cuda" become "cpu", so that
    this process leaves the GPUs to the workers.
    """
    has_idle_gpus = arguments.device == "cuda" and torch.cuda.device_count() > 1
    if has_idle_gpus and not arguments.ray:
        if find_spec("ray"):
            arguments.ray = True
        else:
            print_message("One GPU is used. With the extra ray, all of them would be.", "warning")
    user_chose_cpu = arguments.device == "cpu"
    if arguments.ray and arguments.device in ("auto", "cuda"):
        arguments.device = "cpu"
    return replace(model_from(arguments), _keeps_to_cpu=user_chose_cpu)


def _run_options(arguments: Namespace) -> dict[str, Any]:
    """Return the keywords that `evaluate` and `inspect_model` both take."""
    return {
        "out": arguments.out,
        "limit": arguments.limit,
        "seed": arguments.seed,
        "mask_classes": not arguments.no_masking,
        "retry": arguments.retry,
        "ray": arguments.ray,
        "workers": arguments.workers,
        "threads": arguments.threads,
        "batch_size": arguments.batch_size,
        "decoders": arguments.decoders,
    }


def _print_mean_scores(results: Results) -> None:
    """Print the report's means, with a row for each score and a column for each method."""
    diagnostics = {method: results.diagnostics(method) for method in results.methods}
    # Each of the report's columns holds one score, and becomes a row of the printed table.
    columns = report_columns(results, diagnostics)
    rows = []
    for column in columns:
        direction = "higher" if column.higher_is_better else "lower"
        means = [_format_mean(values, len(results.images)) for values in column.values.values()]
        rows.append([column.title, direction, *means])

    if accuracy := accuracy_sentence(results):
        print(accuracy)
    print_table(["score", "better", *results.methods], rows)
    for sentence in unbeaten_controls([headline_column(columns)]):
        print(printable(sentence))


def _format_mean(values: np.ndarray, n_images: int) -> str:
    """Format the mean, and add its number of images if some have no score."""
    mean, _, n_scored = estimate(values)
    if n_scored < n_images:
        return f"{mean:.3f} (n={n_scored})"
    return f"{mean:.3f}"


def _print_warning_counts(results: Results) -> None:
    """Say for each method how many of its maps came with a warning."""
    warned_maps = set()
    with connected(results.path) as db:
        for image, method, metric, _message in read_problems(db, "warning"):
            # Only a warning that names a method and no metric is about a map. One without a method
            # is about the image, and one with a metric is about that metric's score.
            if method and not metric:
                warned_maps.add((method, image))
    counts = Counter(method for method, _image in warned_maps)
    for method, count in sorted(counts.items()):
        print_message(f"{count} of the maps of {method} have warnings. See the report.", "warning")


class _FunnyBirdsAdapter(nn.Module):
    """This adapter is both the model and the explainer that `evaluate_funnybirds` asks for.

    The protocols pass renders with pixels in [0, 1]. It resizes them by nearest neighbour, without
    a crop, and normalises them for the loaded model.
    """

    def __init__(self, runner: MethodRunner, seed: int) -> None:
        super().__init__()
        self._runner = runner
        self._seed = seed
        self.network = runner.model.module
        self.output_kind = runner.model.output

    def forward(self, renders: Tensor) -> Any:
        return self.network(self._preprocess(renders))

    def attribute(self, renders: Tensor, target: int) -> Tensor:
        """Return the map, (1, h, w), for a batch of one render."""
        inputs = self._preprocess(renders.detach())
        return self._runner.run(inputs, target, self._seed).map[None]

    def _preprocess(self, renders: Tensor) -> Tensor:
        preprocessing = self._runner.model._preprocessing
        resized = interpolate(renders, preprocessing.size, mode="nearest")
        return preprocessing.from_pixels(resized)


def _write_funnybirds_scores(
    path: Path, scores_by_method: Sequence[tuple[str, FunnyBirdsScores]]
) -> None:
    rows = [(method, *astuple(scores)) for method, scores in scores_by_method]
    write_csv(path, _FUNNYBIRDS_HEADER, rows)


def _print_funnybirds_scores(scores_by_method: Sequence[tuple[str, FunnyBirdsScores]]) -> None:
    rows = []
    for method, scores in scores_by_method:
        *fractions, n_images = astuple(scores)
        rounded = [f"{fraction:.3f}" for fraction in fractions]
        rows.append([method, *rounded, n_images])
    print_table(_FUNNYBIRDS_HEADER, rows)
