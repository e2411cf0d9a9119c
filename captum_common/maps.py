"""This module holds the arithmetic of maps, which have the shape (B, 1, *size).

It also converts any method's attributions into maps of that shape.
"""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

from .arguments import full_precision, single, working_dtype
from .axes import MOST_COLOURS, Axes, channels_first
from .checks import check_choice

Sign = Literal["positive", "absolute", "raw"]
# The keys of these two tables are the number of spatial axes.
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_AXIS_NAMES = {1: "T", 2: "H, W", 3: "D, H, W"}


def per_map(values: Tensor, maps: Tensor) -> Tensor:
    """Reshape one value per map, so that the values broadcast against the maps."""
    return values.reshape(-1, *[1] * (maps.ndim - 1))


def is_constant(maps: Tensor) -> Tensor:
    """Tell for each map whether it varies by no more than rounding, (B,)."""
    low, high = maps.flatten(1).aminmax(dim=1)
    return high - low <= 4 * torch.finfo(maps.dtype).eps * torch.maximum(high.abs(), low.abs())


def min_max(maps: Tensor) -> Tensor:
    """Scale each map to [0, 1]. A constant map becomes zero."""
    low, high = maps.flatten(1).aminmax(dim=1)
    spread = torch.where(is_constant(maps), torch.inf, high - low)
    return (maps - per_map(low, maps)) / per_map(spread, maps)


def over_channels(maps: Tensor, images: Tensor) -> Tensor:
    """Repeat each map in every channel, in a new tensor that Captum's metrics can `view`."""
    return maps.expand(images.shape).clone(memory_format=torch.contiguous_format)


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Pearson's correlation along the last axis. It is NaN where either side is constant."""
    first = first - first.mean(-1, keepdim=True)
    second = second - second.mean(-1, keepdim=True)
    return ((first * second).sum(-1) / (first.norm(dim=-1) * second.norm(dim=-1))).clamp(-1, 1)


def standardised(values: Tensor) -> Tensor:
    """Shift and scale the values to a mean of 0 and a variance of 1, along the last axis."""
    centred = values - values.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred / variance.clamp(min=torch.finfo(values.dtype).tiny).sqrt()


