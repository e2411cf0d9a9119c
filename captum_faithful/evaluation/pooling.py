"""This module decides whether new results may be pooled with those in a results file.

Three things must be as they were:

1. The settings, such as the model's weights and the seed. A run that changes them is refused.
2. The images. An image whose file or annotation has changed is evaluated again.
3. The code of each method and metric. The file holds an "identity", which is a set of digests of
   that code, under the method's or metric's label, such as "mhe:preset=paper". If a user's code has
   changed, the run is refused. Our own code changes with every release, mostly without any effect
   on a given method, so a few stored results are computed again and compared. The same comparison
   is made if a user's code is unchanged, but a value that it reads has changed.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from captum_common.layers.tracing import probe_images
from captum_common.storage import product_digest, weights_digest

from ..code_identity import code_identity
from ..datasets.samples import boxes_in_input
from ..images import stored_size
from ..methods.table import Variant
from ..models.loaded import LoadedModel
from ..models.preprocessing import Preprocessing, noise_photo, window
from .batches import ImageFacts, ImageWork, Item, MethodWork
from .database import StoredMap
from .executors import Executor
from .planning import EvaluationPlan
from .scoring import Metric
from .store import Identity, Store
from .worker import Setup

# These settings and the preprocessing must not change. Settings such as "root" and "model" only
# describe the run, so the data set may move, and the model may be renamed.
_BINDING_SETTINGS = (
    "weights",
    "scores",
    "dtype",
    "layout",
    "split",
    "target",
    "seed",
    "masking",
    "pixel_range",
)
# A file of an earlier release lacks these settings, and was made with these values.
_DEFAULT_SETTINGS = {"dtype": "float32", "bgr": False, "pixel_range": None}
# A probe is what the model or the preprocessing returns for a fixed image. The file stores this
# many numbers of each, so that a later run can detect a change that the settings do not show.
_N_CLASSES_PROBED = 16
_N_PIXELS_PROBED = 32
# When a data set has moved, this many of its files are read to see that it is the same one.
_N_CHECKSUMS_COMPARED = 100

# To see that changed code gives the same results, this many of them are made again.
_N_MAPS_REMADE = 3
_N_SCORES_REMADE = 16
# They are chosen among this many stored results, since some images may have left the data set.
_N_EXAMPLES_SEARCHED = 1000

# Other hardware or other libraries may move a number by this much.
_RELATIVE_TOLERANCE = 0.02
_LOG_ODDS_TOLERANCE = 0.02
_PIXEL_TOLERANCE = 0.01
_NORMALISATION_TOLERANCE = 1e-4
_SCORE_TOLERANCE = 1e-3
_BOX_TOLERANCE = 1.0  # This is in pixels.

Settings = Mapping[str, Any]


def describe_settings(plan: EvaluationPlan, store: Store) -> dict[str, Any]:
    """Return the settings of a run, in the form that they have when read from the file."""
    setup = plan.setup
    model = setup.model
    target: str | int = "true" if setup.explains_labels else "predicted"
    if setup.fixed_target is not None:
        target = setup.fixed_target
    # The report needs `higher_is_better` for each of the user's metrics, also from earlier runs.
    user_metrics = store.settings().get("own_metrics", {})
    for metric in setup.metrics:
        if not metric.is_built_in:
            user_metrics[metric.name] = metric.row.higher_is_better
    settings = {
        "kind": store.kind,
        "model": model._title,
        "weights": weights_digest(model.module)[:16],
        "probe": _probe_model(model),
        "pixel_probe": _probe_preprocessing(model._preprocessing),
        "preprocessing": _describe_preprocessing(model._preprocessing),
        "scores": model._score.description,
        "dtype": str(model.dtype or torch.float32).removeprefix("torch."),
        "class_names": model.class_names,
        "root": str(plan.dataset.root),
        "layout": plan.dataset.layout,
        "split": plan.dataset.split,
        "class_indices": setup.class_indices,
        "pixel_range": setup.pixel_range,
        "target": target,
        "masking": setup.masks_classes,
        "seed": setup.seed,
        "notes": plan.notes,
        "own_metrics": user_metrics,
    }
    return json.loads(json.dumps(settings))  # This turns tuples into lists.


def digest_statistics(setup: Setup) -> dict[str, str | None]:
    """Return the digest of each method's statistics file, or None for a method without one."""
    digests: dict[str, str | None] = {variant.label: None for variant in setup.variants}
    for label, path in setup.statistics.items():
        digests[label] = _digest_file(path)
    return digests


