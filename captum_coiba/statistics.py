"""This module holds the statistics of layers' outputs, from which the bottleneck draws its noise.

They are the mean and the standard deviation of every unit, which is one channel of one token.
`calibration.py` measures them. Here they are accumulated, checked against a model, and stored. A
file is in the safetensors format and has a version number, so nothing is ever unpickled.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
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

from .plan import Plan

# Both papers' code clamps each standard deviation to at least this, since it is used as a divisor.
LOWEST_STD = 0.01
# As in IBA's code, a unit is active if it is non-zero in more than this share of the images.
_ACTIVE_SHARE = 0.01
# A "response" is the last layer's output for a fixed image. It counts as unchanged if it has moved
# by at most this share of its distance from the layer's mean. That is more than the rounding of
# bfloat16, and less than the sampling error of a mean over 32 images.
_RESPONSE_TOLERANCE = 0.1

FORMAT = "captum-faithful-statistics"
# Files of version 1 have neither the response nor the fingerprint of the running statistics.
VERSION = 2

_REMEDY = "Calibrate again for this set-up, or use a new explainer, which needs no calibration."


class LayerStatistics(NamedTuple):
    """This holds one layer's statistics, each of shape (tokens, channels).

    Statistics that come from the examples themselves have the shape (examples, 1, channels).

    The names of the fields are also keys in the stored files.

    Attributes:
        mean: Each unit's mean over the calibration images.
        std: Its standard deviation, which is at least `LOWEST_STD`.
        active: Whether it is non-zero in more than 1% of the images. IBA uses this on CNNs.
    """

    mean: Tensor
    std: Tensor
    active: Tensor

    def with_lowest_spread(self, share: float) -> "LayerStatistics":
        """Raise each standard deviation to at least this share of their mean over the layer."""
        return self._replace(std=self.std.maximum(share * self.std.mean((-2, -1), keepdim=True)))

    def for_rows(self, examples: Tensor) -> "LayerStatistics":
        """Return statistics that broadcast against rows which are copies of these examples."""
        if self.mean.ndim == 2:
            return self
        return LayerStatistics(*(field[examples] for field in self))

    def to(self, device: torch.device, dtype: torch.dtype) -> "LayerStatistics":
        """Return the statistics on a device, with the mean and the deviation in this type."""
        return LayerStatistics(
            mean=self.mean.to(device, dtype),
            std=self.std.to(device, dtype),
            active=self.active.to(device),
        )


@dataclass(frozen=True)
class Statistics:
    """This holds the statistics of a bottleneck's layers, and says what they were measured on.

    Attributes:
        names: The names of the layers.
        layers: Their statistics, in the same order.
        input_shape: The shape of one calibration image, (C, H, W).
        fingerprint: A sample of the model's weights, by which another model is told apart.
        n_images: The number of calibration images.
        synthetic: Whether those images were synthetic, as they may be in an older file.
        response: The last layer's output for a fixed image, if it is known. It shows changes that
            the weights do not, such as an adapter that was switched off.
        running_fingerprint: A sample of the batch norms' running statistics, if it is known.
    """

    names: tuple[str, ...]
    layers: Sequence[LayerStatistics]
    input_shape: tuple[int, ...]
    fingerprint: Tensor
    n_images: int
    synthetic: bool = False
    response: Tensor | None = None
    running_fingerprint: Tensor | None = None

    def has_response(self, response: Tensor | None) -> bool:
        """Tell whether this response matches the stored one. If either is unknown, say yes."""
        if self.response is None or response is None:
            return True
        offset_from_mean = self.response - self.layers[-1].mean
        if response.shape != offset_from_mean.shape:
            return False
        change = response - self.response
        return bool(change.norm() <= _RESPONSE_TOLERANCE * offset_from_mean.norm())

    def has_weights_of(self, plan: Plan) -> bool:
        """Tell whether the model's weights and running statistics are as in calibration."""
        fingerprint, running_fingerprint = fingerprints(plan.image_modules)
        if not same_fingerprint(fingerprint, self.fingerprint):
            return False
        if self.running_fingerprint is None:
            return True
        return same_fingerprint(running_fingerprint, self.running_fingerprint)

    def layers_among(self, calls: Sequence[ModuleCall]) -> list[nn.Module]:
        """Return the modules that these statistics name, or none if a name has no unique match."""
        modules = []
        for name in self.names:
            matches = [call.module for call in calls if _is_same_layer(call.name, name)]
            if len(matches) != 1:
                return []
            modules.append(matches[0])
        return modules

    def check_fits(self, plan: Plan) -> None:
        """Refuse a plan with another input shape, other layers or other weights."""
        if self.input_shape != plan.input_shape:
            raise ValueError(
                f"The statistics are for inputs of shape {self.input_shape}, and these have shape "
                f"{plan.input_shape}. {_REMEDY}"
            )
        has_as_many_layers = len(self.names) == len(plan.names)
        if not has_as_many_layers or not all(map(_is_same_layer, self.names, plan.names)):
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


