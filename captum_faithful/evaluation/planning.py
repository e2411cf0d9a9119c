"""From the user's wishes to a worker's set-up. What cannot work is refused here, before the run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from captum_common.notices import warn

from ..datasets import Dataset
from ..datasets.boxes import looks_resized
from ..datasets.imagenet_classes import MASKED_LAYOUTS
from ..datasets.matching import match_classes
from ..methods.table import BUILT_IN, CONTROLS, METHODS, users_method
from ..methods.variants import Variant, parse_variant
from ..models.loading import LoadedModel
from .metric_table import DEFAULT_METRICS, LOCALISATION
from .scoring import Metric, check_options, parse_metric
from .worker import Setup

Methods = str | Sequence[str] | Mapping[str, Callable[..., Any]]
_OWN_PHOTOS = ("folder", "class-folders")  # the others' boxes refer to the pixels as stored


def choose_variants(texts: Methods) -> dict[str, Variant]:
    """By their labels."""
    if isinstance(texts, Mapping):
        return {name: Variant(name, users_method(name, own)) for name, own in texts.items()}
    variants = {variant.label: variant for variant in map(parse_variant, _listed(texts))}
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
    texts = _listed(texts) or [*DEFAULT_METRICS, *(LOCALISATION if dataset.has_boxes else ())]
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


def make_setup(
    dataset: Dataset,
    model: LoadedModel,
    metrics: Sequence[Metric],
    true_class: bool,
    mask_classes: bool,
    seed: int,
) -> tuple[Setup, list[str]]:
    """Without its methods. The notes are given to the user now, and again in the report."""
    indices, note = match_classes(dataset, model.class_names)
    if true_class and not dataset.classes:
        loose = min((sample.name for sample in dataset.samples), key=lambda name: name.count("/"))
        note = (
            "The images have no labels, so the predicted class is explained. For labels, every "
            f"image must be in a class's folder, and {loose} is not."
        )
    if note:
        warn(note)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for metric in metrics:
            if metric.options:
                check_options(metric, model)
    has_others = 0 < len(indices) < len(model.class_names)
    setup = Setup(
        model,
        variants=[],
        metrics=metrics,
        statistics={},
        class_indices=indices,
        explains_labels=true_class and bool(indices),
        boxes_by_class=dataset.layout == "voc" and bool(indices),
        masks_classes=mask_classes and has_others and dataset.layout in MASKED_LAYOUTS,
        upright=dataset.layout in _OWN_PHOTOS,
        seed=seed,
    )
    if setup.masks_classes and callable(model.output):
        raise ValueError("Classes cannot be masked behind an output function. Turn masking off.")
    return setup, [note] if note else []


def _listed(texts: str | Sequence[str]) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in listed):
        raise TypeError("Methods and metrics go by name. Give your own one with register_method.")
    return listed
