"""What a results file must agree with, before more is added to it."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from captum_common.identity import code_digest, weights_digest
from captum_common.layers.tracing import probe_images
from captum_common.notices import warn

from ..datasets import Dataset
from ..methods.table import RESERVED
from ..models.loading import LoadedModel
from ..models.preprocessing import Preprocessing, window
from .messages import Item
from .store import Store
from .worker import Setup

# The others only describe the run: the data set may move, and the model may be renamed.
_BINDING = ("weights", "scores", "dtype", "layout", "split", "target", "seed", "masking")
_LIBRARIES = (
    *("captum-faithful", "captum", "torch", "torchvision", "timm", "transformers"),
    *("open_clip_torch", "grad-cam", "numpy", "scipy", "pillow", "ray"),
)
_UNSTATED = {"dtype": "float32", "bgr": False}  # release 0.1 had no others
_IMAGES_COMPARED = 100
_CLASSES_PROBED = 16


def describe(setup: Setup, dataset: Dataset, notes: Sequence[str], store: Store) -> dict[str, Any]:
    model, preprocessing = setup.model, setup.model._preprocessing
    described = {
        "model": model.name,
        "weights": weights_digest(model.module)[:16],
        "probe": _probe(model),
        "preprocessing": {
            "size": preprocessing.size,
            "resize": _resize_of(preprocessing),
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
        "target": "true" if setup.explains_labels else "predicted",
        "masking": setup.masks_classes,
        "seed": setup.seed,
        "notes": notes,
        "code": _code_of(setup) | {label: own for label, own in store.code().items() if own},
        "own_metrics": store.settings().get("own_metrics", {})
        | {m.name: m.row.higher_is_better for m in setup.metrics if callable(m.row.function)},
    }
    return json.loads(json.dumps(described))


def environment(**hardware: Any) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return {"versions": versions, "system": f"{platform.system()} {platform.machine()}", **hardware}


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
    earlier = store.last_environment()["versions"]["captum-faithful"]
    if digests and earlier != version("captum-faithful"):
        warn(
            f"These results were begun with captum-faithful {earlier}. A fast preset may have "
            "changed since, so its old and new maps may differ."
        )


def _probe(model: LoadedModel) -> list[float]:
    """Some outputs for a fixed image, since a wrapper round a service has no weights to tell it by.
    None for a model that is random."""
    image = probe_images(model._preprocessing.blank(model.device).shape[1:])[:1].to(model.device)
    first, second = (model._read(image).log_odds[:_CLASSES_PROBED] for _ in range(2))
    return first.tolist() if torch.allclose(first, second, 1e-4, 1e-4) else []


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


def _code_of(setup: Setup) -> dict[str, str]:
    """For the methods that are a user's."""
    theirs = (variant for variant in setup.variants if variant.method.constructor is None)
    return {variant.label: code_digest(variant.method.load()) for variant in theirs}


def check_methods(store: Store, setup: Setup) -> None:
    """That the maps to come are made by the methods that made the earlier ones."""
    before, now = store.code(), _code_of(setup)
    for label, name in ((v.label, v.name) for v in setup.variants if v.label in before):
        if bool(before[label]) != (label in now) and name in RESERVED:
            raise ValueError(
                f"{label} has stood for another method in these results: one is built in, and one "
                "is your own. Pass the same one again, or give yours another name."
            )
        if before[label] not in (None, now.get(label)):
            warn(f"The code of {label} has changed since its first maps. Use --redo.")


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
