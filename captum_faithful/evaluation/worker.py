"""The work on one image. It is the same in this process and on a Ray actor."""

import io
import math
import time
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from captum_common.forward import remembering
from captum_metrics._explainers import one_per_class

from ..datasets.boxes import boxes_as_seen
from ..images import UnreadableImageError, read_image
from ..methods.runner import Runner
from ..methods.variants import Variant
from ..models.loading import LoadedModel
from .messages import ImageInfo, ImageResult, ImageWork, Job, MapResult, Problem
from .scoring import Again, Batch, Metric
from .stored_maps import NativeMap, pack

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
    companions: Sequence[Path] = ()  # from which a mosaic takes its other three images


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

    def work(self, task: ImageWork) -> ImageResult:
        """Whatever goes wrong with the image, a method or a metric is recorded, and not raised."""
        done = ImageResult(task.item.name)
        masks = self._setup.masks_classes
        masking = _only_classes(self._model, self._labels) if masks else nullcontext()
        with masking, _recording(done, None, None):
            done.info, batch = self._look_at(task)
            for job in task.jobs:
                with _recording(done, job.method, None):
                    self._do(job, batch, done)
        return done

    def _look_at(self, task: ImageWork) -> tuple[ImageInfo, Batch]:
        sample, model = task.item.sample, self._model
        photo = read_image(sample.path, upright=self._setup.upright)
        annotation, seen = sample.annotation(), model._preprocessing.cropped(photo)
        image = model._preprocessing.normalised(seen)[None].to(model.device)
        forward = remembering(model.module, image)
        reading = model._read(image, forward)
        predicted = int(reading.log_odds.argmax())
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
        confidence = float(reading.value[target])
        classes = (label, predicted, target)
        info = ImageInfo(checksum_of(sample.path), *classes, confidence, drawn, _thumbnail(seen))
        if task.known is not None:
            _check_unchanged(task.known, info, known)
        return info, Batch(model, forward, image, target, boxes)

    def _do(self, job: Job, batch: Batch, done: ImageResult) -> None:
        if job.stored is None:
            native, done.maps[job.method] = self._make_map(self._runners[job.method], batch)
        else:
            native = job.stored.unpack()
        # Always from the form that is stored, so that a metric added later sees the very same map.
        maps = native.at_size(self._model.size)
        for label in job.metrics:
            with _recording(done, job.method, label):
                metric = self._metrics[label]
                done.scores[job.method, label] = (
                    metric.score_method(batch, maps, self._again(job.method, batch, done.name))
                    if metric.needs_method
                    else metric.score(batch, maps)
                )

    def _again(self, method: str, batch: Batch, name: str) -> Again:
        runner = self._runners[method]

        def explain(image: Tensor, other_seed: bool = False) -> Tensor:
            seed = self._setup.seed
            made = runner.run(image, batch.target, seed, own_grid=True, other_seed=other_seed)
            return NativeMap(made.map.cpu().float(), runner.row.upsampling).at_size(
                self._model.size
            )

        def companions() -> Tensor:
            images, classes = self._companions
            others = [place for place, own in enumerate(classes) if own != batch.target]
            if len(chosen := one_per_class(others, classes)[:3]) < 3:
                raise ValueError(
                    "class_contrast needs four classes, and the model predicts fewer on the "
                    f"first {len(classes)} images of the sample. Leave the metric out."
                )
            return torch.cat([images[place] for place in chosen])

        return Again(explain, companions, zlib.crc32(name.encode(errors="replace")) % 4)

    @cached_property
    def _companions(self) -> tuple[list[Tensor], list[int]]:
        """With their predicted classes."""
        images = []
        for path in self._setup.companions:
            with suppress(UnreadableImageError):  # it is reported when its own turn comes
                images.append(self._model.preprocess(read_image(path, upright=self._setup.upright)))
        return images, [int(self._model._read(image).log_odds.argmax()) for image in images]

    def _make_map(self, runner: Runner, batch: Batch) -> tuple[NativeMap, MapResult]:
        rows: list[int] = []
        count = self._model.module.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
        with count:
            started = time.perf_counter()
            maps = runner.run(batch.image, batch.target, self._setup.seed, own_grid=True)
            values = maps.map.cpu()  # which waits for a GPU to finish
            seconds = time.perf_counter() - started
        native = NativeMap(values.float(), runner.row.upsampling)
        return native, MapResult(pack(native), seconds, sum(rows), maps.diagnostics)


def checksum_of(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _check_unchanged(before: ImageInfo, now: ImageInfo, labels: Sequence[int]) -> None:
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


def _only_classes(model: LoadedModel, kept: Collection[int]) -> AbstractContextManager[Any]:
    """Within the block, every other class has a confidence of zero. None is renumbered."""
    is_kept = torch.zeros(len(model.class_names), dtype=torch.bool, device=model.device)
    is_kept[list(kept)] = True
    return model.module.register_forward_hook(
        lambda _, __, raw: model._score.restricted(raw, is_kept)
    )


@contextmanager
def _recording(done: ImageResult, method: str | None, metric: str | None) -> Iterator[None]:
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
