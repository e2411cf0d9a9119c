"""The work on one batch of images. It is the same in this process and on a Ray actor."""

import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Call
from captum_common.checks import to_host
from captum_common.question import Question
from captum_common.score.classes import Score
from captum_common.score.readings import Reading
from captum_metrics._explainers import one_per_class
from captum_metrics._inputs import Shared

from ..datasets import Annotation, Sample
from ..datasets.samples import Corners, boxes_as_seen
from ..images import PixelRange
from ..methods.runner import Maps, MethodRunner
from ..methods.table import Variant
from ..models.loaded import LoadedModel
from .batches import (
    Decoded,
    Decoder,
    ImageInfo,
    ImageResult,
    ImageWork,
    Item,
    Job,
    MapResult,
    Photo,
    attempt,
)
from .database import NativeMap, StoredMap, pack
from .scoring import Again, Batch, Metric

Images = Sequence[ImageResult]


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
    fixed_target: int | None = None  # the one column that is explained in every image
    pixel_range: PixelRange = None
    companions: Sequence[Sample] = ()  # from which a mosaic takes its other three images

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.model._preprocessing, self.upright, self.pixel_range)

    @cached_property
    def labels(self) -> dict[int, str]:
        return {index: label for label, index in self.class_indices.items()}

    def masking(self) -> AbstractContextManager[Any]:
        return _only_classes(self.model, self.labels) if self.masks_classes else nullcontext()

    def classes_of(self, item: Item, annotation: Annotation) -> list[int]:
        labels = [item.label] if item.label else annotation.labels
        return [self.class_indices[label] for label in labels if label in self.class_indices]

    def boxes_for(self, target: int, annotation: Annotation) -> Annotation:
        own = tuple(box for box in annotation.boxes if box.label == self.labels.get(target))
        return annotation._replace(boxes=own) if own or self.boxes_by_class else annotation


class _Clean(NamedTuple):
    """An image, and what the model makes of it."""

    image: Tensor
    score: Score
    columns: Tensor
    reading: Reading  # of every class, on the host