def check_same_settings(
    store: Store, settings: Settings, digests: Mapping[str, str | None], items: Sequence[Item]
) -> None:
    """Refuse settings or statistics that differ from those of the stored results."""
    stored = store.settings()
    if not stored:
        return
    differences = _differences_in_settings(stored, settings)
    if not differences:  # The probes would only repeat a difference that has been named already.
        differences = _differences_in_probes(stored, settings)
    if _class_mapping_differs(stored["class_indices"], settings["class_indices"]):
        differences.append("the data set's labels stood for other classes of the model")
    for label, stored_digest in store.statistics_digests().items():
        if label in digests and digests[label] != stored_digest:
            differences.append(f"{label} had {'other' if stored_digest else 'no'} statistics")
    if stored["root"] != settings["root"]:
        name = _find_missing_image(store.checksums(), items)
        if name is not None:
            differences.append(
                f"the data set was {stored['root']}, whose {name} is not in this one"
            )
    if differences:
        raise ValueError(
            f"The results in this folder have another configuration: {'; '.join(differences)}. "
            "Repeat the earlier options, or choose another --out."
        )


def find_changed_images(store: Store, plan: EvaluationPlan) -> dict[str, str]:
    """Map the name of each changed image to what has changed: its "file", "label" or "boxes"."""
    changes = {}
    for item in plan.items:
        with suppress(OSError, ValueError):  # An image that cannot be read keeps its results.
            facts = store.facts(item.name)
            change = None if facts is None else _change_in(item, facts, plan.setup)
            if change is not None:
                changes[item.name] = change
    return changes


def method_identity(variant: Variant) -> Identity:
    """Return the identity of a method's code, and of the preset that the variant uses."""
    factory = variant.method.load()
    presets = getattr(factory, "_PRESETS", {})
    preset = presets.get(variant.options.get("preset", "fast"))  # "fast" is the default preset.
    code = _built_in_identity() if variant.method.is_built_in else code_identity(factory)._asdict()
    return code | {"preset": _digest_value(preset)}


def metric_identity(metric: Metric) -> Identity:
    """Return the identity of a metric's code."""
    function = metric.row.function
    return code_identity(function)._asdict() if callable(function) else _built_in_identity()


def is_user_code(identity: Identity | None) -> bool:
    """Tell whether an identity is that of a user's method or metric."""
    # Only a `CodeIdentity` has the key "code". Built-in code has the key "product" instead.
    return identity is not None and "code" in identity


def check_same_code(
    label: str,
    stored_identity: Identity | None,
    identity: Identity,
    store: Store,
    items: Mapping[str, Item],
    executor: Executor,
) -> None:
    """Refuse a label whose identity has changed, unless it still gives the stored results.

    Args:
        label: The method or the metric.
        stored_identity: Its identity in the file, if the release that wrote it recorded one.
        identity: Its identity in this run.
        store: The results file.
        items: The images on which results may be made again, by their names.
        executor: The executor that recomputes those results. They are compared, and not stored.
    """
    if stored_identity is not None and _is_other_code(stored_identity, identity):
        raise _refusal(label, "its code has changed")
    examples = store.examples(label, limit=_N_EXAMPLES_SEARCHED)
    examples = [(name, method) for name, method in examples if name in items]
    if not examples:
        raise _refusal(label, "none of their images is left to show that it has not changed")

    if label in store.method_ids:
        examples = examples[:_N_MAPS_REMADE]
        map_without_metrics: dict[str, list[str]] = {label: []}
        work = [store.work_for(items[name], map_without_metrics) for name, _ in examples]
        is_unchanged = _gives_same_maps(label, work, executor)
    else:
        examples = examples[:_N_SCORES_REMADE]
        work = [store.work_for(items[name], {method: [label]}) for name, method in examples]
        is_unchanged = _gives_same_scores(work, store, executor)
    if not is_unchanged:
        raise _refusal(label, "it has changed, and now gives other results for the same images")


