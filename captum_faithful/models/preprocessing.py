"""A model's resize, crop and normalisation."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captum_common.normalisation import IMAGENET, Normalisation


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int] = (224, 224)  # of the model's input, (H, W)
    resize: int | tuple[int, int] = 256  # the shorter side, or both, before the centre crop
    interpolation: Image.Resampling = Image.Resampling.BILINEAR
    normalisation: Normalisation = IMAGENET
    n_channels: int = 3
    any_shape: bool = False  # the model takes an image whole, in its own proportions

    def __call__(self, image: Image.Image) -> Tensor:
        return self.normalised(self.cropped(image))

    def fitted_to(self, image: Image.Image) -> "Preprocessing":
        """With as many pixels, in the image's proportions if the model allows."""
        if not self.any_shape:
            return self
        scale = (self.size[0] * self.size[1] / (image.width * image.height)) ** 0.5
        height, width = (max(round(scale * side), 1) for side in image.size[::-1])
        return replace(self, size=(height, width), resize=(height, width))

    def cropped(self, image: Image.Image) -> Image.Image:
        """What the model sees of an image."""
        mode = "L" if self.n_channels == 1 else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        # Resizing the window alone gives the same pixels, and cannot blow up a thin strip.
        return image.resize(self.size[::-1], self.interpolation, box=self.window(*image.size))

    def normalised(self, cropped: Image.Image) -> Tensor:
        return self.normalisation.apply(pixel_tensor(cropped))

    def pixels(self, image: Image.Image) -> Tensor:
        """What the model sees, before normalisation: (C, H, W) in [0, 1]."""
        return pixel_tensor(self.cropped(image))

    def blank(self, device: torch.device) -> Tensor:
        """A batch of one image of the mean colour, to try a model on."""
        return torch.zeros(1, self.n_channels, *self.size, device=device)

    def window(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of an image that the model sees, as x0, y0, x1, y1."""
        if isinstance(self.resize, int):
            shorter = min(width, height)
            rows, columns = self.resize * height // shorter, self.resize * width // shorter
        else:
            rows, columns = self.resize
        rows, columns = max(rows, self.size[0]), max(columns, self.size[1])
        top, left = round((rows - self.size[0]) / 2), round((columns - self.size[1]) / 2)
        return (
            left * width / columns,
            top * height / rows,
            (left + self.size[1]) * width / columns,
            (top + self.size[0]) * height / rows,
        )


def pixel_tensor(image: Image.Image) -> Tensor:
    """(C, H, W) in [0, 1]."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255