class _Ready(NamedTuple):
    clean: _Clean
    target: int
    boxes: Callable[[], Sequence[Corners]]


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._model = setup, setup.model
        self._metrics = {metric.label: metric for metric in setup.metrics}
        self._runners = {
            variant.label: MethodRunner(variant, setup.model, setup.statistics.get(variant.label))
            for variant in setup.variants
        }
        for runner in self._runners.values():
            runner.prepare()

    def work(
        self, tasks: Sequence[ImageWork], decoded: Sequence[Decoded] | None = None
    ) -> list[ImageResult]:
        """Whatever goes wrong with an image, a method or a metric is recorded, and not raised."""
        decoded = decoded or self._setup.decoder(task.item for task in tasks)
        results = {done.name: done for done, _ in decoded}
        with self._setup.masking():
            ready = self._look_at({task.item.name: task for task in tasks}, decoded)
            jobs = [
                (results[t.item.name], j) for t in tasks if t.item.name in ready for j in t.jobs
            ]
            for method in dict.fromkeys(job.method for _, job in jobs):
                self._do(method, [pair for pair in jobs if pair[1].method == method], ready)
        return list(results.values())

    def _look_at(
        self, tasks: Mapping[str, ImageWork], decoded: Sequence[Decoded]
    ) -> dict[str, _Ready]:
        photos = {done.name: photo for done, photo in decoded if photo is not None}

        def look(images: Images) -> list[_Ready]:
            own = self._clean([photos[done.name] for done in images])
            found = [
                self._describe(tasks[d.name], photos[d.name], c)
                for d, c in zip(images, own, strict=True)
            ]
            for done, (info, _) in zip(images, found, strict=True):
                done.info = info
            return [one for _, one in found]

        readable = [done for done, _ in decoded if done.name in photos]
        pairs = zip(readable, attempt(readable, None, None, look), strict=True)
        return {done.name: one for done, one in pairs if one is not None}

    def _clean(self, photos: Sequence[Photo]) -> list[_Clean]:
        model = self._model
        images = torch.stack([torch.tensor(photo.x) for photo in photos]).to(model.device)
        with Question(
            model.module, Call(images), output=model._score, dtype=model.dtype
        ) as question:
            columns = question.clean_columns()
            reading = question.on_host(question.score.every_column(columns))
        return [_Clean(x, question.score, columns[i], reading.at(i)) for i, x in enumerate(images)]

    def _describe(self, task: ImageWork, photo: Photo, clean: _Clean) -> tuple[ImageInfo, _Ready]:
        annotation, predicted = photo.annotation, int(clean.reading.log_odds.numpy().argmax())
        known = self._setup.classes_of(task.item, annotation)
        label = predicted if predicted in known else next(iter(known), None)
        target = label if self._setup.explains_labels else predicted
        if self._setup.fixed_target is not None:
            target = self._setup.fixed_target
        if task.known is not None:  # rounding on other hardware must not change the class
            target = task.known.target
        if target is None:
            raise ValueError("The image has no label, so its true class cannot be explained.")
        annotation = self._setup.boxes_for(target, annotation)
        boxes = cache(partial(boxes_as_seen, annotation, photo.size, self._model._preprocessing))
        try:
            drawn = boxes()
        except ValueError:  # the metrics that need boxes will report it
            drawn = None
        confidence = float(clean.reading.value.numpy()[target])
        classes = (label, predicted, target)
        info = ImageInfo(photo.checksum, *classes, confidence, drawn, photo.thumbnail)
        return info, _Ready(clean, target, boxes)

    def _do(
        self, method: str, jobs: Sequence[tuple[ImageResult, Job]], ready: Mapping[str, _Ready]
    ) -> None:
        @cache  # so that the metrics share their passes
        def batch(*names: str) -> Batch:
            return self._batch([ready[name] for name in names])

        natives: dict[str, NativeMap] = {}

        def mapped(images: Images) -> Images:
            made = self._make_maps(self._runners[method], batch(*(done.name for done in images)))
            for done, (native, result) in zip(images, made, strict=True):
                natives[done.name], done.maps[method] = native, result
            return images

        def unpacked(stored: StoredMap, images: Images) -> Images:
            natives[images[0].name] = stored.unpack()
            return images

        def scored(metric: Metric, images: Images) -> Images:
            names = [done.name for done in images]
            # From the form that is stored, so that a metric added later sees the very same map.
            maps, own = self._at_size([natives[name] for name in names]), batch(*names)
            scores = (
                metric.score_method(own, maps, self._again(method, own, names))
                if metric.needs_method
                else metric.score(own, maps)
            )
            for done, score in zip(images, scores, strict=True):
                done.scores[method, metric.label] = score
            return images

        together = method in self._runners and self._runners[method].takes_batches
        attempt([done for done, job in jobs if job.stored is None], method, None, mapped, together)
        for done, job in jobs:
            if job.stored is not None:
                attempt([done], method, None, partial(unpacked, job.stored))
        for label, metric in self._metrics.items():
            lacking = [done for done, job in jobs if label in job.metrics and done.name in natives]
            work = partial(scored, metric)
            attempt(lacking, method, label, work, together or not metric.needs_method)

    def _batch(self, ready: Sequence[_Ready]) -> Batch:
        cleans, targets, boxes = zip(*ready, strict=True)
        images, scores, columns, _ = zip(*cleans, strict=True)
        shared = Shared(self._model.module, scores[0], torch.stack(columns), {})
        return Batch(self._model, shared, torch.stack(images), list(targets), boxes)

    def _at_size(self, natives: Sequence[NativeMap]) -> Tensor:
        return torch.cat([native.at_size(self._model.size) for native in natives])

    def _again(self, method: str, batch: Batch, names: Sequence[str]) -> Again:
        runner = self._runners[method]

        def explain(images: Tensor, other_seed: bool = False) -> Tensor:
            seed = self._setup.seed
            made = runner.run_batch(
                images, batch.targets, seed, own_grid=True, other_seed=other_seed
            )
            return self._at_size(_natives(runner, made))

        def companions(target: int) -> Tensor:
            images, classes = self._companions
            others = [place for place, own in enumerate(classes) if own != target]
            if len(chosen := one_per_class(others, classes)[:3]) < 3:
                raise ValueError(
                    "class_contrast needs four classes, and the model predicts fewer on the "
                    f"first {len(classes)} images of the sample. Leave the metric out."
                )
            return torch.cat([images[place] for place in chosen])

        quarters = [zlib.crc32(name.encode(errors="replace")) % 4 for name in names]
        return Again(explain, companions, quarters)

    @cached_property
    def _companions(self) -> tuple[list[Tensor], list[int]]:
        """With their predicted classes."""
        images = []
        for sample in self._setup.companions:
            with suppress(ValueError):  # it is reported when its own turn comes
                images.append(self._setup.decoder.input_of(sample)[0][None].to(self._model.device))
        return images, [int(self._model._read(image).log_odds.argmax()) for image in images]

    def _make_maps(self, runner: MethodRunner, batch: Batch) -> list[tuple[NativeMap, MapResult]]:
        """The images share the batch's time and queries evenly, unless a record counts its own."""
        rows: list[int] = []
        count = self._model.module.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
        with count:
            started = time.perf_counter()
            made = runner.run_batch(batch.images, batch.targets, self._setup.seed, own_grid=True)
            natives = _natives(runner, made)  # which waits for a GPU to finish
            seconds = (time.perf_counter() - started) / len(made)
        queries = [round(m.diagnostics.get("n_queries", sum(rows) / len(made))) for m in made]
        return [
            (native, MapResult(pack(native), seconds, own, maps.diagnostics))
            for native, own, maps in zip(natives, queries, made, strict=True)
        ]


def _natives(runner: MethodRunner, made: Sequence[Maps]) -> list[NativeMap]:
    values = to_host(*(maps.map.float() for maps in made))
    return [NativeMap(one, runner.row.upsampling) for one in values]


def _only_classes(model: LoadedModel, kept: Collection[int]) -> AbstractContextManager[Any]:
    """Within the block, every other class has a confidence of zero. None is renumbered."""
    is_kept = torch.zeros(len(model.class_names), dtype=torch.bool, device=model.device)
    is_kept[list(kept)] = True
    return model.module.register_forward_hook(
        lambda _, __, raw: model._score.restricted(raw, is_kept)
    )
