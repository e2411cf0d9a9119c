"""What a results file must agree with, before more is added to it.

Which of the images in a results file are no longer what was evaluated.
"""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from captum_common.layers.tracing import probe_images
from captum_common.storage import weights_digest
from captum_common.version import __version__
from captum_common.warnings import RunWarning, warn

from ..datasets import Dataset
from ..datasets.samples import boxes_as_seen
from ..images import stored_size
from ..models.loaded import LoadedModel
from ..models.preprocessing import Preprocessing, noise_photo, window
from .batches import ImageInfo, Item
from .store import Store
from .worker import Setup

# The others only describe the run: the data set may move, and the model may be renamed.
_BINDING = (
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
_LIBRARIES = (
    *("captum", "torch", "torchvision", "timm", "transformers"),
    *("open_clip_torch", "grad-cam", "numpy", "scipy", "pillow", "ray"),
)
_UNSTATED = {"dtype": "float32", "bgr": False, "pixel_range": None}  # by earlier releases
_IMAGES_COMPARED = 100
_CLASSES_PROBED = 16
_PIXELS_PROBED = 32


def describe(setup: Setup, dataset: Dataset, notes: Sequence[str], store: Store) -> dict[str, Any]:
    model, preprocessing = setup.model, setup.model._preprocessing
    rule = "true" if setup.explains_labels else "predicted"
    described = {
        "kind": store.kind,
        "model": model._title,
        "weights": weights_digest(model.module)[:16],
        "probe": _probe(model),
        "pixel_probe": _pixel_probe(preprocessing),
        "preprocessing": {
            "size": preprocessing.size,
            "resize": _resize_of(preprocessing) if preprocessing.is_linear else None,
            "interpolation": preprocessing.interpolation.name.lower(),
            "bgr": preprocessing.bgr,
            **preprocessing.normalisation._asdict(),
        },
        "scores": model._score.description,
        "dtype": str(model.dtype or torch.float32).removeprefix("torch."),
        "class_names": model.class_names,
        "root": str(dataset.root),
        "layout": dataset.layout,
        "split": dataset.split,
        "class_indices": setup.class_indices,
        "pixel_range": setup.pixel_range,
        "target": rule if setup.fixed_target is None else setup.fixed_target,
        "masking": setup.masks_classes,
        "seed": setup.seed,
        "notes": notes,
        "own_metrics": store.settings().get("own_metrics", {})
        | {m.name: m.row.higher_is_better for m in setup.metrics if callable(m.row.function)},
    }
    return json.loads(json.dumps(described))


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "captum-faithful": __version__}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return {"versions": versions, "system": f"{platform.system()} {platform.machine()}"}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def statistics_digests(methods: Sequence[str], files: Mapping[str, Path]) -> dict[str, str | None]:
    return {method: _digest(files[method]) if method in files else None for method in methods}


def check_agreement(
    store: Store,
    settings: Mapping[str, Any],
    digests: Mapping[str, str | None],
    items: Sequence[Item],
) -> None:
    stored = store.settings()
    if not stored:
        return
    was, now = (
        _UNSTATED | {key: s[key] for key in _BINDING if key in s} | s["preprocessing"]
        for s in (stored, settings)
    )
    differences = [
        f"{key} was {was[key]!r}, and is {now[key]!r} now"
        for key in now
        if not _same(was[key], now[key])
    ]
    if stored["weights"] != settings["weights"]:
        differences[0] += f" (the models are {stored['model']} and {settings['model']})"
    probes = stored["probe"], settings["probe"]
    if not differences and all(probes) and not np.allclose(*probes, 0.02, 0.02):
        differences.append(f"the model {stored['model']} gave other outputs for the same image")
    pixels = stored.get("pixel_probe", settings["pixel_probe"]), settings["pixel_probe"]
    if not differences and not np.allclose(*pixels, 0, 0.01):
        differences.append("the transform gave other pixels for the same image")
    # Class folders may be added, but no label may stand for another class than it did.
    before, after = stored["class_indices"], settings["class_indices"]
    if bool(before) != bool(after) or any(after.get(label, i) != i for label, i in before.items()):
        differences.append("the data set's labels stood for other classes of the model")
    for label, digest in store.statistics().items():
        if digests.get(label, digest) != digest:
            differences.append(f"{label} had {'other' if digest else 'no'} statistics")
    if stored["root"] != settings["root"] and (stranger := _not_here(store.checksums(), items)):
        differences.append(
            f"the data set was {stored['root']}, whose {stranger} is not in this one"
        )
    if differences:
        raise ValueError(
            f"The results in this folder have another configuration: {'; '.join(differences)}. "
            "Repeat the earlier options, or choose another --out."
        )


