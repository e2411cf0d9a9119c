"""Arithmetic on maps of shape (B, 1, *spatial)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation along every spatial axis."""
    if maps.shape[2:] == tuple(size):
        return maps
    mode = _LINEAR_MODES[len(size)]
    return functional.interpolate(maps, size=tuple(size), mode=mode, align_corners=False)


def per_map(values: Tensor, maps: Tensor) -> Tensor:
    """One value per map, shaped to broadcast against the maps."""
    return values.reshape(-1, *[1] * (maps.ndim - 1))


def is_constant(maps: Tensor) -> Tensor:
    """(B,): whether a map varies by no more than rounding."""
    low, high = maps.flatten(1).aminmax(dim=1)
    return high - low <= 4 * torch.finfo(maps.dtype).eps * torch.maximum(high.abs(), low.abs())


def min_max(maps: Tensor) -> Tensor:
    """Each map scaled to [0, 1]. A constant map becomes zero."""
    low, high = maps.flatten(1).aminmax(dim=1)
    spread = torch.where(is_constant(maps), torch.inf, high - low)
    return (maps - per_map(low, maps)) / per_map(spread, maps)


def over_channels(maps: Tensor, images: Tensor) -> Tensor:
    """The map in every channel, as a tensor of its own that Captum's metrics can `view`."""
    return maps.expand(images.shape).clone(memory_format=torch.contiguous_format)


def along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Apply one matrix per axis, (new, old) or (n, new, old), to values of shape (n, *old)."""
    for matrix in matrices:  # each turn consumes the first spatial axis and appends the new one
        rest = values.shape[2:]
        with torch.autocast(values.device.type, enabled=False):
            product = values.reshape(*values.shape[:2], -1).mT @ matrix.to(values).mT
        values = product.reshape(len(values), *rest, -1)
    return values
