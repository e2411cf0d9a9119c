"""This module turns the arguments of an evaluation into a plan, and refuses those that cannot work.

The plan says which images are evaluated, in what order, and with what setup.
"""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from captum_common.checks import check_flag, check_integer
from captum_common.score.values import Values
from captum_common.warnings import RunWarning, warn

from ..datasets import Dataset, Sample, read_dataset
from ..datasets.imagenet import MASKED_LAYOUTS
from ..datasets.matching import Match, match_classes
from ..datasets.pytorch import from_pytorch
from ..datasets.samples import looks_resized
from ..methods.table import CONTROLS, Variant, make_user_method, parse_variant
from ..models.loaded import LoadedModel, find_class
from ..models.loading import load_model
from .batches import Item
from .metric_table import BOX_METRICS, DEFAULT_METRICS
from .scoring import Metric, parse_metric
from .worker import Setup

# The figures show the first images of the sample, so those get large thumbnails.
_N_LARGE_THUMBNAILS = 16
# `class_contrast` looks for images of three other classes among this many.
_N_COMPANIONS = 32
# Only these layouts' images are turned upright. The others' boxes refer to the pixels as stored.
_UPRIGHT_LAYOUTS = ("folder", "class-folders")

# A model without class names can confirm the order of the data set's classes by predicting them.
# Under a wrong order, the model could hardly reach this accuracy in every class.
_CONFIRMING_ACCURACY = 0.75
_CONFIRMING_IMAGES_PER_CLASS = 16
_SEARCHED_IMAGES_PER_CLASS = 64  # This is more, since some classes are rarer than others.
_MOST_CLASSES_TO_CONFIRM = 32

# Methods are given by name, or as a mapping from names to factories.
Methods = str | Sequence[str] | Mapping[str, Callable[..., Any]]


class EvaluationPlan(NamedTuple):
    """A plan holds what a run has settled before it looks at the results file.

    Attributes:
        setup: What the workers need, as yet without any method.
        dataset: The data set.
        items: All of the data set's images, in the order of the seeded sample.
        notes: What the user was warned of. The report repeats it.
        checked: Whether this run has already looked for images that have changed since their
            results were stored.
    """

    setup: Setup
    dataset: Dataset
    items: Sequence[Item]
    notes: Sequence[str]
    checked: bool = False


def make_plan(
    dataset: Dataset,
    model: LoadedModel,
    metrics: Sequence[Metric],
    target: str | int,
    mask_classes: bool,
    seed: int,
) -> EvaluationPlan:
    """Match the data set's classes with the model's, and put its images in order."""
    check_flag("mask_classes", mask_classes)
    check_integer("seed", seed, minimum=0)
    match = match_classes(dataset, model.class_names) if _is_classifier(model) else Match({})
    explains_labels = target == "true"
    if explains_labels and not match.indices:
        cause_and_remedy = _why_no_true_class(dataset, model)
        raise ValueError(
            f"The true class cannot be explained, since {cause_and_remedy}, "
            "or leave the target out."
        )
    if any(metric.name in BOX_METRICS for metric in metrics):
        model._preprocessing.check_linear("Localisation")
    notes = [match.note] if match.note else []
    for note in notes:
        warn(RunWarning(note))

    model_has_more_classes = 0 < len(match.indices) < len(model.class_names)
    items = shuffled_items(dataset, seed, by_label=explains_labels)
    setup = Setup(
        model=model,
        variants=[],
        metrics=metrics,
        statistics={},
        class_indices=match.indices,
        explains_labels=explains_labels,
        boxes_by_class=dataset.layout == "voc" and bool(match.indices),
        masks_classes=mask_classes and model_has_more_classes and dataset.layout in MASKED_LAYOUTS,
        upright=dataset.layout in _UPRIGHT_LAYOUTS,
        seed=seed,
        fixed_target=_fixed_target(target, model),
        pixel_range=dataset.pixel_range or model._preprocessing.pixel_range,
        companions=[item.sample for item in items[:_N_COMPANIONS]],
    )

    if setup.masks_classes and callable(model.output):
        raise ValueError("Classes cannot be masked behind an output function. Turn masking off.")
    if dataset.layout == "pytorch":
        # One sample is decoded now, so that a tensor of the wrong size is refused before the run.
        setup.decoder.input_of(items[0].sample)
    if match.refusal and not _model_confirms_class_order(setup, items):
        raise ValueError(match.refusal)
    return EvaluationPlan(setup, dataset, items, notes)


