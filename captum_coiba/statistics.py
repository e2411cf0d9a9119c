"""The mean and spread of each layer's output, from which the bottleneck draws its noise.

Statistics on disk: a safetensors file with a format version. Nothing is ever unpickled.
"""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from captum_common.arguments import in_float64
from captum_common.checks import to_host
from captum_common.layers.tracing import ModuleCall
from captum_common.storage import fingerprints, same_fingerprint, write_atomically

from .replay import Plan

LOWEST_STD = 0.01
_ACTIVE_SHARE = 0.01
_TOLERANCE = 0.1  # above bfloat16's rounding, and below the error of a mean over 32 images
_REMEDY = "Calibrate again for this set-up, or use a new explainer, which calibrates itself."


class LayerStatistics(NamedTuple):
    """Each (tokens, channels)."""

    mean: Tensor
    std: Tensor
    active: Tensor  # non-zero in more than 1% of the images; IBA uses it on CNNs

    def floored(self, share: float) -> "LayerStatistics":
        """A unit that calibration never excited would carry nearly all the bits, as one spike."""
        return self._replace(std=self.std.clamp(min=share * self.std.mean()))


@dataclass(frozen=True)
class Statistics:
    names: tuple[str, ...]
    layers: Sequence[LayerStatistics]
    input_shape: tuple[int, ...]
    fingerprint: Tensor
    n_images: int
    synthetic: bool
    response: Tensor | None = None  # see `calibration.respond`
    running: Tensor | None = None  # a fingerprint of the batch norms' statistics

    def has_response(self, response: Tensor | None) -> bool:
        """Whether the model answers as it did. True if either answer is unknown."""
        if self.response is None or response is None:
            return True
        spread = self.response - self.layers[-1].mean
        return response.shape == spread.shape and bool(
            (response - self.response).norm() <= _TOLERANCE * spread.norm()
        )

    def has_weights_of(self, plan: Plan) -> bool:
        weights, running = fingerprints(plan.image_modules)
        return same_fingerprint(weights, self.fingerprint) and (
            self.running is None or same_fingerprint(running, self.running)
        )

    def layers_among(self, calls: Sequence[ModuleCall]) -> list[nn.Module]:
        """Empty unless each of the names is that of exactly one module."""
        found = [[c.module for c in calls if _same_layer(c.name, name)] for name in self.names]
        return [own[0] for own in found] if all(len(own) == 1 for own in found) else []

    def check_fits(self, plan: Plan) -> None:
        if self.input_shape != plan.input_shape:
            raise ValueError(
                f"The statistics are for inputs of shape {self.input_shape}, and these have shape "
                f"{plan.input_shape}. {_REMEDY}"
            )
        if len(self.names) != len(plan.names) or not all(map(_same_layer, self.names, plan.names)):
            raise ValueError(
                f"The statistics are for the layers {list(self.names)}, and the explainer uses "
                f"{list(plan.names)}. {_REMEDY}"
            )
        if not self.has_weights_of(plan):
            raise ValueError(
                "The statistics are for other weights, or other running statistics, than this "
                f"model's. {_REMEDY}"
            )
        for layer, site in zip(self.layers, plan.sites, strict=True):
            if len(layer.mean) != len(site.tokens.cells):
                raise ValueError(
                    f"The statistics hold {len(layer.mean)} tokens for {site.name!r}, which has "
                    f"{len(site.tokens.cells)}. {_REMEDY}"
                )


def _same_layer(one: str, other: str) -> bool:
    """Wrapping a model only adds to the front of its layers' names."""
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")


class RunningMoments:
    """Chan's pairwise update, which needs no more memory for more images."""

    def __init__(self) -> None:
        self.count = 0
        self._mean = self._squares = self._non_zero = torch.zeros((), dtype=torch.float64)

    def add(self, batch: Tensor) -> None:
        values = in_float64(batch)
        mean, total = values.mean(0), self.count + len(values)
        shift = mean - self._mean
        between = shift.square() * (self.count * len(values) / total)
        self._squares = self._squares + (values - mean).square().sum(0) + between
        self._mean = self._mean + shift * (len(values) / total)
        self._non_zero = self._non_zero + (values != 0).sum(0)
        self.count = total

    def result(self) -> LayerStatistics:
        mean, squares, non_zero = to_host(self._mean, self._squares, self._non_zero)
        if not squares.isfinite().all():
            raise ValueError(
                "The model produced NaN or infinite activations during calibration. Check its "
                "weights and the images, or try float32."
            )
        std = (squares / (self.count - 1)).sqrt().clamp(min=LOWEST_STD)
        active = non_zero > _ACTIVE_SHARE * self.count
        return LayerStatistics(mean.float(), std.float(), active)


FORMAT = "captum-faithful-statistics"
VERSION = 2  # version 1 has neither the response nor the running statistics


def save_statistics(statistics: Statistics, path: str | os.PathLike[str]) -> None:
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


def load_statistics(path: str | os.PathLike[str]) -> Statistics:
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
