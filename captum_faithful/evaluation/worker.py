"""A worker does the work on one batch of images, in this process or on a Ray actor.

It first runs the model on the unaltered images and chooses their targets. Then, for each method,
it makes the maps that are missing and computes the scores that are missing.

The label of a method or a metric is its name with its options, such as "mhe:preset=paper". A data
set's labels are its own names for its classes. A `NativeMap` is a map at the method's own
resolution, such as 14x14, before it is enlarged to the image's.
"""

import time
import warnings
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import captum_metrics
from captum_common.arguments import Call
from captum_common.checks import to_host
from captum_common.question import Question
from captum_common.score.classes import Score, choose_score
from captum_common.score.readings import Reading
from captum_metrics._explainers import one_per_class
from captum_metrics._inputs import SharedModel

from ..datasets import Annotation, Sample
from ..datasets.samples import Corners, boxes_in_input
from ..images import PixelRange
from ..methods.runner import MethodOutput, MethodRunner
from ..methods.table import Variant
from ..models.loaded import LoadedModel
from .batches import (
    DecodedImage,
    Decoder,
    ImageFacts,
    ImageResult,
    ImageWork,
    Item,
    MapResult,
    MethodWork,
    Photo,
    attempt,
)
from .database import NativeMap
from .scoring import Metric, ScoringBatch, score_class_contrast, score_seed_agreement


@dataclass(frozen=True)
class Setup:
    """The setup is all that a worker needs to know beside its batches.

    Attributes:
        model: The model to explain.
        variants: The methods that have to run, with their options. A method is left out if its
            stored maps are enough for the metrics.
        metrics: The metrics to score by.
        statistics: The user's statistics file, by the label of each method that loads it.
        class_indices: The model's class for each of the data set's labels. It is empty if the data
            set's classes are not the model's.
        explains_labels: Whether the true class is explained, and not the predicted one.
        boxes_by_class: What to do if an image has no box of the target class. If this is true, the
            map is scored against no boxes. If it is false, all of the image's boxes are used.
        masks_classes: Whether the classes that the data set lacks are hidden from the model.
        upright: Whether an image's EXIF rotation is applied.
        seed: The seed of every map.
        fixed_target: The class that is explained in every image, if the user chose one.
        pixel_range: The values of black and white, in files of more than 8 bits.
        companions: The images from which `class_contrast` fills the other three quarters of the
            2x2 mosaic that it builds for each image.
    """

    model: LoadedModel
    variants: Sequence[Variant]
    metrics: Sequence[Metric]
    statistics: Mapping[str, Path]
    class_indices: Mapping[str, int]
    explains_labels: bool
    boxes_by_class: bool
    masks_classes: bool
    upright: bool
    seed: int
    fixed_target: int | None = None
    pixel_range: PixelRange = None
    companions: Sequence[Sample] = ()

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.model._preprocessing, self.upright, self.pixel_range)

    @cached_property
    def label_of_class(self) -> dict[int, str]:
        return {index: label for label, index in self.class_indices.items()}

    def masking(self) -> AbstractContextManager[Any]:
        """Return a context in which the classes are masked, if they are to be."""
        if self.masks_classes:
            return _only_classes(self.model, self.label_of_class.keys())
        return nullcontext()

    def read_input(self, sample: Sample) -> Tensor:
        """Return an image as a batch of one, on the model's device."""
        model_input, _ = self.decoder.input_of(sample)
        return model_input[None].to(self.model.device)

    def predict_class(self, image: Tensor) -> int:
        """Return the class that the model predicts for a batch of one image."""
        return int(self.model._read(image).log_odds.argmax())

    def true_classes(self, item: Item, annotation: Annotation) -> list[int]:
        """Return an item's labels as the model numbers them, without those that the model lacks."""
        labels = [item.label] if item.label else annotation.labels
        return [self.class_indices[label] for label in labels if label in self.class_indices]

    def with_boxes_of(self, target: int, annotation: Annotation) -> Annotation:
        """Return the annotation with only those boxes that a map of the target should hit."""
        label = self.label_of_class.get(target)
        target_boxes = tuple(box for box in annotation.boxes if box.label == label)
        if target_boxes or self.boxes_by_class:
            return annotation._replace(boxes=target_boxes)
        return annotation


