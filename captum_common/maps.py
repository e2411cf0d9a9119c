"""Maps of shape (B, 1, *spatial): making them of any method's attributions, and arithmetic."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from .arguments import Axes, channels_first, single, working_dtype
from .checks import check_choice
from .precision import full_precision

Sign = Literal["positive", "absolute", "raw"]
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Linear interpolation along every spatial axis."""
    if maps.shape[2:] == tuple(size):
        return maps
    mode = _LINEAR_MODES[len(size)]
    return functional.interpolate(maps, size=tuple(size), mode=mode, align_corners=False)


def summed_like(attributions: Any, images: Tensor, axes: Axes) -> Tensor:
    """`summed_map` at the size of channels-first images, for attributions in the layout `axes`."""
    return summed_map(attributions, len(images), images.shape[2:], axes)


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
        with full_precision(values.device):
            product = values.reshape(*values.shape[:2], -1).mT @ matrix.to(values).mT
        values = product.reshape(len(values), *rest, -1)
    return values


def resizing_matrix(old: int, new: int) -> Tensor:
    """(new, old): what `resize` does along one axis."""
    return resize(torch.eye(old, dtype=torch.float64)[None], [new])[0].T


def before_resizing(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `resize`, for maps that were enlarged from this shape."""
    inverses = [
        resizing_matrix(*pair).pinverse() for pair in zip(shape, maps.shape[2:], strict=True)
    ]
    cells = along_axes(maps[:, 0].cpu().double(), inverses)[:, None].to(maps)
    return cells * (cells.abs() > 2e-6 * cells.abs().max())  # zeros stay tied


def summed_map(
    attributions: Any,
    n_examples: int | None = None,
    size: Sequence[int] | None = None,
    axes: Axes = None,
) -> Tensor:
    """(B, 1, *size): summed over channels and resized, with its sign and scale intact."""
    maps = torch.as_tensor(single(attributions, "attributions")).detach()
    n_axes = len(size) if size is not None else max(maps.ndim - 2, 2)
    if maps.ndim == n_axes + 2:
        maps = channels_first(maps, axes)
    elif maps.ndim == n_axes + 1:
        maps = maps[:, None]
    if maps.ndim != n_axes + 2 or n_examples not in (None, len(maps)) or maps.numel() == 0:
        spatial = ("T", "H, W", "D, H, W")[min(n_axes, 3) - 1]
        batch = n_examples or "B"
        raise ValueError(
            f"attributions must have the shape ({batch}, C, {spatial}) or ({batch}, {spatial}), "
            f"not {tuple(maps.shape)}."
        )
    if maps.ndim == 4 and maps.shape[-1] <= 4 < min(maps.shape[1:3]) and maps.shape[2:] != size:
        raise ValueError(
            f"attributions of shape {tuple(maps.shape)} seem to have their channels last. "
            "Pass attributions.permute(0, 3, 1, 2)."
        )
    maps = maps.sum(1, keepdim=True, dtype=working_dtype(maps))
    if not maps.abs().max().isfinite():
        raise ValueError("attributions hold NaN or infinite values. Check the method behind them.")
    if size is None:
        return maps
    # Interpolation would give a constant map a texture of rounding errors.
    return resize(maps.masked_fill(per_map(is_constant(maps), maps), 0), size)


def soft_map(summed: Tensor, sign: Sign) -> Tensor:
    """S, in [0, 1]."""
    check_choice("sign", sign, ("positive", "absolute", "raw"))
    if sign == "raw":
        return min_max(summed)
    return min_max(summed.clamp(min=0) if sign == "positive" else summed.abs())


def gaussian_matrix(n_points: int, length: float) -> Tensor:
    """(n, n): exp(-d ** 2 / (2 * length ** 2)), with distances d as shares of the axis."""
    points = torch.arange(n_points, dtype=torch.float64) / n_points
    return (-0.5 * ((points[:, None] - points) / length).square()).exp()


def smoothed(values: Tensor, length: float) -> Tensor:
    """A Gaussian mean round each place of (B, C, *size). `length` is a share of each axis."""
    matrices = [gaussian_matrix(n, length) for n in values.shape[2:]]
    means = along_axes(values.flatten(0, 1), [m / m.sum(1, keepdim=True) for m in matrices])
    return means.view(values.shape)
