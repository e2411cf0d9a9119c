"""`captum-faithful explain`.

The figure of one image: a row of panels for each method.
"""

import io
import textwrap
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.arguments import Call
from captum_common.maps import soft_map, summed_map
from captum_common.plotting import (
    PANEL_INCHES,
    ROW_INCHES,
    Panel,
    Row,
    draw_panels,
    draw_row,
    shortened,
)
from captum_common.question import NothingToExplainError, Question
from captum_common.score.classes import Classes
from captum_common.storage import weights_digest, write_atomically
from captum_common.warnings import RunWarning, warn

from ..images import FIGURE_SUFFIX, UnreadableImageError, images_in, read_image, sample_photo
from ..methods.runner import Maps, MethodRunner, statistics_files
from ..methods.table import Variant, parse_variant
from ..models.loaded import LoadedModel, find_class
from ..tasks.task import Task
from .index import Index, distinct_names, safe_name
from .loading import model_from
from .terminal import one_line_warnings, print_message, print_table, printable


class Entry(NamedTuple):
    row: Row
    photo: Tensor
    class_name: str
    model_name: str


def panels(runner: MethodRunner, maps: Maps, image: Tensor, target: int) -> Row:
    """What to draw. For a method that returns only a map, the confidences are measured here."""
    if maps.record is not None:
        return maps.record._row(0)
    summed = summed_map(maps.map[None], 1, image.shape[2:]).to(image.device)
    soft = soft_map(summed, "positive")
    with Question(
        runner.model.module, Call(image, target=[target]), output=runner.output
    ) as question:
        clean, explained = (
            question.read_clean(),
            question.read_masked(lambda _: soft, question.batch.examples),
        )
    return Row(
        runner.display_name,
        heat=soft[0],
        mask=soft[0],
        evidence=summed[0],
        evidence_title="Raw values",
        quantity=question.quantity,
        confidence=float(clean.value),
        explained_confidence=float(explained.value),
    )


def draw_png(entries: Sequence[Entry]) -> bytes:
    size = (4 * PANEL_INCHES + 0.3, len(entries) * ROW_INCHES)
    figure = Figure(figsize=size, layout="constrained")
    for axes, entry in zip(figure.subplots(len(entries), 4, squeeze=False), entries, strict=True):
        draw_row(axes, entry.row, entry.photo, shortened(entry.class_name, 32))
        axes[0].set_ylabel(textwrap.fill(entry.model_name, 36), fontsize=9, parse_math=False)
    return _as_png(figure)


def draw_task_png(groups: Sequence[Sequence[Panel]]) -> bytes:
    return _as_png(draw_panels(Figure(layout="constrained"), groups))


def _as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


_MOST_PANELS = 9


@dataclass
class Job:
    variant: Variant
    model: LoadedModel
    statistics: Path | None
    file_label: str
    _runner: MethodRunner | None = None

    def runner_for(self, image: Image.Image, against: str | None) -> MethodRunner:
        """The same for every image, unless the model's columns differ."""
        model, variant = self.model._for_image(image), self.variant
        if self._runner is None or self._runner.model is not model:
            if against is not None:
                rival = find_class(against, model.class_names)
                variant = replace(variant, options={**variant.options, "against": rival})
            self._runner = MethodRunner(variant, model, self.statistics)
        return self._runner


def run_explain(arguments: Namespace) -> int:
    paths = _gather(arguments.images, arguments.out)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise ValueError(f"--out must be a folder, but {arguments.out} is a file.")
    stems = [safe_name(path.stem) for path in paths]
    if arguments.target is not None:  # so that another class's files do not replace these
        stems = [f"{stem}.{safe_name(arguments.target)[:32]}" for stem in stems]
    if arguments.against is not None:
        if others := [v.name for v in arguments.variants if not v.method.record]:
            raise ValueError(f"--against is for the MHE family, CoIBA and IBA, not {others[0]}.")
        stems = [f"{stem}.not-{safe_name(arguments.against)[:32]}" for stem in stems]
    index = Index(arguments)
    jobs: list[Job] = []
    lines: list[Sequence[object]] = []
    n_skipped = 0
    try:
        for place, path in enumerate(tqdm(paths, unit="image", leave=False)):
            try:
                image = read_image(path, pixel_range=arguments.pixel_range)
            except UnreadableImageError as error:
                print_message(error, "skipped")
                n_skipped += 1
                continue
            if not jobs:  # no model is loaded for files that cannot be read
                jobs = _jobs(arguments)
                weights = weights_digest(jobs[0].model.module)[:8] if arguments.model else ""
                stems = index.claim(paths, stems, weights)
            try:
                with one_line_warnings(about=path.name):
                    found = _explain(image, stems[place], jobs, arguments)
            except NothingToExplainError as error:
                if len(paths) == 1:
                    raise
                print_message(f"{path}: {error}", "skipped")
                n_skipped += 1
                continue
            lines += [(path.name, *line) for line in found]
    finally:
        if lines:
            print_table(_header(jobs, arguments), lines)
    if lines:
        print(f"Figures and maps are in {printable(arguments.out)}")
    return 1 if n_skipped else 0