class RunningMoments:
    """This accumulates one layer's statistics batch by batch, in a fixed amount of memory.

    It uses the pairwise update of Chan, Golub and LeVeque. When n_b new values join n_a old ones,
    the sum of the squared deviations from the mean becomes

        M = M_a + M_b + (mean_b - mean_a) ** 2 * n_a * n_b / (n_a + n_b)

    Attributes:
        count: The number of images so far.
    """

    def __init__(self) -> None:
        self.count = 0
        # These scalars take on the layer's shape and device when the first batch is added.
        self._mean = torch.zeros((), dtype=torch.float64)
        self._squared_deviations = torch.zeros((), dtype=torch.float64)
        self._n_non_zero = torch.zeros((), dtype=torch.float64)

    def add(self, batch: Tensor) -> None:
        """Take in the activations of more images, (images, tokens, channels)."""
        values = in_float64(batch)
        new_count = self.count + len(values)
        batch_mean = values.mean(0)
        shift = batch_mean - self._mean
        within_batch = (values - batch_mean).square().sum(0)
        between_batches = shift.square() * (self.count * len(values) / new_count)
        self._squared_deviations = self._squared_deviations + within_batch + between_batches
        self._mean = self._mean + shift * (len(values) / new_count)
        self._n_non_zero = self._n_non_zero + (values != 0).sum(0)
        self.count = new_count

    def result(self) -> LayerStatistics:
        """Return the statistics of all the images so far, on the CPU and in float32."""
        mean, squared_deviations, n_non_zero = to_host(
            self._mean, self._squared_deviations, self._n_non_zero
        )
        if not squared_deviations.isfinite().all():
            raise ValueError(
                "The model produced NaN or infinite activations during calibration. Check its "
                "weights and the images, or try float32."
            )
        variance = squared_deviations / (self.count - 1)
        std = variance.sqrt().clamp(min=LOWEST_STD)
        active = n_non_zero > _ACTIVE_SHARE * self.count
        return LayerStatistics(mean.float(), std.float(), active)


def save_statistics(statistics: Statistics, path: str | os.PathLike[str]) -> None:
    """Write the statistics to a file. If that fails, an earlier file stays as it was."""
    tensors = {"fingerprint": statistics.fingerprint}
    if statistics.response is not None:
        tensors["response"] = statistics.response.contiguous()
    if statistics.running_fingerprint is not None:
        tensors["running"] = statistics.running_fingerprint.contiguous()
    for index, layer in enumerate(statistics.layers):
        for field, tensor in layer._asdict().items():
            tensors[f"{index}.{field}"] = tensor.contiguous()
    # The metadata of a safetensors file must be text.
    metadata = {
        "format": FORMAT,
        "version": json.dumps(VERSION),
        "layers": json.dumps(statistics.names),
        "input_shape": json.dumps(statistics.input_shape),
        "n_images": json.dumps(statistics.n_images),
        "synthetic": json.dumps(statistics.synthetic),
        "crc32": json.dumps(_checksum(tensors)),
    }
    write_atomically(Path(path), safetensors.torch.save(tensors, metadata), FORMAT.encode())


def load_statistics(path: str | os.PathLike[str]) -> Statistics:
    """Read statistics from a file, and refuse one that is damaged or holds something else."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no statistics file at {path}.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_header(metadata, path)
            keys = file.keys()
            # The tensors are copied out of the mapped file, which may be replaced during their use.
            tensors = {key: file.get_tensor(key).clone() for key in keys}
        statistics = _from_contents(metadata, tensors)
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


def _check_header(metadata: Mapping[str, str], path: str | os.PathLike[str]) -> None:
    """Refuse a file that holds no statistics, or that a later release wrote."""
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


def _from_contents(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> Statistics:
    """Return the statistics in a file's contents. `load_statistics` reports any error as damage."""
    names = tuple(str(name) for name in json.loads(metadata["layers"]))
    layers = [
        LayerStatistics(
            mean=tensors[f"{index}.mean"],
            std=tensors[f"{index}.std"],
            active=tensors[f"{index}.active"],
        )
        for index in range(len(names))
    ]
    if json.loads(metadata["crc32"]) != _checksum(tensors):
        raise TypeError("its checksum is wrong")
    return Statistics(
        names=names,
        layers=layers,
        input_shape=tuple(json.loads(metadata["input_shape"])),
        fingerprint=tensors["fingerprint"].float(),
        n_images=json.loads(metadata["n_images"]),
        synthetic=json.loads(metadata["synthetic"]),
        response=tensors.get("response"),
        running_fingerprint=tensors.get("running"),
    )


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return a CRC-32 of the values, since safetensors checks only the structure of a file."""
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().tobytes(), checksum)
    return checksum


def _is_same_layer(first_name: str, second_name: str) -> bool:
    """Tell whether one dotted name ends in the other, as "model.blocks.3" ends in "blocks.3".

    Wrapping a model puts such a prefix before the names of all its layers.
    """
    # With a dot in front, only whole parts of the names can match.
    first = f".{first_name}"
    second = f".{second_name}"
    return first.endswith(second) or second.endswith(first)
