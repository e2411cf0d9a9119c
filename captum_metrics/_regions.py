"""Regions of interest, given as masks or as boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from captum_common.maps import summed_map


def maps_and_regions(
    attributions: Any, regions: Any, image_size: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    """The summed maps and boolean regions, both (B, 1, ...) at the regions' resolution."""
    if isinstance(regions, list | tuple) and regions and _is_mask(regions[0]):
        regions = torch.stack([torch.as_tensor(mask) for mask in regions])
    if not isinstance(regions, list | tuple):
        regions = torch.as_tensor(regions)
        # (B, K, 4) boxes, unless it is a mask that happens to be four pixels wide
        if regions.dtype == torch.bool or regions.shape[-1] != 4 or regions.ndim > 3:
            return _with_masks(attributions, regions)
        if regions.ndim < 3:
            raise ValueError("regions needs one entry per example. For one image, pass [boxes].")
    maps = summed_map(attributions, len(regions), image_size)
    masks = torch.stack([_union(boxes, maps.shape[2:]) for boxes in regions])
    corners = torch.cat([torch.as_tensor(b).cpu().double().reshape(-1, 4) for b in regions])
    if image_size is None and (corners[:, [3, 2]] > 2 * torch.tensor(maps.shape[2:])).any():
        raise ValueError(
            f"Boxes reach far beyond maps of size {tuple(maps.shape[2:])}. If they are in the "
            "image's pixels, pass the image's size as image_size=(H, W)."
        )
    return maps, masks[:, None].to(maps.device)


def _is_mask(region: Any) -> bool:
    return torch.as_tensor(region).dtype == torch.bool


def _with_masks(attributions: Any, masks: Tensor) -> tuple[Tensor, Tensor]:
    if masks.ndim == 3:
        masks = masks[:, None]
    if masks.ndim < 4 or masks.shape[1] != 1 or not ((masks == 0) | (masks == 1)).all():
        raise ValueError(
            "regions must be a boolean mask, (B, H, W) or (B, 1, H, W), or a (K, 4) tensor of "
            f"boxes per example; got {masks.dtype} of shape {tuple(masks.shape)}. For a label "
            "image, pass labels == wanted."
        )
    maps = summed_map(attributions, len(masks), masks.shape[2:])
    return maps, masks.to(maps.device, torch.bool)


def _union(boxes: Any, size: Sequence[int]) -> Tensor:
    """The pixels whose centres lie in any of the half-open boxes."""
    corners = torch.as_tensor(boxes).cpu().double()
    if len(size) != 2 or (corners.numel() and (corners.shape[-1:] != (4,) or corners.ndim > 2)):
        raise ValueError(
            "Each example's boxes must be a (K, 4) tensor of x0, y0, x1, y1 on a 2-D map, not of "
            f"shape {tuple(corners.shape)}. Masks must be boolean."
        )
    x0, y0, x1, y1 = corners.reshape(-1, 4, 1).unbind(1)
    if not ((x0 <= x1) & (y0 <= y1)).all():
        raise ValueError(
            "A box ends before it starts. Boxes are x0, y0, x1, y1; convert others with "
            "torchvision.ops.box_convert."
        )
    y, x = (torch.arange(length) + 0.5 for length in size)
    rows, columns = (y0 <= y) & (y < y1), (x0 <= x) & (x < x1)
    return rows.T.float() @ columns.float() > 0
