"""These are the simple explainers that other methods are compared with.

One is Captum's Occlusion with a default window. The others are the controls, which never call the
model. A score says little about a method that does not beat them.
"""

import zlib
from typing import Any

import captum.attr
import torch
from torch import Tensor

import captum_metrics
from captum_common.batch import image_batch
from captum_common.checks import check_integer
from captum_common.maps import over_channels, resize
from captum_common.runner import default_rows_per_pass
from captum_common.seeding import example_seeds, make_generator

# Occlusion's default window is as large as one cell of RISE's 7x7 grid.
_WINDOWS_PER_SIDE = 7


class Occlusion(captum.attr.Occlusion):
    """This is Captum's Occlusion with a default window, which moves by half its size."""

    def attribute(
        self,
        inputs: Tensor,
        sliding_window_shapes: tuple[int, ...] | None = None,
        strides: tuple[int, ...] | None = None,
        **options: Any,
    ) -> Tensor:
        window = sliding_window_shapes
        if not window:
            n_channels, *image_size = inputs.shape[1:]
            window_size = [max(side // _WINDOWS_PER_SIDE, 1) for side in image_size]
            window = (n_channels, *window_size)
        if not strides:
            half_window = [max(side // 2, 1) for side in window[1:]]
            strides = (window[0], *half_window)
        windows_per_pass = max(default_rows_per_pass(inputs) // len(inputs), 1)
        options.setdefault("perturbations_per_eval", windows_per_pass)
        return super().attribute(inputs, window, strides, **options)


class RandomMap(captum.attr.Attribution):
    """This control draws uniform noise on a coarse grid, and enlarges it smoothly.

    Noise that differs from pixel to pixel would be a poor control, since masking an image with it
    upsets a model wherever the object is.
    """

    @classmethod
    def get_name(cls) -> str:
        return "Random"

    def attribute(
        self,
        inputs: Tensor,
        target: object = None,
        *,
        grid_size: int = 8,
        seed: int | None = None,
        resolution: str = "input",
    ) -> Tensor:
        images = image_batch(inputs)
        image_size = images.shape[2:]
        grid_shape = [check_integer("grid_size", grid_size, minimum=2)] * len(image_size)
        grids = []
        for image, image_seed in zip(images, example_seeds(seed, len(images)), strict=True):
            # The pixels are mixed into the seed, or all images of a data set would get one map.
            checksum = zlib.crc32(image.cpu().float().contiguous().numpy().data)
            generator = make_generator(image_seed, checksum)
            grids.append(torch.rand(1, *grid_shape, generator=generator))
        maps = torch.stack(grids).to(images.device)
        if resolution == "layer":  # As for the other methods, this means the coarse grid.
            return maps
        return over_channels(resize(maps, image_size), images)


class Centre(captum.attr.Attribution):
    """This control points at the middle of every image."""

    def attribute(self, inputs: Tensor, target: object = None) -> Tensor:
        return captum_metrics.centre(inputs)


class Edges(captum.attr.Attribution):
    """This control points at the edges in the image."""

    def attribute(self, inputs: Tensor, target: object = None) -> Tensor:
        return captum_metrics.edges(inputs)


class Everything(captum.attr.Attribution):
    """This control keeps the whole image but for one pixel, since a constant map has no score."""

    def attribute(self, inputs: Tensor, target: object = None) -> Tensor:
        return captum_metrics.everything(inputs)
