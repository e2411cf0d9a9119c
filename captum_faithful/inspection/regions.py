"""From a look, which is one small patch, to the whole thing that it is a part of."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from .looks import Look

_FILLS = 0.6  # a region over this share of the image, or of the window, is a background
_NOISE = 1e-3  # squared, on a scale of 0 to 1
_FEWEST_LACKING = 4
_REACH = 3  # patches to each side, for a thing that moves


def extent_of(look: Look, own: Tensor, others: Tensor) -> Tensor | None:
    """Where its holders differ alike from other images: in the image if the look is fixed, and else
    in a window round its place. None if that is nearly everywhere."""
    (holds, places), side = look.find(own), look.patch.shape[-1]
    usual = own[~holds] if (~holds).sum() >= _FEWEST_LACKING else others
    holders, (top, left) = own[holds], look.place
    if not look.fixed:
        top = left = reach = _REACH * side
        padded, width = pad(holders, [reach] * 4, "replicate"), 2 * reach + side
        pairs = zip(padded, places[holds].tolist(), strict=True)
        holders = torch.stack([image[:, y : y + width, x : x + width] for image, (y, x) in pairs])
    over = (0,) if look.fixed else (0, 2, 3)
    shift = (holders.mean(0) - usual.mean(over, keepdim=True)[0]).square().mean(0)
    spread = (holders.var(0) + usual.var(over, keepdim=True)[0] / 4).mean(0)
    marked = (shift > spread + _NOISE).numpy()
    if marked.mean() > _FILLS:
        return None
    seed = np.zeros_like(marked)
    seed[top : top + side, left : left + side] = True
    # Widened for this, so that the letters of a word stay together.
    parts, _ = ndimage.label(ndimage.binary_dilation(marked, iterations=2))
    joined = marked & np.isin(parts, parts[seed])
    return torch.from_numpy(
        ndimage.binary_dilation(joined if joined.any() else seed, np.ones((3, 3)))
    )


def masks_of(look: Look, extent: Tensor | None, holders: Tensor) -> Tensor:
    """(n, 1, h, w), boolean: the thing in each of the images that hold it."""
    side, (height, width) = look.patch.shape[-1], holders.shape[2:]
    if extent is None:
        matches = (look.distances(holders) < look.threshold).float()[:, None]
        return max_pool2d(pad(matches, [side - 1] * 4), side, stride=1).bool()
    if look.fixed:
        return extent.expand(len(holders), 1, -1, -1)
    reach, canvas = (
        _REACH * side,
        torch.zeros(len(holders), 1, height + len(extent), width + len(extent)),
    )
    for plane, (y, x) in zip(canvas, look.find(holders)[1].tolist(), strict=True):
        plane[:, y : y + len(extent), x : x + len(extent)] = extent
    return canvas[..., reach : reach + height, reach : reach + width].bool()


def box_of(masks: Tensor) -> tuple[float, float, float, float] | None:
    """What most of the masks cover, as x0, y0, x1, y1 in shares of the image."""
    common = masks[:, 0].float().mean(0) > 0.5
    if common.sum() < masks.sum() / len(masks) / 2:
        return None
    (top, left), (bottom, right) = (
        common.nonzero().amin(0).tolist(),
        (common.nonzero().amax(0) + 1).tolist(),
    )
    height, width = common.shape
    return left / width, top / height, right / width, bottom / height


def widened(masks: Tensor, share: float) -> Tensor:
    reach = max(round(share * max(masks.shape[2:])), 1)
    return max_pool2d(masks.float(), 2 * reach + 1, stride=1, padding=reach).bool()
