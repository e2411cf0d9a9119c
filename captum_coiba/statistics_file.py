"""Statistics on disk: a safetensors file with a format version. Nothing is ever unpickled."""

import json
import os
import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from captum_common.files import write_atomically

from .statistics import LayerStatistics, Statistics

FORMAT = "captum-faithful-statistics"
VERSION = 2  # version 1 has neither the response nor the running statistics


def save(statistics: Statistics, path: str | os.PathLike[str]) -> None:
    tensors = {"fingerprint": statistics.fingerprint}
    for name in ("response", "running"):
        if (optional := getattr(statistics, name)) is not None:
            tensors[name] = optional.contiguous()
    for index, layer in enumerate(statistics.layers):
        tensors |= {f"{index}.{key}": value.contiguous() for key, value in layer._asdict().items()}
    fields = {
        "version": VERSION,
        "layers": statistics.names,
        "input_shape": statistics.input_shape,
        "n_images": statistics.n_images,
        "synthetic": statistics.synthetic,
        "crc32": _checksum(tensors),
    }
    metadata = {"format": FORMAT} | {key: json.dumps(value) for key, value in fields.items()}
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata), FORMAT.encode())


def load(path: str | os.PathLike[str]) -> Statistics:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no statistics file at {path}.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_header(metadata, path)
            # Copied out of the mapped file, which may be replaced while they are in use.
            tensors = {key: file.get_tensor(key).clone() for key in list(file.keys())}
        statistics = _assemble(metadata, tensors)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a statistics file ({error}). Calibrate and save again."
        ) from error
    if not any(layer.mean.any() for layer in statistics.layers):
        raise ValueError(
            f"{path} holds only zeros, as releases before 0.3 measured on Apple's GPU. Calibrate "
            "and save again."
        )
    return statistics


def _check_header(metadata: dict[str, str], path: object) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{path} is a safetensors file, but holds no statistics (model weights, perhaps). "
            "Pass a file that save_statistics or `captum-faithful calibrate` wrote."
        )
    version = json.loads(metadata["version"])
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {VERSION} that this release "
            "reads. Upgrade captum-faithful."
        )


def _assemble(metadata: dict[str, str], tensors: dict[str, torch.Tensor]) -> Statistics:
    names = tuple(map(str, json.loads(metadata["layers"])))
    layers = [
        LayerStatistics(*(tensors[f"{index}.{key}"] for key in LayerStatistics._fields))
        for index in range(len(names))
    ]
    if json.loads(metadata["crc32"]) != _checksum(tensors):
        raise TypeError("its checksum is wrong")
    return Statistics(
        names,
        layers,
        tuple(json.loads(metadata["input_shape"])),
        tensors["fingerprint"].float(),
        json.loads(metadata["n_images"]),
        json.loads(metadata["synthetic"]),
        tensors.get("response"),
        tensors.get("running"),
    )


def _checksum(tensors: dict[str, torch.Tensor]) -> int:
    """safetensors checks a file's structure, but not its values."""
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().tobytes(), checksum)
    return checksum