def shuffled_items(dataset: Dataset, seed: int, by_label: bool) -> list[Item]:
    """Return the data set's images, ordered by a hash of the seed and the image's name.

    The first n items are then a random sample for any n, and an image that is added to the data set
    does not reshuffle the others. With `by_label`, an image of VOC gives an item for each label.
    """

    def sort_key(item: Item) -> bytes:
        return hashlib.blake2b(f"{seed}/{item.name}".encode(), digest_size=8).digest()

    items = []
    for sample in dataset.samples:
        if by_label and dataset.layout == "voc":
            items += _item_per_label(sample)
        else:
            items.append(Item(sample.name, sample))
    items.sort(key=sort_key)
    first_items = [item._replace(has_large_thumbnail=True) for item in items[:_N_LARGE_THUMBNAILS]]
    return first_items + items[_N_LARGE_THUMBNAILS:]


def as_loaded_model(model: str | LoadedModel, for_ray: bool) -> LoadedModel:
    """Return the model, and load it first if only its name is given."""
    if isinstance(model, LoadedModel):
        return model
    if not isinstance(model, str):
        raise TypeError(
            "model must be a name or a LoadedModel. For a network, pass load_model(network, "
            "transform=your_validation_transform, class_names=[...])."
        )
    # A model travels to Ray's workers on the CPU. `load_model` takes device="cpu" for the user's
    # wish to stay there, so that flag is cleared, and the workers may move it to their GPUs.
    loaded_model = load_model(model, device="cpu" if for_ray else "auto")
    return replace(loaded_model, _keeps_to_cpu=False)


def as_dataset(dataset: Any, get_model: Callable[[], LoadedModel]) -> Dataset:
    """Return our `Dataset` for a folder or a PyTorch data set. Only the latter loads the model."""
    if isinstance(dataset, Dataset):
        return dataset
    if isinstance(dataset, str | os.PathLike):
        return read_dataset(dataset)
    model = get_model()
    return from_pytorch(dataset, model.class_names if _is_classifier(model) else ())


def choose_variants(methods: Methods) -> dict[str, Variant]:
    """Return the variants that the user asked for, by their labels."""
    if isinstance(methods, Mapping):
        return {
            name: Variant(name, make_user_method(name, factory))
            for name, factory in methods.items()
        }
    variants = [parse_variant(text) for text in as_names(methods)]
    if any("resolution" in variant.options for variant in variants):
        raise ValueError("Maps are stored at their own resolution. Leave that option out.")
    return {variant.label: variant for variant in variants}


def choose_metrics(metrics: str | Sequence[str], dataset: Dataset) -> list[Metric]:
    """Return the metrics that the user asked for, each once, or the defaults if there are none."""
    texts = as_names(metrics)
    if not texts:
        texts = list(DEFAULT_METRICS)
        if dataset.has_boxes:
            texts += BOX_METRICS
    by_label = {metric.label: metric for metric in map(parse_metric, texts)}
    box_metrics = [metric.name for metric in by_label.values() if metric.name in BOX_METRICS]
    if box_metrics:
        _check_boxes(dataset, needed_by=box_metrics[0])
    return list(by_label.values())


def choose_controls(add_controls: bool | None, metrics: Sequence[Metric]) -> list[str]:
    """Return the controls to run beside the methods. None adds them if `relevance_gain` is used."""
    metric_names = {metric.name for metric in metrics}
    if add_controls is None:
        add_controls = "relevance_gain" in metric_names
    if not add_controls:
        return []
    # The control "everything" is there to show that these two metrics can be won for free.
    if "dis" in metric_names or "pnn" in metric_names:
        return list(CONTROLS)
    return [name for name in CONTROLS if name != "everything"]