def resize(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate the maps linearly along every spatial axis."""
    if maps.shape[2:] == tuple(size):
        return maps
    mode = _LINEAR_MODES[len(size)]
    return functional.interpolate(maps, size=tuple(size), mode=mode, align_corners=False)


def resizing_matrix(old_length: int, new_length: int) -> Tensor:
    """Return what `resize` does along one axis, as a matrix of shape (new_length, old_length)."""
    return resize(torch.eye(old_length, dtype=torch.float64)[None], [new_length])[0].T


def before_resizing(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `resize`, for maps that were enlarged from this shape."""
    inverses = [
        resizing_matrix(n_cells, n_pixels).pinverse()
        for n_cells, n_pixels in zip(shape, maps.shape[2:], strict=True)
    ]
    cells = along_axes(maps[:, 0].cpu().double(), inverses)[:, None].to(maps)
    # Cells that were zero must come back as exactly zero, so that they stay tied in a ranking.
    is_rounding_noise = cells.abs() <= 2e-6 * cells.abs().max()
    return cells.masked_fill(is_rounding_noise, 0)


def along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply values of shape (n, *lengths) by one matrix along each axis after the first.

    A matrix has the shape (new length, old length), or (n, new length, old length).
    """
    for matrix in matrices:
        # Each iteration multiplies along axis 1, and moves that axis to the end. After the last
        # iteration, the axes are back in their original order.
        other_lengths = values.shape[2:]
        with full_precision(values.device):
            product = values.reshape(*values.shape[:2], -1).mT @ matrix.to(values).mT
        values = product.reshape(len(values), *other_lengths, -1)
    return values


def cell_sums(values: Tensor, cells_per_axis: int) -> Tensor:
    """Sum values of shape (B, C, *size) within the cells of a coarse grid.

    A place is shared among its nearest cells, with the weights that `resize` would give them there.
    """
    matrices = [
        resizing_matrix(min(cells_per_axis, length), length).T for length in values.shape[2:]
    ]
    return along_axes(values.flatten(0, 1), matrices).unflatten(0, values.shape[:2])


def gaussian(distances: Tensor, sigma: float) -> Tensor:
    """Return exp(-distance ** 2 / (2 * sigma ** 2)), which is 1 at a distance of 0."""
    return (-0.5 * (distances / sigma).square()).exp()


def gaussian_kernel(size: int, sigma: float) -> Tensor:
    """Return the weights of a Gaussian blur along one axis, in float64. `size` must be odd."""
    weights = gaussian(torch.arange(size, dtype=torch.float64) - size // 2, sigma)
    return weights / weights.sum()


def gaussian_matrix(n_points: int, length: float) -> Tensor:
    """Return the Gaussian of the distance between every two points of an axis, (points, points).

    `length` is the Gaussian's sigma, as a share of the axis.
    """
    points = torch.arange(n_points, dtype=torch.float64) / n_points
    return gaussian(points[:, None] - points, length)


def smoothed(values: Tensor, length: float | Sequence[float]) -> Tensor:
    """Blur values of shape (B, C, *size) with a Gaussian.

    `length` is its sigma as a share of an axis: one number for all the axes, or one for each.
    """
    lengths = length if isinstance(length, Sequence) else [length] * (values.ndim - 2)
    matrices = list(map(gaussian_matrix, values.shape[2:], lengths))
    # With rows that sum to 1, the border is not dimmed.
    averaging_matrices = [matrix / matrix.sum(1, keepdim=True) for matrix in matrices]
    return along_axes(values.flatten(0, 1), averaging_matrices).view(values.shape)


def summed_map(
    attributions: Any,
    n_examples: int | None = None,
    size: Sequence[int] | None = None,
    axes: Axes = None,
) -> Tensor:
    """Sum any method's attributions over their channels, and keep their sign and their scale.

    Args:
        attributions: Maps with or without a channel axis, at any resolution.
        n_examples: The number of maps that there must be, if it is known.
        size: The size to which the maps are interpolated. None leaves them at their own.
        axes: The layout of attributions that have channels.

    Returns:
        Maps of shape (B, 1, *size).
    """
    maps = torch.as_tensor(single(attributions, "attributions")).detach()
    n_axes = max(maps.ndim - 2, 2) if size is None else len(size)
    if maps.ndim == n_axes + 2:
        maps = channels_first(maps, axes)
    elif maps.ndim == n_axes + 1:
        maps = maps[:, None]
    _check_map_shape(maps, n_axes, n_examples, size)

    maps = maps.sum(1, keepdim=True, dtype=working_dtype(maps))
    if not maps.abs().max().isfinite():
        raise ValueError("attributions hold NaN or infinite values. Check the method behind them.")
    if size is None:
        return maps
    # A constant map is set to zero, since interpolating any other constant adds rounding errors
    # that would look like structure.
    return resize(maps.masked_fill(per_map(is_constant(maps), maps), 0), size)


def _check_map_shape(
    maps: Tensor, n_axes: int, n_examples: int | None, size: Sequence[int] | None
) -> None:
    if maps.ndim != n_axes + 2 or maps.numel() == 0 or n_examples not in (None, len(maps)):
        spatial = _AXIS_NAMES[min(n_axes, 3)]
        batch = n_examples or "B"
        raise ValueError(
            f"attributions must have the shape ({batch}, C, {spatial}) or ({batch}, {spatial}), "
            f"not {tuple(maps.shape)}, since they are read as maps of images."
        )
    if maps.ndim != 4 or maps.shape[2:] == size:
        return
    _, n_channels, height, width = maps.shape
    if width <= MOST_COLOURS and min(n_channels, height) > MOST_COLOURS:
        raise ValueError(
            f"attributions of shape {tuple(maps.shape)} seem to have their channels last. "
            "Pass attributions.permute(0, 3, 1, 2)."
        )


def soft_map(summed: Tensor, sign: Sign) -> Tensor:
    """Scale the result of `summed_map` to [0, 1]. The MHE paper calls this soft mask S.

    Negative values are first set to zero ("positive"), made positive ("absolute") or kept ("raw").
    """
    check_choice("sign", sign, get_args(Sign))
    if sign == "positive":
        return min_max(summed.clamp(min=0))
    if sign == "absolute":
        return min_max(summed.abs())
    return min_max(summed)
