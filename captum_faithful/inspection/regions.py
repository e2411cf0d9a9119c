"""This module finds a border or a flat tag that a class's images share. It never asks the model.

Such a *region* never moves, so unlike the marks of `overlays.py` it needs no aligning.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .relief import matte_of

# Two pixels are the same within this, and an image holds a region if this share of it is the same.
_SAME_PIXEL = 0.06
_SAME_SHARE = 0.85
_LEAST_REGION_SHARE = 0.45
_SMALLEST_REGION = 0.01
_RIM_SHARE = 0.04


class Region(NamedTuple):
    """A region is a part at the images' rim that has the same pixels in many of them.

    Attributes:
        mask: Its pixels, (1, H, W).
        colour: Its colour times its opacity, (C, H, W).
        opacity: Its opacity, which is 1 in the mask and less in the pixels next to it, (1, H, W).
    """

    mask: Tensor
    colour: Tensor
    opacity: Tensor

    def is_in(self, images: Tensor) -> Tensor:
        """Tell for each image whether it holds the region."""
        is_same = _is_near(images, self.colour)[:, self.mask[0]]
        return is_same.float().mean(1) >= _SAME_SHARE


def find_region(images: Tensor, others: Tensor) -> Region | None:
    """Return a border or a flat tag that most of a class's images share, and few of the others.

    These have only straight edges, or none, so they show no pattern that could be aligned.
    """
    usual = images.median(0).values
    share = _is_near(images, usual).float().mean(0)
    other_share = _is_near(others, usual).float().mean(0)
    is_shared = (share >= _LEAST_REGION_SHARE) & (other_share <= share / 2)
    # Only pieces that reach the rim count. An object may well fill the middle of every image.
    pieces, _ = ndimage.label(ndimage.binary_opening(is_shared.numpy(), np.ones((2, 2))))
    rim = np.ones_like(pieces, dtype=bool)
    margin = max(round(_RIM_SHARE * min(rim.shape)), 2)
    rim[margin:-margin, margin:-margin] = False
    mask = torch.from_numpy(np.isin(pieces, pieces[rim]) & (pieces > 0))[None]
    if mask.float().mean() < _SMALLEST_REGION:
        return None
    holds = Region(mask, usual, mask.float()).is_in(images)
    if holds.float().mean() < _LEAST_REGION_SHARE:
        return None
    # Resizing has blended the region's edge with the image, and a model can tell a harder one.
    widened = torch.from_numpy(ndimage.binary_dilation(mask[0].numpy()))[None]
    colour, opacity = matte_of(images[holds], others, widened)
    return Region(mask, usual.where(mask, colour), opacity.masked_fill(mask, 1))


def _is_near(images: Tensor, colour: Tensor) -> Tensor:
    return torch.stack([(image - colour).abs().amax(0) <= _SAME_PIXEL for image in images])