@cache
def installed_version(library: str) -> str | None:
    """Return a library's version, or None if it is not installed."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _probe_model(model: LoadedModel) -> list[float]:
    """Return some of the model's log-odds for a fixed image.

    They identify even a model that has no weights to hash, such as one that calls a web service.
    """
    image = probe_images((model._preprocessing.n_channels, *model.size))[:1]
    return model._read(image.to(model.device)).log_odds[:_N_CLASSES_PROBED].tolist()


def _probe_preprocessing(preprocessing: Preprocessing) -> list[float]:
    """Return some pixels of a fixed photo. They identify a transform that the user wrote."""
    pixels = preprocessing.pixels(noise_photo(width=131, height=97)).flatten()
    indices = torch.linspace(0, len(pixels) - 1, _N_PIXELS_PROBED).long()
    return pixels[indices].tolist()


def _describe_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    return {
        "size": preprocessing.size,
        "resize": _measure_resize(preprocessing) if preprocessing.is_linear else None,
        "interpolation": preprocessing.interpolation.name.lower(),
        "bgr": preprocessing.bgr,
        **preprocessing.normalisation._asdict(),
    }


def _measure_resize(preprocessing: Preprocessing) -> int | list[int]:
    """Return the length to which a photo's shorter side is resized before the crop.

    If the resize does not preserve the aspect ratio, return the height and the width instead.
    """
    photo_width = 400
    photo_height = 300
    left, top, right, bottom = window(preprocessing, photo_width, photo_height)
    input_height, input_width = preprocessing.size
    resized_height = photo_height * input_height / (bottom - top)
    resized_width = photo_width * input_width / (right - left)
    proportional_width = resized_height * photo_width / photo_height
    if abs(resized_width - proportional_width) < 1.5:  # Both sides are rounded to whole pixels.
        return round(resized_height)
    return [round(resized_height), round(resized_width)]


def _differences_in_settings(stored: Settings, settings: Settings) -> list[str]:
    old_values = _binding_values(stored)
    differences = [
        f"{key} was {old_values[key]!r}, and is {value!r} now"
        for key, value in _binding_values(settings).items()
        if not _is_same_value(old_values[key], value)
    ]
    if stored["weights"] != settings["weights"]:
        differences[0] += f" (the models are {stored['model']} and {settings['model']})"
    return differences


def _binding_values(settings: Settings) -> dict[str, Any]:
    values = {key: settings[key] for key in _BINDING_SETTINGS if key in settings}
    return _DEFAULT_SETTINGS | values | settings["preprocessing"]


def _is_same_value(old: object, new: object) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        # The mean and std are measured, so they are not exact. Both lists are repeated to a common
        # length, so that a mean of [0.5] equals one of [0.5, 0.5, 0.5].
        common_length = 6  # A list has 1, 2 or 3 numbers, and each of these divides 6.
        old_numbers = np.resize(old, common_length)
        new_numbers = np.resize(new, common_length)
        return np.allclose(old_numbers, new_numbers, rtol=0, atol=_NORMALISATION_TOLERANCE)
    return old == new


def _differences_in_probes(stored: Settings, settings: Settings) -> list[str]:
    old_outputs = stored["probe"]
    new_outputs = settings["probe"]
    if old_outputs and new_outputs:
        outputs_agree = np.allclose(
            old_outputs, new_outputs, rtol=_RELATIVE_TOLERANCE, atol=_LOG_ODDS_TOLERANCE
        )
        if not outputs_agree:
            return [f"the model {stored['model']} gave other outputs for the same image"]
    new_pixels = settings["pixel_probe"]
    old_pixels = stored.get("pixel_probe", new_pixels)  # An earlier release did not record it.
    if not np.allclose(old_pixels, new_pixels, rtol=0, atol=_PIXEL_TOLERANCE):
        return ["the transform gave other pixels for the same image"]
    return []


def _class_mapping_differs(old_indices: Mapping[str, int], new_indices: Mapping[str, int]) -> bool:
    """Tell whether a class of the data set maps to another output of the model than it did.

    Adding or removing a class does not count, unless one of the two mappings is empty.
    """
    if bool(old_indices) != bool(new_indices):
        return True
    shared_labels = old_indices.keys() & new_indices.keys()
    return any(old_indices[label] != new_indices[label] for label in shared_labels)


def _find_missing_image(checksums: Mapping[str, int], items: Sequence[Item]) -> str | None:
    """Return the name of an evaluated image that the data set lacks, or has with other content."""
    samples = {item.name: item.sample for item in items}
    for index, (name, checksum) in enumerate(checksums.items()):
        if name not in samples:
            return name
        if index < _N_CHECKSUMS_COMPARED and samples[name]._checksum() != checksum:
            return name
    return None


def _change_in(item: Item, facts: ImageFacts, setup: Setup) -> str | None:
    """Return which of an image's "file", "label" and "boxes" has changed, or None.

    If an image had no label or no boxes, gaining them is no change: no stored result used them.
    """
    if facts.checksum != item.sample._checksum():
        return "file"
    annotation = item.sample.annotation()
    if facts.label is not None and facts.label not in setup.true_classes(item, annotation):
        return "label"
    if not facts.boxes:
        return None
    annotation = setup.with_boxes_of(facts.target, annotation)
    boxes = boxes_in_input(annotation, stored_size(item.sample.path), setup.model._preprocessing)
    if len(boxes) != len(facts.boxes):
        return "boxes"
    return None if np.allclose(boxes, facts.boxes, rtol=0, atol=_BOX_TOLERANCE) else "boxes"


def _built_in_identity() -> Identity:
    """Return the one identity of all built-in code, which includes the libraries that it wraps."""
    sources = (product_digest(), installed_version("captum"), installed_version("grad-cam"))
    return {"product": _digest_value(sources)}


def _is_other_code(old: Identity, new: Identity) -> bool:
    """Tell whether the code has changed for certain, so that no results need to be compared."""
    if is_user_code(old) != is_user_code(new):
        return True
    if not is_user_code(new):
        return False
    # The bytecode of two versions of Python cannot be compared.
    return old["python"] == new["python"] and old["code"] != new["code"]


def _gives_same_maps(method: str, stored_work: Sequence[ImageWork], executor: Executor) -> bool:
    old_maps = {work.item.name: work.methods[method].stored_map for work in stored_work}
    new_map_only = {method: MethodWork(metrics=[], stored_map=None)}
    results = executor.run_singly([work._replace(methods=new_map_only) for work in stored_work])
    for result in results:
        old_map = old_maps[result.name]
        assert old_map is not None, "the images were chosen for having a map"
        if method not in result.maps or not _is_same_map(old_map, result.maps[method].stored_map):
            return False
    return True


def _is_same_map(old: StoredMap, new: StoredMap) -> bool:
    size = (max(old.height, new.height), max(old.width, new.width))
    old_values = old.unpack().at_size(size)
    new_values = new.unpack().at_size(size)
    largest_change = (new_values - old_values).abs().max()
    return bool(largest_change <= _RELATIVE_TOLERANCE * old_values.abs().max())


def _gives_same_scores(work: Sequence[ImageWork], store: Store, executor: Executor) -> bool:
    old_scores = []
    new_scores = []
    for result in executor.run_singly(work):
        for (method, metric), score in result.scores.items():
            old_scores.append(store.score(result.name, method, metric))
            new_scores.append(score.value)
    if len(new_scores) < len(work):  # Some have failed this time.
        return False
    return np.allclose(
        new_scores, old_scores, rtol=_RELATIVE_TOLERANCE, atol=_SCORE_TOLERANCE, equal_nan=True
    )


def _refusal(label: str, cause: str) -> ValueError:
    return ValueError(
        f"New results of {label} cannot join those in this folder, since {cause}. Make them all "
        f"again with redo={label!r} (--redo {shlex.quote(label)}), or choose another --out. "
        "Nothing was altered, and the stored results can still be read."
    )


def _digest_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _digest_value(value: object) -> str:
    """Return a digest of a value's `repr`, without the addresses that differ in every process."""
    text = re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
