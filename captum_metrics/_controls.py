"""Maps that never ask the model. A method that does not beat them has explained nothing."""

from typing import Any

import torch
from torch import Tensor

from captum_common.arguments import image_batch, working_dtype
from captum_common.layout import Axes, as_given, check_axes
from captum_common.maps import min_max, smoothed

_CENTRE_WIDTH, _EDGE_BLUR = 0.25, 0.04  # of each side


def centre(inputs: Any, *, input_axes: Axes = None) -> Tensor:
    """A Gaussian blob in the middle, where photographers put things, (B, 1, H, W)."""
    images = image_batch(inputs, check_axes(input_axes))
    axes = [(torch.arange(n) + 0.5) / n - 0.5 for n in images.shape[2:]]
    squares = torch.stack(torch.meshgrid(*axes, indexing="ij")).square().sum(0)
    blob = (-0.5 * squares / _CENTRE_WIDTH**2).exp().to(images.device)
    return as_given(_ones(images) * blob, check_axes(input_axes))


def edges(inputs: Any, *, input_axes: Axes = None) -> Tensor:
    """The image's own smoothed gradient, in [0, 1], (B, 1, H, W). Objects tend to have detail."""
    images = image_batch(inputs, check_axes(input_axes))
    axes = [axis for axis in range(2, images.ndim) if images.shape[axis] > 1]
    slopes = torch.cat(torch.gradient(images.to(working_dtype(images)), dim=axes), 1)
    detail = smoothed(slopes.norm(dim=1, keepdim=True), _EDGE_BLUR)
    return as_given(min_max(detail), check_axes(input_axes))


def everything(inputs: Any, *, input_axes: Axes = None) -> Tensor:
    """Ones, but for a zero in the first corner, (B, 1, H, W). It wins `dis` and `pnn` for free."""
    maps = _ones(image_batch(inputs, check_axes(input_axes)))
    maps.flatten(1)[:, 0] = 0
    return as_given(maps, check_axes(input_axes))


def _ones(images: Tensor) -> Tensor:
    return images.new_ones(len(images), 1, *images.shape[2:], dtype=working_dtype(images))
