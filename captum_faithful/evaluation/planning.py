"""From the user's wishes to a worker's set-up. What cannot work is refused here, before the run."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from captum_coiba.calibrated import CalibratedLayers
from captum_common.notices import warn

from ..choices import DEFAULT_METRICS, LOCALISATION
from ..datasets import Dataset
from ..datasets.imagenet_classes import SUBSETS
from ..datasets.matching import match_classes
from ..methods import Variant, parse_variant
from ..models import LoadedModel
from .metric_table import Metric, check_options, parse_metric
from .worker import Setup

_OWN_PHOTOS = ("folder", "class-folders")  # the others' boxes refer to the pixels as stored


def choose_variants(texts: str | Sequence[str]) -> list[Variant]:
    variants = {variant.label: variant for variant in map(parse_variant, _listed(texts))}
    if not variants:
        raise ValueError("Name at least one method, such as --method mhe.")
    if any("resolution" in variant.options for variant in variants.values()):
        raise ValueError("Maps are stored at their own resolution. Leave that option out.")
    return list(variants.values())


def choose_metrics(texts: str | Sequence[str], dataset: Dataset) -> list[Metric]:
    texts = _listed(texts) or [*DEFAULT_METRICS, *(LOCALISATION if dataset.has_boxes else ())]
    metrics = {metric.label: metric for metric in map(parse_metric, texts)}
    for metric in metrics.values():
        if metric.name in LOCALISATION and not dataset.has_boxes:
            raise ValueError(
                f"{metric.name} needs boxes, and none were found in {dataset.root}. Leave it out, "
                "or for ImageNet pass --annotations."
            )
    return list(metrics.values())


def make_setup(
    dataset: Dataset,
    model: LoadedModel,
    variants: Sequence[Variant],
    metrics: Sequence[Metric],
    true_class: bool,
    mask_classes: bool,
    seed: int,
    statistics: str | os.PathLike[str] | None,
) -> tuple[Setup, list[str]]:
    """With the notes that the user is given now, and again in the report."""
    indices, note = match_classes(dataset, model.class_names)
    if true_class and not dataset.classes:
        note = "The images have no labels, so the predicted class is explained."
    notes = [note] if note else []
    for text in notes:
        warn(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for metric in metrics:
            if metric.options:
                check_options(metric, model)
    has_others = 0 < len(indices) < len(model.class_names)
    setup = Setup(
        model,
        variants,
        metrics,
        statistics={} if statistics is None else _given_to(variants, Path(statistics).absolute()),
        class_indices=indices,
        explains_labels=true_class and bool(indices),
        masks_classes=mask_classes and has_others and dataset.layout in SUBSETS,
        upright=dataset.layout in _OWN_PHOTOS,
        seed=seed,
    )
    if setup.masks_classes and callable(model.output):
        raise ValueError("Classes cannot be masked behind an output function. Turn masking off.")
    return setup, notes


def _given_to(variants: Sequence[Variant], statistics: Path) -> dict[str, Path]:
    kinds = {variant.label: variant.method.load() for variant in variants}
    takers = {
        label: kind
        for label, kind in kinds.items()
        if isinstance(kind, type) and issubclass(kind, CalibratedLayers)
    }
    if len(set(takers.values())) != 1:
        raise ValueError("--statistics is for --method coiba or iba: add them in separate runs.")
    return dict.fromkeys(takers, statistics)


def _listed(texts: str | Sequence[str]) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in listed):
        raise TypeError("Methods and metrics go by name. Give your own one with register_method.")
    return listed
