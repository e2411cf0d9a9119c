"""This module converts between Pillow's images and pixels, which are (C, H, W) in [0, 1]."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def to_pixels(image: Image.Image) -> Tensor:
    """Return an 8-bit image's pixels, with as many channels as it has bands."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def to_photo(pixels: Tensor) -> Image.Image:
    """Return pixels as an RGB image. Unless they have three channels, it shows their mean."""
    if len(pixels) != 3:
        pixels = pixels.mean(0).expand(3, -1, -1)
    levels = (255 * pixels.clamp(0, 1)).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy())
