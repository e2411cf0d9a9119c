"""From the user's wishes to a worker's set-up. What cannot work is refused here, before the run.

Which images are evaluated, and in what order.
"""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from captum_common.checks import check_flag, check_integer
from captum_common.score.values import Values
from captum_common.warnings import RunWarning, warn

from ..datasets import Dataset, read_dataset
from ..datasets.imagenet import MASKED_LAYOUTS
from ..datasets.matching import Match, match_classes
from ..datasets.pytorch import from_pytorch
from ..datasets.samples import looks_resized
from ..methods.table import BUILT_IN, CONTROLS, METHODS, Variant, parse_variant, users_method
from ..models.loaded import LoadedModel, find_class
from ..models.loading import load_model
from .batches import Item
from .metric_table import DEFAULT_METRICS, LOCALISATION
from .scoring import Metric, check_options, parse_metric
from .worker import Setup

_SHARP = 16


def shuffled_items(dataset: Dataset, seed: int, by_label: bool) -> list[Item]:
    """Ordered by a hash of seed and name.

    So any start of the list is a random sample, a longer one contains a shorter, and images that
    are added to the data set do not reshuffle the others.
    """

    def place(item: Item) -> bytes:
        return hashlib.blake2b(f"{seed}/{item.name}".encode(), digest_size=8).digest()

    items = sorted(_items(dataset, by_label and dataset.layout == "voc"), key=place)
    return [item._replace(sharp=True) for item in items[:_SHARP]] + items[_SHARP:]


def _items(dataset: Dataset, one_per_label: bool) -> Iterator[Item]:
    for sample in dataset.samples:
        labels: tuple[str, ...] = ()
        if one_per_label:
            with suppress(OSError, ValueError):  # it fails again in its turn, where it is recorded
                labels = sample.annotation().labels
        yield from [Item(f"{sample.name}#{c}", sample, c) for c in labels] or [
            Item(sample.name, sample)
        ]


Methods = str | Sequence[str] | Mapping[str, Callable[..., Any]]
_COMPANIONS = 32  # images, among which a mosaic looks for three other classes
# In another order, some class would have to be mistaken for one other in three of four images.
_CONFIRMING_IMAGES = 16
_CONFIRMING_SHARE = 0.75
_MOST_CLASSES_CONFIRMED = 32
_OWN_PHOTOS = ("folder", "class-folders")  # the others' boxes refer to the pixels as stored


def choose_variants(texts: Methods) -> dict[str, Variant]:
    """By their labels."""
    if isinstance(texts, Mapping):
        return {name: Variant(name, users_method(name, own)) for name, own in texts.items()}
    variants = {variant.label: variant for variant in map(parse_variant, listed(texts))}
    if any("resolution" in variant.options for variant in variants.values()):
        raise ValueError("Maps are stored at their own resolution. Leave that option out.")
    return variants


def choose_controls(wanted: bool | None, metrics: Sequence[Metric]) -> list[str]:
    """`everything` is there for the scores that it wins."""
    names = {metric.name for metric in metrics}
    if not ("relevance_gain" in names if wanted is None else wanted):
        return []
    controls = CONTROLS if names & {"dis", "pnn"} else CONTROLS[:-1]
    return [name for name in controls if METHODS[name] is BUILT_IN[name]]


def choose_metrics(texts: str | Sequence[str], dataset: Dataset) -> list[Metric]:
    texts = listed(texts) or [*DEFAULT_METRICS, *(LOCALISATION if dataset.has_boxes else ())]
    metrics = list({metric.label: metric for metric in map(parse_metric, texts)}.values())
    if name := next((metric.name for metric in metrics if metric.name in LOCALISATION), None):
        if not dataset.has_boxes:
            raise ValueError(
                f"{name} needs boxes, and none were found in {dataset.root}. Leave it out, or for "
                "ImageNet pass --annotations."
            )
        if looks_resized(dataset):
            raise ValueError(
                f"Many boxes reach beyond the images in {dataset.root}, so these seem to be "
                "resized copies. Use the originals or XML, or name metrics that need no boxes."
            )
    return metrics


class Plan(NamedTuple):
    setup: Setup  # without its methods
    dataset: Dataset
    items: Sequence[Item]  # all of them, in the sample's order
    notes: Sequence[str]  # given to the user now, and again in the report
    checked: bool = False  # whether this run has looked for changed images already


def loaded(model: str | LoadedModel, for_ray: bool) -> LoadedModel:
    if isinstance(model, str):
        return replace(load_model(model, device="cpu" if for_ray else "auto"), _keeps_to_cpu=False)
    if not isinstance(model, LoadedModel):
        raise TypeError(
            "model must be a name or a LoadedModel. For a network, pass load_model(network, "
            "transform=your_validation_transform, class_names=[...])."
        )
    return model