class _Prediction(NamedTuple):
    """A prediction holds the model's output for one unaltered image.

    Attributes:
        image: The model's input, (C, H, W), on its device.
        score: The `Score`, which interprets the model's output, as logits for example. It is
            unrelated to the scores that metrics give.
        columns: The model's output for each class, (classes,), on the model's own scale.
        reading: The log-odds and the confidence of each class, (classes,), on the CPU.
    """

    image: Tensor
    score: Score
    columns: Tensor
    reading: Reading

    @property
    def predicted_class(self) -> int:
        return int(self.reading.log_odds.numpy().argmax())


class _PreparedImage(NamedTuple):
    """A prepared image is ready to be explained and scored."""

    prediction: _Prediction
    target: int
    get_boxes: Callable[[], Sequence[Corners]]


class Worker:
    """A worker holds the model and an explainer for each method, and works on batches with them."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._model = setup.model
        self._companions = _Companions(setup)
        self._runners = {
            variant.label: MethodRunner(variant, setup.model, setup.statistics.get(variant.label))
            for variant in setup.variants
        }
        for runner in self._runners.values():
            runner.set_up()

    def check_options(self, skipped_labels: Collection[str]) -> None:
        """Try each method and metric without running the model, and refuse a bad option.

        A method or a metric checks the values of its options only when it is called.
        """
        for label, runner in self._runners.items():
            if label not in skipped_labels:
                runner.check_options()
        for metric in self.setup.metrics:
            if metric.is_built_in and metric.options and metric.label not in skipped_labels:
                self._try_out_metric(metric)

    def work(
        self, batch: Sequence[ImageWork], decoded_images: Sequence[DecodedImage] | None = None
    ) -> list[ImageResult]:
        """Do a batch's work. An error of an image, a method or a metric is recorded, not raised."""
        if decoded_images is None:
            decoded_images = self.setup.decoder.decode(work.item for work in batch)
        results = {decoded.result.name: decoded.result for decoded in decoded_images}
        with self.setup.masking():
            prepared = self._prepare_images(batch, decoded_images)
            usable_batch = [work for work in batch if work.item.name in prepared]
            for method, work_by_image in _group_by_method(usable_batch).items():
                runner = self._runners.get(method)
                steps = _MethodSteps(self.setup, method, runner, prepared, self._companions)
                steps.run(work_by_image, results)
        return list(results.values())

    def _try_out_metric(self, metric: Metric) -> None:
        """Run a metric on dummy data: a constant model, a blank image, and a full-size box."""
        height, width = self._model.size
        image = self._model._preprocessing.blank(torch.device("cpu"))
        logits = torch.zeros(1, 2)
        stand_in = SharedModel(
            lambda rows: logits.repeat(len(rows), 1),
            choose_score("logits", logits, n_rows=1),
            logits,
            explained={},
        )
        batch = ScoringBatch(self._model, stand_in, image, [0], [lambda: [(0, 0, width, height)]])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            metric.score(batch, captum_metrics.centre(image))

    def _prepare_images(
        self, batch: Sequence[ImageWork], decoded_images: Sequence[DecodedImage]
    ) -> dict[str, _PreparedImage]:
        """Note each image's facts in its result, and return the images that did not fail."""
        work_by_name = {work.item.name: work for work in batch}
        photos = {}
        readable = []
        for decoded in decoded_images:
            if decoded.photo is not None:
                photos[decoded.result.name] = decoded.photo
                readable.append(decoded.result)
        prepared = {}

        def prepare(results: Sequence[ImageResult]) -> None:
            inputs = [torch.tensor(photos[result.name].model_input) for result in results]
            predictions = self._predict(torch.stack(inputs))
            # Nothing is recorded until every image has succeeded, since `attempt` runs a failed
            # batch again, image by image.
            outcomes = [
                self._prepare_image(work_by_name[result.name], photos[result.name], prediction)
                for result, prediction in zip(results, predictions, strict=True)
            ]
            for result, (facts, image) in zip(results, outcomes, strict=True):
                result.facts = facts
                prepared[result.name] = image

        attempt(prepare, readable)
        return prepared

    def _predict(self, images: Tensor) -> list[_Prediction]:
        model = self._model
        images = images.to(model.device)
        question = Question(model.module, Call(images), output=model._score, dtype=model.dtype)
        with question:
            columns = question.clean_columns()
            reading = question.on_host(question.score.every_column(columns))
        return [
            _Prediction(image, question.score, columns[index], reading.at(index))
            for index, image in enumerate(images)
        ]

    def _prepare_image(
        self, work: ImageWork, photo: Photo, prediction: _Prediction
    ) -> tuple[ImageFacts, _PreparedImage]:
        predicted = prediction.predicted_class
        true_classes = self.setup.true_classes(work.item, photo.annotation)
        # The model counts as right if it predicts any of an image's labels.
        true_class = predicted if predicted in true_classes else next(iter(true_classes), None)
        target = self._choose_target(work, true_class, predicted)

        annotation = self.setup.with_boxes_of(target, photo.annotation)
        preprocessing = self._model._preprocessing
        get_boxes = cache(partial(boxes_in_input, annotation, photo.size, preprocessing))
        try:
            boxes = get_boxes()
        except ValueError:  # Any metric that needs the boxes will report this error.
            boxes = None

        facts = ImageFacts(
            checksum=photo.checksum,
            label=true_class,
            predicted=predicted,
            target=target,
            confidence=float(prediction.reading.value.numpy()[target]),
            boxes=boxes,
            thumbnail=photo.thumbnail,
        )
        return facts, _PreparedImage(prediction, target, get_boxes)

    def _choose_target(self, work: ImageWork, true_class: int | None, predicted: int) -> int:
        if work.stored_facts is not None:
            # Rounding on other hardware may change the prediction, but must not change the target.
            return work.stored_facts.target
        if self.setup.fixed_target is not None:
            return self.setup.fixed_target
        if not self.setup.explains_labels:
            return predicted
        if true_class is None:
            raise ValueError("The image has no label, so its true class cannot be explained.")
        return true_class


