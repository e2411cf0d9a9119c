"""The `explain` command writes a figure and the raw maps of each image.

A classifier's figure has a row of four panels for each method. A `Task` wraps another kind of
model, such as a detector, and its figure has a panel for each object, word or reference instead.

A "column" is an index into the model's output: a class, or one of a task's objects, words or
references. A "stem" is the start that the names of one image's files share (see `index.py`).
"""

import io
import textwrap
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.arguments import Call
from captum_common.maps import soft_map, summed_map
from captum_common.plotting import PANEL_INCHES, ROW_INCHES, Row, draw_panels, draw_row, shortened
from captum_common.question import NothingToExplainError, Question
from captum_common.score.classes import Classes
from captum_common.storage import weights_digest, write_atomically
from captum_common.warnings import RunWarning, warn

from ..images import FIGURE_SUFFIX, UnreadableImageError, images_in, read_image, sample_photo
from ..methods.runner import MethodOutput, MethodRunner, statistics_files
from ..methods.table import Variant, parse_variant
from ..models.loaded import LoadedModel, find_class
from ..tasks.task import Task
from .commands import model_from
from .index import Index, distinct_names, safe_name
from .terminal import one_line_warnings, print_message, print_table, printable

_MOST_PANELS = 9  # A task's figure is hard to read with more.
_CLASS_NAME_LENGTH = 32  # Longer names are cut, in file names, figures and the printed table.


class FigureRow(NamedTuple):
    """This holds what one row of a classifier's figure shows."""

    row: Row
    photo: Tensor
    class_name: str
    model_name: str


@dataclass
class _Job:
    """A job is one `--method`, with the model that it explains."""

    variant: Variant
    model: LoadedModel
    statistics: Path | None
    file_label: str  # It stands for the method in file names.
    _runner: MethodRunner | None = None

    def runner_for(self, image: Image.Image, against: str | None) -> MethodRunner:
        """Return a runner of the method for this image.

        A classifier's runner serves all the images. A model whose columns depend on the image, as
        a detector's do, needs a new one each time.
        """
        model = self.model._for_image(image)
        if self._runner is None or self._runner.model is not model:
            variant = self.variant
            if against is not None:
                rival = find_class(against, model.class_names)
                variant = replace(variant, options={**variant.options, "against": rival})
            self._runner = MethodRunner(variant, model, self.statistics)
        return self._runner


class _JobResult(NamedTuple):
    """A job's result holds what there is to show of one image, after the maps have been saved."""

    job: _Job
    model: LoadedModel  # This is the job's model, with the columns of this image.
    photo: Tensor
    rows: Sequence[tuple[int, Row]]  # Each comes with the column of the output that it explains.
    seconds_per_map: float


def run_explain(arguments: Namespace) -> int:
    """Explain each image with each method, and return 1 if an image had to be skipped."""
    paths = _image_paths(arguments.images, arguments.out)
    _check_options(arguments)
    stems = [_preferred_stem(path, arguments) for path in paths]
    index = Index(arguments)
    jobs: list[_Job] = []
    table: list[list[str]] = []
    n_skipped = 0
    try:
        for position, path in enumerate(tqdm(paths, unit="image", leave=False)):
            try:
                image = read_image(path, pixel_range=arguments.pixel_range)
            except UnreadableImageError as error:
                print_message(error, "skipped")
                n_skipped += 1
                continue

            # Loading a model is slow, so it waits for the first image that can be read.
            if not jobs:
                jobs = _make_jobs(arguments)
                digest = weights_digest(jobs[0].model.module)[:8] if arguments.model else ""
                stems = index.claim(paths, stems, digest)

            try:
                with one_line_warnings(about=path.name):
                    table += _explain_image(image, path.name, stems[position], jobs, arguments)
            except NothingToExplainError as error:
                if len(paths) == 1:
                    raise
                print_message(f"{path}: {error}", "skipped")
                n_skipped += 1
    finally:
        # The images that have been explained are listed even after an error or Ctrl-C.
        if table:
            print_table(_table_header(jobs[0].model, arguments.against), table)
    if table:
        print(f"Figures and maps are in {printable(arguments.out)}")
    return 1 if n_skipped else 0