def as_names(texts: str | Sequence[str]) -> list[str]:
    """Return one name or several as a list."""
    names = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            "Methods and metrics go by name. Add your own with register_method or register_metric."
        )
    return names


def _is_classifier(model: LoadedModel) -> bool:
    """Tell whether the model returns classes, and not values that no label could stand for."""
    return not isinstance(model._score, Values)


def _item_per_label(sample: Sample) -> list[Item]:
    labels: tuple[str, ...] = ()
    with suppress(OSError, ValueError):  # The error is recorded when the image is evaluated.
        labels = sample.annotation().labels
    if not labels:
        return [Item(sample.name, sample)]
    return [Item(f"{sample.name}#{label}", sample, label) for label in labels]


def _check_boxes(dataset: Dataset, needed_by: str) -> None:
    if not dataset.has_boxes:
        raise ValueError(
            f"{needed_by} needs boxes, and none were found in {dataset.root}. Leave it out, or for "
            "ImageNet pass --annotations."
        )
    if looks_resized(dataset):
        raise ValueError(
            f"Many boxes reach beyond the images in {dataset.root}, so these seem to be "
            "resized copies. Use the originals or XML, or name metrics that need no boxes."
        )


def _fixed_target(target: str | int, model: LoadedModel) -> int | None:
    """Return the class that is explained in every image, or None if each image has its own."""
    n_classes = len(model.class_names)
    if not isinstance(target, str):
        index = check_integer("target", target, minimum=0)
        # `find_class` only checks the range here. It gets empty names, since it would otherwise
        # prefer a class that is named "3" to the class with the index 3.
        return find_class(str(index), [""] * n_classes)
    if target not in ("predicted", "true"):
        return find_class(target, model.class_names)
    is_regressor = isinstance(model._score, Values) and model._score.two_sided
    if is_regressor and n_classes > 1:
        raise ValueError(
            f"The model returns {n_classes} values per image. Say which to explain, "
            "as in target=0 (--target 0)."
        )
    return None


def _model_confirms_class_order(setup: Setup, items: Sequence[Item]) -> bool:
    """Tell whether the model is right so often in every class that their order is beyond doubt."""
    if len(setup.class_indices) > _MOST_CLASSES_TO_CONFIRM:
        return False
    hits_by_class: dict[int, list[bool]] = {index: [] for index in setup.class_indices.values()}
    for item in items[: _SEARCHED_IMAGES_PER_CLASS * len(hits_by_class)]:
        # An image is skipped if it cannot be read, which is recorded when it is evaluated, or if it
        # does not have exactly one class.
        with suppress(OSError, ValueError):
            (true_class,) = setup.true_classes(item, item.sample.annotation())
            hits = hits_by_class[true_class]
            if len(hits) < _CONFIRMING_IMAGES_PER_CLASS:
                predicted = setup.predict_class(setup.read_input(item.sample))
                hits.append(predicted == true_class)
    return all(
        len(hits) > 1 and sum(hits) >= _CONFIRMING_ACCURACY * len(hits)
        for hits in hits_by_class.values()
    )


def _why_no_true_class(dataset: Dataset, model: LoadedModel) -> str:
    """Return the cause and a remedy, as the middle of an error message."""
    if dataset.classes:
        return (
            f"the data set's classes, which begin {dataset.class_names[:3]}, are not the model's, "
            f"which begin {list(model.class_names[:3])}. Make the names agree, with class_names= "
            "(--class-names)"
        )
    if dataset.layout == "pytorch":
        return "the Dataset has no labels. Return (image, label)"
    names = [sample.name for sample in dataset.samples]
    least_nested = min(names, key=lambda name: name.count("/"))
    return (
        f"the images have no labels. Move each into a class's folder, beginning with {least_nested}"
    )