class _Companions:
    """The companions are the images that share a mosaic with the one that `class_contrast` tests.

    They are read and predicted on first use, since most runs never need them.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def for_target(self, target: int) -> Tensor:
        """Return three images, (3, C, H, W), of three classes that are not the target."""
        candidates = [index for index, predicted in enumerate(self._classes) if predicted != target]
        chosen = one_per_class(candidates, self._classes)[:3]
        if len(chosen) < 3:
            raise ValueError(
                "class_contrast needs four classes, and the model predicts fewer on the "
                f"first {len(self._classes)} images of the sample. Leave the metric out."
            )
        return torch.cat([self._images[index] for index in chosen])

    @cached_property
    def _images(self) -> list[Tensor]:
        images = []
        for sample in self._setup.companions:
            with suppress(ValueError):  # The error is recorded when the image itself is evaluated.
                images.append(self._setup.read_input(sample))
        return images

    @cached_property
    def _classes(self) -> list[int]:
        return [self._setup.predict_class(image) for image in self._images]


class _MethodSteps:
    """These steps make and score one method's maps of one batch."""

    def __init__(
        self,
        setup: Setup,
        method: str,
        runner: MethodRunner | None,
        prepared: Mapping[str, _PreparedImage],
        companions: _Companions,
    ) -> None:
        self._setup = setup
        self._method = method
        self._runner = runner  # There is none if the stored maps suffice.
        self._prepared = prepared
        self._companions = companions
        self._maps: dict[str, NativeMap] = {}
        self._batches: dict[tuple[str, ...], ScoringBatch] = {}

    def run(self, work: Mapping[str, MethodWork], results: Mapping[str, ImageResult]) -> None:
        """Do the work, and add to the results. Both mappings are keyed by the image's name."""
        method = self._method
        takes_batches = self._runner is not None and self._runner.takes_batches
        without_map = [results[name] for name in work if work[name].stored_map is None]
        attempt(self._make_maps, without_map, method=method, together=takes_batches)

        with_map = [results[name] for name in work if work[name].stored_map is not None]
        attempt(partial(self._unpack_maps, work), with_map, method=method, together=False)

        mapped_names = [name for name in work if name in self._maps]
        for metric in self._setup.metrics:
            label = metric.label
            unscored = [results[name] for name in mapped_names if label in work[name].metrics]
            together = takes_batches or not metric.needs_method
            step = partial(self._score, metric)
            attempt(step, unscored, method=method, metric=label, together=together)

    def _make_maps(self, results: Sequence[ImageResult]) -> None:
        batch = self._batch_of(results)
        rows_per_call: list[int] = []
        counting_hook = self._setup.model.module.register_forward_pre_hook(
            lambda _, arguments: rows_per_call.append(len(arguments[0]))
        )
        with counting_hook:
            start = time.perf_counter()
            outputs, native_maps = self._run_method(batch.images, batch.targets)
            seconds = time.perf_counter() - start

        # A query is one image passed through the model. The batch's time and queries are divided
        # evenly among its images, unless the method reports each image's queries itself.
        seconds_each = seconds / len(results)
        queries_each = sum(rows_per_call) / len(results)
        for result, output, native_map in zip(results, outputs, native_maps, strict=True):
            queries = round(output.diagnostics.get("n_queries", queries_each))
            result.maps[self._method] = MapResult(
                native_map.pack(), seconds_each, queries, output.diagnostics
            )
            self._maps[result.name] = native_map

    def _unpack_maps(self, work: Mapping[str, MethodWork], results: Sequence[ImageResult]) -> None:
        for result in results:
            stored_map = work[result.name].stored_map
            assert stored_map is not None
            self._maps[result.name] = stored_map.unpack()

    def _score(self, metric: Metric, results: Sequence[ImageResult]) -> None:
        batch = self._batch_of(results)
        # A new map is enlarged from the form that is stored, so that a metric which is added in a
        # later run sees the very same map.
        maps = self._enlarge([self._maps[result.name] for result in results])

        def explain(images: Tensor, seed_offset: int = 0) -> Tensor:
            _, native_maps = self._run_method(images, batch.targets, seed_offset)
            return self._enlarge(native_maps)

        if metric.name == "seed_agreement":
            scores = score_seed_agreement(batch, maps, explain)
        elif metric.name == "class_contrast":
            companions = [self._companions.for_target(target) for target in batch.targets]
            quarters = [_quarter_of(result.name) for result in results]
            scores = score_class_contrast(batch, explain, companions, quarters)
        else:
            scores = metric.score(batch, maps)
        for result, score in zip(results, scores, strict=True):
            result.scores[self._method, metric.label] = score

    def _run_method(
        self, images: Tensor, targets: list[int], seed_offset: int = 0
    ) -> tuple[list[MethodOutput], list[NativeMap]]:
        """Return the method's outputs, and their maps on the CPU.

        Copying the maps waits for the GPU to finish, so timing this call includes the GPU's work.
        """
        assert self._runner is not None, "a method that has to run is among the setup's variants"
        outputs = self._runner.run_batch(
            images, targets, self._setup.seed, native_resolution=True, seed_offset=seed_offset
        )
        on_host = to_host(*(output.map.float() for output in outputs))
        return outputs, [NativeMap(values, self._runner.method.upsampling) for values in on_host]

    def _enlarge(self, native_maps: Sequence[NativeMap]) -> Tensor:
        size = self._setup.model.size
        return torch.cat([native_map.at_size(size) for native_map in native_maps])

    def _batch_of(self, results: Sequence[ImageResult]) -> ScoringBatch:
        """Return the batch of these images. It is cached, so that the metrics share model calls."""
        names = tuple(result.name for result in results)
        if names not in self._batches:
            images = [self._prepared[name] for name in names]
            self._batches[names] = _scoring_batch(self._setup.model, images)
        return self._batches[names]


