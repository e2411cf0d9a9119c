"""For the table of methods: a window for Captum's Occlusion, and the controls."""

import zlib
from collections.abc import Callable
from typing import Any, ClassVar

import captum.attr
import torch
from torch import Tensor

import captum_metrics
from captum_common.batch import image_batch
from captum_common.checks import check_integer
from captum_common.maps import over_channels, resize
from captum_common.runner import default_rows_per_pass
from captum_common.seeding import example_seeds, make_generator


class Occlusion(captum.attr.Occlusion):
    """Captum has no default window. This one is a cell of RISE's 7x7 grid, moved by half steps."""

    def attribute(
        self,
        inputs: Tensor,
        sliding_window_shapes: tuple[int, ...] | None = None,
        strides: tuple[int, ...] | None = None,
        **options: Any,
    ) -> Tensor:
        channels, *size = inputs.shape[1:]
        window = sliding_window_shapes or (channels, *(max(length // 7, 1) for length in size))
        strides = strides or (window[0], *(max(length // 2, 1) for length in window[1:]))
        options.setdefault(
            "perturbations_per_eval", max(default_rows_per_pass(inputs) // len(inputs), 1)
        )
        return super().attribute(inputs, window, strides, **options)


class RandomMap(captum.attr.Attribution):
    """Smooth noise that ignores the model. Noise per pixel would attack the model, not test it."""

    @classmethod
    def get_name(cls) -> str:
        return "Random"

    def attribute(
        self,
        inputs: Tensor,
        target: Any = None,
        *,
        grid_size: int = 8,
        seed: int | None = None,
        resolution: str = "input",
    ) -> Tensor:
        images = image_batch(inputs)
        shape = [check_integer("grid_size", grid_size, minimum=2)] * (images.ndim - 2)
        cells = []
        for image, own_seed in zip(images, example_seeds(seed, len(images)), strict=True):
            # One seed must not give every image of a data set the same map.
            stream = zlib.crc32(image.cpu().float().contiguous().numpy().data)
            cells.append(torch.rand(1, *shape, generator=make_generator(own_seed, stream)))
        maps = torch.stack(cells).to(images.device)
        return (
            maps if resolution == "layer" else over_channels(resize(maps, images.shape[2:]), images)
        )


class _Control(captum.attr.Attribution):
    """One of the maps of `captum_metrics` that never ask the model, as an explainer."""

    _DRAW: ClassVar[Callable[[Tensor], Tensor]]

    def attribute(self, inputs: Tensor, target: Any = None) -> Tensor:
        return type(self)._DRAW(inputs)


class Centre(_Control):
    _DRAW = captum_metrics.centre


class Edges(_Control):
    _DRAW = captum_metrics.edges


class Everything(_Control):
    _DRAW = captum_metrics.everything