def _probe(model: LoadedModel) -> list[float]:
    """Return outputs for a fixed image, since a wrapper round a service has no weights."""
    image = probe_images(model._preprocessing.blank(model.device).shape[1:])[:1].to(model.device)
    return model._read(image).log_odds[:_CLASSES_PROBED].tolist()


def _pixel_probe(preprocessing: Preprocessing) -> list[float]:
    """Return pixels of a fixed photo, since a user's transform has no description."""
    pixels = preprocessing.pixels(noise_photo(131, 97)).flatten()
    return pixels[torch.linspace(0, len(pixels) - 1, _PIXELS_PROBED).long()].tolist()


def _resize_of(preprocessing: Preprocessing) -> int | list[int]:
    """The shorter side before the crop, or both if the proportions are not kept."""
    (x0, y0, x1, y1), (height, width) = window(preprocessing, 400, 300), preprocessing.size
    rows, columns = 300 * height / (y1 - y0), 400 * width / (x1 - x0)
    return round(rows) if abs(columns - rows * 4 / 3) < 1.5 else [round(rows), round(columns)]


def _same(one: Any, other: Any) -> bool:
    """The preprocessing's numbers are measured."""
    if isinstance(one, list) and isinstance(other, list):
        return np.allclose(np.resize(one, 6), np.resize(other, 6), 0, 1e-4)
    return bool(one == other)


def _not_here(checksums: Mapping[str, int], items: Sequence[Item]) -> str | None:
    """An image that was evaluated, and is missing or different in the data set at its new place."""
    samples = {item.name: item.sample for item in items}
    for number, (name, checksum) in enumerate(checksums.items()):
        if name not in samples or (
            number < _IMAGES_COMPARED and samples[name]._checksum() != checksum
        ):
            return name
    return None


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


_NAMED = 5
_SLACK = 1.0  # pixels


def changed_images(store: Store, setup: Setup, items: Sequence[Item]) -> dict[str, str]:
    """What has changed, by the image's name."""
    changed = {}
    for item in items:
        with suppress(OSError, ValueError):  # what cannot be read now keeps its results
            if (known := store.facts(item.name)) and (what := _change(known, item, setup)):
                changed[item.name] = what
    return changed


def forget(store: Store, changed: dict[str, str]) -> None:
    if changed:
        store.forget(changed)
        named = ", ".join(f"{name} (its {what})" for name, what in [*changed.items()][:_NAMED])
        images = f"{len(changed)} images, {named}"
        warn(RunWarning(f"Changed since they were evaluated, and done again: {images}."))


def _change(known: ImageInfo, item: Item, setup: Setup) -> str | None:
    """Labels and boxes that were added later change no result that there is."""
    if known.checksum != item.sample._checksum():
        return "file"
    annotation = item.sample.annotation()
    if known.label not in (None, *setup.classes_of(item, annotation)):
        return "label"
    if not known.boxes:
        return None
    own, size = setup.boxes_for(known.target, annotation), stored_size(item.sample.path)
    boxes = boxes_as_seen(own, size, setup.model._preprocessing)
    same = len(boxes) == len(known.boxes) and np.allclose(boxes, known.boxes, 0, _SLACK)
    return None if same else "boxes"