def _group_by_method(batch: Sequence[ImageWork]) -> dict[str, dict[str, MethodWork]]:
    """Return the batch's work by the method's label, and within that by the image's name."""
    groups: dict[str, dict[str, MethodWork]] = {}
    for image_work in batch:
        for method, method_work in image_work.methods.items():
            groups.setdefault(method, {})[image_work.item.name] = method_work
    return groups


def _scoring_batch(model: LoadedModel, images: Sequence[_PreparedImage]) -> ScoringBatch:
    predictions = [image.prediction for image in images]
    columns = torch.stack([prediction.columns for prediction in predictions])
    return ScoringBatch(
        model=model,
        forward_func=SharedModel(model.module, predictions[0].score, columns, explained={}),
        images=torch.stack([prediction.image for prediction in predictions]),
        targets=[image.target for image in images],
        box_getters=[image.get_boxes for image in images],
    )


def _quarter_of(name: str) -> int:
    """Return an image's place in its mosaic, which is as good as random but the same every time."""
    return zlib.crc32(name.encode(errors="replace")) % 4


def _only_classes(model: LoadedModel, allowed: Collection[int]) -> AbstractContextManager[Any]:
    """Return a context in which every class but the allowed ones has a confidence of 0.

    The model's output keeps its shape, so the classes keep their indices.
    """
    is_allowed = torch.zeros(len(model.class_names), dtype=torch.bool, device=model.device)
    is_allowed[list(allowed)] = True
    return model.module.register_forward_hook(
        lambda _module, _inputs, output: model._score.restricted(output, is_allowed)
    )