def draw_png(entries: Sequence[FigureRow]) -> bytes:
    """Return a PNG file that has a row of four panels for each entry."""
    width = 4 * PANEL_INCHES + 0.3  # The extra is for the model's name.
    height = len(entries) * ROW_INCHES
    figure = Figure(figsize=(width, height), layout="constrained")
    grid = figure.subplots(len(entries), 4, squeeze=False)
    for axes, entry in zip(grid, entries, strict=True):
        draw_row(axes, entry.row, entry.photo, shortened(entry.class_name, _CLASS_NAME_LENGTH))
        axes[0].set_ylabel(textwrap.fill(entry.model_name, 36), fontsize=9, parse_math=False)
    return _as_png(figure)


def _image_paths(files_and_folders: Sequence[Path], out: Path) -> list[Path]:
    """Return the images that the user has named, each once, or else the bundled photo."""
    if not files_and_folders:
        return [sample_photo()]
    by_resolved_path: dict[Path, Path] = {}
    for source in files_and_folders:
        paths = _photos_in(source, out) if source.is_dir() else [source]
        for path in paths:
            by_resolved_path.setdefault(path.resolve(), path)
    return list(by_resolved_path.values())


def _photos_in(folder: Path, out: Path) -> list[Path]:
    """Return a folder's images, except the figures that an earlier command wrote into `out`."""
    photos = []
    for path in images_in(folder):
        is_figure = path.name.endswith(FIGURE_SUFFIX) and path.parent.resolve() == out.resolve()
        if not is_figure:
            photos.append(path)
    if not photos:
        raise ValueError(f"There are no images in {folder}.")
    return photos


def _check_options(arguments: Namespace) -> None:
    if arguments.out.exists() and not arguments.out.is_dir():
        raise ValueError(f"--out must be a folder, but {arguments.out} is a file.")
    if arguments.against is None:
        return
    for variant in arguments.variants:
        if not variant.method.has_explain:
            raise ValueError(f"--against is for the MHE family, CoIBA and IBA, not {variant.name}.")


def _preferred_stem(path: Path, arguments: Namespace) -> str:
    """Return how an image's files should start, such as "cat.tabby.not-lynx"."""
    stem = safe_name(path.stem)
    if arguments.target is not None:
        stem += "." + safe_name(arguments.target)[:_CLASS_NAME_LENGTH]
    if arguments.against is not None:
        stem += ".not-" + safe_name(arguments.against)[:_CLASS_NAME_LENGTH]
    return stem


def _make_jobs(arguments: Namespace) -> list[_Job]:
    """Return a job for each method. Without --model, each gets the model that suits it."""

    @cache
    def load(name: str) -> LoadedModel:
        return model_from(arguments, default_name=name)

    variants = arguments.variants
    file_labels = distinct_names(variant.label for variant in variants)
    if arguments.model and arguments.method is None:
        # A model that is slow to run, such as a language model, may name its own default method,
        # which needs fewer forward passes.
        default_method = getattr(load(arguments.model)._score_or_task, "default_method", None)
        if default_method:
            variants = [parse_variant(default_method)]

    statistics = statistics_files(variants, arguments.statistics)
    jobs = []
    for variant, file_label in zip(variants, file_labels, strict=True):
        model = load(arguments.model or variant.method.default_model)
        jobs.append(_Job(variant, model, statistics.get(variant.label), file_label))
    return jobs


def _explain_image(
    image: Image.Image, image_name: str, stem: str, jobs: Sequence[_Job], arguments: Namespace
) -> list[list[str]]:
    """Write one image's maps and its figure, and return its lines of the printed table."""
    results = [_run_job(job, image, stem, arguments) for job in jobs]

    methods = safe_name("+".join(job.file_label for job in jobs))
    figure_name = f"{stem}.{methods}{FIGURE_SUFFIX}"
    png = _draw_results(results, arguments.against)
    write_atomically(arguments.out / figure_name, png, mark=b"PNG")

    lines = []
    for result in results:
        for column, row in result.rows:
            class_name = _class_title(result.model, column, arguments.against)
            line = [
                image_name,
                result.job.variant.label,
                shortened(result.model.name, 24),
                shortened(class_name, _CLASS_NAME_LENGTH),
                f"{row.confidence:.3f}",
                f"{row.explained_confidence:.3f}",
                f"{result.seconds_per_map:.1f}",
                figure_name,
            ]
            lines.append(line)
    return lines


def _table_header(model: LoadedModel, against: str | None) -> list[str]:
    if against is not None:
        quantity = "lead"
    elif isinstance(model._score_or_task, Classes):
        quantity = "confidence"
    else:
        quantity = "value"
    return ["image", "method", "model", "class", quantity, "explained", "seconds", "figure"]


