"""The work on one image. It is the same in this process and on a Ray actor."""

import io
import math
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..datasets.boxes import boxes_as_seen
from ..images import read_image
from ..methods import Variant
from ..models import LoadedModel
from ..runner import Runner
from .masking import only_classes
from .metric_table import Metric, Scene
from .stored_maps import NativeMap, on_own_grid, pack
from .tasks import Done, Facts, Job, MadeMap, Problem, Task

_THUMBNAIL_PIXELS = 128


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to know, beside its tasks."""

    model: LoadedModel
    variants: Sequence[Variant]  # those with maps still to make
    metrics: Sequence[Metric]
    statistics: Mapping[str, Path]  # by method
    class_indices: Mapping[str, int]  # by label; empty if the classes are not the model's
    explains_labels: bool
    boxes_by_class: bool  # whether a class that the image lacks has no region
    masks_classes: bool
    upright: bool
    seed: int


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._model = setup, setup.model
        self._metrics = {metric.label: metric for metric in setup.metrics}
        self._labels = {index: label for label, index in setup.class_indices.items()}
        self._runners = {
            variant.label: Runner(variant, setup.model, setup.statistics.get(variant.label))
            for variant in setup.variants
        }
        for runner in self._runners.values():
            runner.prepare()

    def work(self, task: Task) -> Done:
        """Whatever goes wrong with the image, a method or a metric is recorded, and not raised."""
        done = Done(task.item.name)
        masks = self._setup.masks_classes
        masking = only_classes(self._model, self._labels) if masks else nullcontext()
        with masking, _recording(done, None, None):
            done.facts, scene = self._look_at(task)
            for job in task.jobs:
                with _recording(done, job.method, None):
                    self._do(job, scene, done)
        return done

    def _look_at(self, task: Task) -> tuple[Facts, Scene]:
        sample, model = task.item.sample, self._model
        photo = read_image(sample.path, upright=self._setup.upright)
        annotation, seen = sample.annotation(), model._preprocessing.cropped(photo)
        image = model._preprocessing.normalised(seen)[None].to(model.device)
        forward = _remembering(model, image)
        log_odds = model._log_odds(image, forward)
        predicted = int(log_odds.argmax())
        labels = [task.item.label] if task.item.label else annotation.labels
        known = [self._setup.class_indices[c] for c in labels if c in self._setup.class_indices]
        label = predicted if predicted in known else next(iter(known), None)
        target = label if self._setup.explains_labels else predicted
        if task.known is not None:  # rounding on other hardware must not change the class
            target = task.known.target
        if target is None:
            raise ValueError("The image has no label, so its true class cannot be explained.")
        own = tuple(box for box in annotation.boxes if box.label == self._labels.get(target))
        if own or self._setup.boxes_by_class:
            annotation = annotation._replace(boxes=own)
        boxes = cache(partial(boxes_as_seen, annotation, photo.size, model._preprocessing))
        try:
            drawn = boxes()
        except ValueError:  # the metrics that need boxes will report it
            drawn = None
        confidence = float(log_odds[target].sigmoid())
        classes = (label, predicted, target)
        facts = Facts(checksum_of(sample.path), *classes, confidence, drawn, _thumbnail(seen))
        if task.known is not None:
            _check_unchanged(task.known, facts, known)
        return facts, Scene(model, forward, image, target, boxes)

    def _do(self, job: Job, scene: Scene, done: Done) -> None:
        if job.stored is None:
            native, done.maps[job.method] = self._make_map(self._runners[job.method], scene)
        else:
            native = job.stored.unpack()
        # Always from the form that is stored, so that a metric added later sees the very same map.
        maps = native.at_size(self._model.size)
        for label in job.metrics:
            with _recording(done, job.method, label):
                done.scores[job.method, label] = self._metrics[label].score(scene, maps)

    def _make_map(self, runner: Runner, scene: Scene) -> tuple[NativeMap, MadeMap]:
        rows: list[int] = []
        count = self._model.module.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
        with count:
            started = time.perf_counter()
            outcome = runner.run(scene.image, scene.target, self._setup.seed, resolution="layer")
            values = outcome.map.cpu()  # which waits for a GPU to finish
            seconds = time.perf_counter() - started
        native = on_own_grid(values)
        return native, MadeMap(pack(native), seconds, sum(rows), outcome.diagnostics)


def checksum_of(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _check_unchanged(before: Facts, now: Facts, labels: Sequence[int]) -> None:
    """Labels and boxes may be added later, but not exchanged."""
    changes = {
        "file": before.checksum != now.checksum,
        "label": before.label not in (None, *labels),
        "boxes": bool(before.boxes) and before.boxes != now.boxes,
    }
    if changed := [name for name, differs in changes.items() if differs]:
        raise ValueError(
            f"Since its first maps were made, the image's {' and '.join(changed)} changed. "
            "Restore the data set, or choose another --out."
        )


def _remembering(model: LoadedModel, image: Tensor) -> Callable[[Tensor], Any]:
    """The model, which scores the clean image once however many metrics ask."""
    module, clean = model.module, list[Any]()

    def forward(images: Tensor) -> Any:
        if not torch.equal(images, image):
            return module(images)
        if not clean:
            clean.append(module(images))
        return clean[0]

    return forward


@contextmanager
def _recording(done: Done, method: str | None, metric: str | None) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except Exception as error:
            explained = isinstance(error, ValueError | OSError) and str(error)
            done.problems.append(Problem(method, metric, "error", explained or repr(error)))
    messages = dict.fromkeys(str(warning.message) for warning in caught)
    done.problems += [Problem(method, metric, "warning", message) for message in messages]


def _thumbnail(seen: Image.Image) -> bytes:
    small, buffer = seen.reduce(math.ceil(max(seen.size) / _THUMBNAIL_PIXELS)), io.BytesIO()
    small.save(buffer, "JPEG", quality=70)
    return buffer.getvalue()
