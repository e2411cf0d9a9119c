"""`captum-faithful explain`."""

import io
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from captum_common.files import write_atomically
from captum_common.plotting import shortened

from ..images import FIGURE_SUFFIX, UnreadableImageError, images_in, read_image, sample_photo
from ..methods.runner import Runner, statistics_files
from ..models.class_names import find_class
from ..models.loading import LoadedModel
from .figure import Entry, draw_png, panels
from .loading import model_from
from .naming import distinct_names, safe_name
from .terminal import one_line_warnings, print_message, print_table, printable

_HEADER = ("image", "method", "model", "class", "confidence", "explained", "seconds", "figure")


class Job(NamedTuple):
    runner: Runner
    target: int | None
    file_label: str


def run(arguments: Namespace) -> int:
    paths = _gather(arguments.images, arguments.out)
    if arguments.out.exists() and not arguments.out.is_dir():
        raise ValueError(f"--out must be a folder, but {arguments.out} is a file.")
    stems = distinct_names([path.stem for path in paths])
    if arguments.target is not None:  # so that another class's files do not replace these
        stems = [f"{stem}.{safe_name(arguments.target)[:32]}" for stem in stems]
    jobs: list[Job] = []
    lines: list[Sequence[object]] = []
    n_skipped = 0
    try:
        for path, stem in zip(tqdm(paths, unit="image", leave=False), stems, strict=True):
            try:
                image = read_image(path)
            except UnreadableImageError as error:
                print_message(error, "skipped")
                n_skipped += 1
                continue
            jobs = jobs or _jobs(arguments)  # no model is loaded for files that cannot be read
            with one_line_warnings(about=path.name):
                lines += [(path.name, *line) for line in _explain(image, stem, jobs, arguments)]
    finally:
        if lines:
            print_table(_HEADER, lines)
    if lines:
        print(f"Figures and maps are in {printable(arguments.out)}")
    return 1 if n_skipped else 0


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
    models: dict[str, LoadedModel] = {}
    labels = distinct_names([variant.label for variant in arguments.variants])
    files, jobs = statistics_files(arguments.variants, arguments.statistics), []
    for variant, label in zip(arguments.variants, labels, strict=True):
        name = arguments.model or variant.method.default_model
        if name not in models:
            models[name] = model_from(arguments, name)
        model, wanted = models[name], arguments.target
        target = None if wanted is None else find_class(wanted, model.class_names)
        jobs.append(Job(Runner(variant, model, files.get(variant.label)), target, label))
    return jobs


def _explain(
    image: Image.Image, stem: str, jobs: Sequence[Job], arguments: Namespace
) -> list[Sequence[object]]:
    figure_name = f"{stem}.{safe_name('+'.join(job.file_label for job in jobs))}{FIGURE_SUFFIX}"
    entries = []
    lines: list[Sequence[object]] = []
    for runner, target, file_label in jobs:
        model, label, started = runner.model, runner.variant.label, time.perf_counter()
        x = model.preprocess(image)
        column = int(model._read(x).log_odds.argmax()) if target is None else target
        maps = runner.run(x, column, arguments.seed, show_progress=True)
        seconds = time.perf_counter() - started
        buffer = io.BytesIO()
        np.save(buffer, maps.map.cpu().float().numpy())
        write_atomically(arguments.out / f"{stem}.{file_label}.npy", buffer.getvalue())
        row, name = panels(runner, maps, x, column), model.class_names[column]
        if runner.variant.options:
            row = replace(row, method=shortened(label, 36))
        entries.append(Entry(row, model.pixels(image), name, model.name))
        figures = f"{row.confidence:.3f}", f"{row.explained_confidence:.3f}", f"{seconds:.1f}"
        lines.append((label, shortened(model.name, 24), shortened(name, 28), *figures, figure_name))
    write_atomically(arguments.out / figure_name, draw_png(entries))
    return lines