def opened(dataset: Any, model: Callable[[], LoadedModel]) -> Dataset:
    if isinstance(dataset, str | os.PathLike):
        return read_dataset(dataset)
    if isinstance(dataset, Dataset):
        return dataset
    return from_pytorch(dataset, model().class_names if _has_classes(model()) else ())


def _has_classes(model: LoadedModel) -> bool:
    """Values and similarities are not what a data set's labels stand for."""
    return not isinstance(model._score, Values)


def make_plan(
    dataset: Dataset,
    model: LoadedModel,
    metrics: Sequence[Metric],
    target: str | int,
    mask_classes: bool,
    seed: int,
) -> Plan:
    check_flag("mask_classes", mask_classes)
    check_integer("seed", seed, minimum=0)
    match = match_classes(dataset, model.class_names) if _has_classes(model) else Match({})
    indices, note, refusal = match
    if target == "true" and not indices:
        raise ValueError(_no_true_class(dataset, model))
    if any(metric.name in LOCALISATION for metric in metrics):
        model._preprocessing.check_linear("Localisation")
    if note:
        warn(RunWarning(note))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for metric in metrics:
            if metric.options and not callable(metric.row.function):
                check_options(metric, model)
    has_others = 0 < len(indices) < len(model.class_names)
    setup = Setup(
        model,
        variants=[],
        metrics=metrics,
        statistics={},
        class_indices=indices,
        explains_labels=target == "true",
        boxes_by_class=dataset.layout == "voc" and bool(indices),
        masks_classes=mask_classes and has_others and dataset.layout in MASKED_LAYOUTS,
        upright=dataset.layout in _OWN_PHOTOS,
        seed=seed,
        fixed_target=_fixed_target(target, model),
        pixel_range=dataset.pixel_range or model._preprocessing.pixel_range,
    )
    if setup.masks_classes and callable(model.output):
        raise ValueError("Classes cannot be masked behind an output function. Turn masking off.")
    items = shuffled_items(dataset, seed, setup.explains_labels)
    if dataset.layout == "pytorch":  # if one item has the wrong size, all have
        setup.decoder.input_of(items[0].sample)
    if refusal and not _predicts_each_class(setup, items):
        raise ValueError(refusal)
    setup = replace(setup, companions=[item.sample for item in items[:_COMPANIONS]])
    return Plan(setup, dataset, items, [note] if note else [])


def _predicts_each_class(setup: Setup, items: Sequence[Item]) -> bool:
    """Tell whether the model is right so often in every class that their order is beyond doubt."""
    model = setup.model
    if len(setup.class_indices) > _MOST_CLASSES_CONFIRMED:
        return False
    hits: dict[int, list[bool]] = {index: [] for index in setup.class_indices.values()}
    for item in items[: 4 * _CONFIRMING_IMAGES * len(hits)]:
        with suppress(OSError, ValueError):  # an image that cannot be read is reported in its turn
            (label,) = setup.classes_of(item, item.sample.annotation())
            if len(hits[label]) < _CONFIRMING_IMAGES:
                image = setup.decoder.input_of(item.sample)[0][None].to(model.device)
                hits[label].append(int(model._read(image).log_odds.argmax()) == label)
    return all(len(own) > 1 and sum(own) >= _CONFIRMING_SHARE * len(own) for own in hits.values())


def _fixed_target(target: str | int, model: LoadedModel) -> int | None:
    """Return the one column that is explained in every image, or None if each has its own."""
    if not isinstance(target, str):
        number = check_integer("target", target, minimum=0)
        # Without the names, so that a class which is named "3" is not taken for the number 3.
        return find_class(str(number), [""] * len(model.class_names))
    if target not in ("predicted", "true"):
        return find_class(target, model.class_names)
    if isinstance(model._score, Values) and model._score.two_sided and len(model.class_names) > 1:
        raise ValueError(
            f"The model returns {len(model.class_names)} values per image. Say which to explain, "
            "as in target=0 (--target 0)."
        )
    return None


def _no_true_class(dataset: Dataset, model: LoadedModel) -> str:
    if dataset.classes:
        cause = (
            f"the data set's classes, which begin {dataset.class_names[:3]}, are not the model's, "
            f"which begin {list(model.class_names[:3])}. Make the names agree, with class_names= "
            "(--class-names)"
        )
    elif dataset.layout == "pytorch":
        cause = "the Dataset has no labels. Return (image, label)"
    else:
        loose = min((sample.name for sample in dataset.samples), key=lambda name: name.count("/"))
        cause = (
            f"the images have no labels. Move each into a class's folder, beginning with {loose}"
        )
    return f"The true class cannot be explained, since {cause}, or leave the target out."


def listed(texts: str | Sequence[str]) -> list[str]:
    given = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in given):
        raise TypeError(
            "Methods and metrics go by name. Add your own with register_method or register_metric."
        )
    return given