def _run_job(job: _Job, image: Image.Image, stem: str, arguments: Namespace) -> _JobResult:
    """Explain one image with one method, and save each map as a .npy file."""
    runner = job.runner_for(image, arguments.against)
    inputs = runner.model.preprocess(image)
    photo = runner.model.pixels(image)

    started = time.perf_counter()
    columns = _columns_to_explain(runner.model, inputs, arguments.target)
    explanations = runner.run_each(inputs, columns, arguments.seed)
    seconds_per_map = (time.perf_counter() - started) / len(columns)

    rows = []
    for column, explanation in zip(columns, explanations, strict=True):
        map_stem = f"{stem}.{column}" if len(columns) > 1 else stem
        _save_map(arguments.out / f"{map_stem}.{job.file_label}.npy", explanation.map)
        rows.append((column, _figure_row(runner, explanation, inputs, column)))
    return _JobResult(job, runner.model, photo, rows, seconds_per_map)


def _columns_to_explain(model: LoadedModel, inputs: Tensor, target: str | None) -> list[int]:
    """Return the `--target` class, or else a task's objects or words, or else the prediction."""
    if target is not None:
        return [find_class(target, model.class_names)]

    # A lone prompt has the columns "not the prompt" and "the prompt". The user means the second,
    # even if the first is more likely.
    prompts = getattr(model.module, "prompts", ())
    if len(prompts) == 1:
        return [1]

    columns = model.module._default_columns() if isinstance(model.module, Task) else None
    if columns is None:
        with Question(model.module, Call(inputs), output=model._score) as question:
            return question.score.default_targets(question.clean_columns()).tolist()
    if len(columns) > _MOST_PANELS:
        count = f"{_MOST_PANELS} of {len(columns)}"
        warn(RunWarning(f"Only the first {count} are drawn. --target picks another."))
    return columns[:_MOST_PANELS]


def _save_map(path: Path, raw_map: Tensor) -> None:
    buffer = io.BytesIO()
    np.save(buffer, raw_map.cpu().float().numpy())
    write_atomically(path, buffer.getvalue(), mark=b"NUMPY")


def _figure_row(
    runner: MethodRunner, explanation: MethodOutput, inputs: Tensor, target: int
) -> Row:
    """Return what the figure shows of one explanation.

    A method with an `explain` returns a record, which supplies the row. For a method that returns
    only a map, the confidences on the clean and on the masked image are measured here.
    """
    if explanation.record is not None:
        return explanation.record._row(0)
    raw_map = summed_map(explanation.map[None], n_examples=1, size=inputs.shape[2:])
    raw_map = raw_map.to(inputs.device)
    mask = soft_map(raw_map, "positive")
    call = Call(inputs, target=[target])
    with Question(runner.model.module, call, output=runner.output) as question:
        clean = question.read_clean()
        masked = question.read_masked(lambda _: mask, question.batch.examples)
    return Row(
        method=runner.display_name,
        heat=mask[0],
        inputs=inputs[0],
        explained_input=(mask * inputs)[0],
        evidence=raw_map[0],
        evidence_title="Raw values",
        quantity=question.quantity,
        confidence=float(clean.value),
        explained_confidence=float(masked.value),
    )


def _draw_results(results: Sequence[_JobResult], against: str | None) -> bytes:
    """Return the figure of one image as a PNG file. A task chooses its panels itself."""
    task_panels = [
        result.model.module._panels(result.photo, result.rows)
        for result in results
        if isinstance(result.model.module, Task)
    ]
    if task_panels:
        return _as_png(draw_panels(Figure(layout="constrained"), task_panels))

    entries = []
    for result in results:
        variant = result.job.variant
        for column, row in result.rows:
            # The label includes the options, which tell two runs of one method apart.
            if variant.options:
                row = replace(row, method=shortened(variant.label, 36))
            class_name = _class_title(result.model, column, against)
            entries.append(FigureRow(row, result.photo, class_name, result.model._title))
    return draw_png(entries)


def _class_title(model: LoadedModel, column: int, against: str | None) -> str:
    """Return the name of the class, or with --against a title such as "tabby, not lynx"."""
    name = model.class_names[column]
    if against is None:
        return name
    rival = model.class_names[find_class(against, model.class_names)]
    return f"{shortened(name, 13)}, not {shortened(rival, 13)}"


def _as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