def _header(jobs: Sequence[Job], arguments: Namespace) -> tuple[str, ...]:
    quantity = "confidence" if isinstance(jobs[0].model._tried, Classes) else "value"
    if arguments.against is not None:
        quantity = "lead"
    return "image", "method", "model", "class", quantity, "explained", "seconds", "figure"


def _gather(given: Sequence[Path], out: Path) -> list[Path]:
    """The files, each once. Earlier results that lie inside a folder are not photos to explain."""
    paths: dict[Path, Path] = {}
    for entry in given or [sample_photo()]:
        found = [entry]
        if entry.is_dir():
            found = [path for path in images_in(entry) if not _is_result(path, out)]
            if not found:
                raise ValueError(f"There are no images in {entry}.")
        for path in found:
            paths.setdefault(path.resolve(), path)
    return list(paths.values())


def _is_result(path: Path, out: Path) -> bool:
    return path.name.endswith(FIGURE_SUFFIX) and path.parent.resolve() == out.resolve()


def _jobs(arguments: Namespace) -> list[Job]:
    load, variants = cache(partial(model_from, arguments)), arguments.variants
    if arguments.model and arguments.method is None:  # a costly model brings a smaller budget
        own = getattr(load(arguments.model)._tried, "default_method", None)
        variants = [parse_variant(own)] if own else variants
    labels = distinct_names([variant.label for variant in arguments.variants])
    files, jobs = statistics_files(variants, arguments.statistics), []
    for variant, label in zip(variants, labels, strict=True):
        model = load(arguments.model or variant.method.default_model)
        jobs.append(Job(variant, model, files.get(variant.label), label))
    return jobs


def _columns(model: LoadedModel, x: Tensor, wanted: str | None) -> list[int]:
    """The class that was asked for, or else every object or word, or else the prediction."""
    if wanted is not None:
        return [find_class(wanted, model.class_names)]
    if len(getattr(model.module, "prompts", ())) == 1:  # not its negation, however likely that is
        return [1]
    columns = model.module._subjects() if isinstance(model.module, Task) else None
    if columns is None:
        with Question(model.module, Call(x), output=model._score) as question:
            return question.score.default_targets(question.clean_columns()).tolist()
    if len(columns) > _MOST_PANELS:
        count = f"{_MOST_PANELS} of {len(columns)}"
        warn(RunWarning(f"Only the first {count} are drawn. --target picks another."))
    return columns[:_MOST_PANELS]


def _explain(
    image: Image.Image, stem: str, jobs: Sequence[Job], arguments: Namespace
) -> list[Sequence[object]]:
    figure_name = f"{stem}.{safe_name('+'.join(job.file_label for job in jobs))}{FIGURE_SUFFIX}"
    entries, groups = [], []
    lines: list[Sequence[object]] = []
    for job in jobs:
        runner = job.runner_for(image, arguments.against)
        model = runner.model
        x, photo, started = model.preprocess(image), model.pixels(image), time.perf_counter()
        columns, label = _columns(model, x, arguments.target), job.variant.label
        found = runner.run_each(x, columns, arguments.seed)
        seconds, rows = (time.perf_counter() - started) / len(columns), []
        for column, maps in zip(columns, found, strict=True):
            np.save(buffer := io.BytesIO(), maps.map.cpu().float().numpy())
            own = f"{stem}.{column}" if len(columns) > 1 else stem
            write_atomically(
                arguments.out / f"{own}.{job.file_label}.npy", buffer.getvalue(), b"NUMPY"
            )
            row, name = panels(runner, maps, x, column), model.class_names[column]
            rows.append((column, row))
            if arguments.against is not None:
                rival = model.class_names[find_class(arguments.against, model.class_names)]
                name = f"{shortened(name, 13)}, not {shortened(rival, 13)}"
            if job.variant.options:
                row = replace(row, method=shortened(label, 36))
            entries.append(Entry(row, photo, name, model._title))
            figures = f"{row.confidence:.3f}", f"{row.explained_confidence:.3f}", f"{seconds:.1f}"
            lines.append(
                (label, shortened(model.name, 24), shortened(name, 32), *figures, figure_name)
            )
        if isinstance(model.module, Task):
            groups.append(model.module._panels(photo, rows))
    picture = draw_task_png(groups) if groups else draw_png(entries)
    write_atomically(arguments.out / figure_name, picture, b"PNG")
    return lines
