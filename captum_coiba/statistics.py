"""The mean and spread of each layer's output, from which the bottleneck draws its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from captum_common.arguments import in_float64
from captum_common.deferred import to_host
from captum_common.identity import fingerprints, same_fingerprint
from captum_common.layers.tracing import Call

from .plan import Plan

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

    def layers_among(self, calls: Sequence[Call]) -> list[nn.Module]:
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
