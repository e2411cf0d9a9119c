"""Localisation metrics: does the map point at the object?

Regions of interest, given as masks or as boxes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from captum_common.maps import Sign, soft_map, summed_map

from ._inputs import nan_where_constant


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


_HEAT_FLOOR = 0.1


def ehr(
    attributions: Any,
    regions: Any,
    *,
    sign: Sign = "positive",
    image_size: Sequence[int] | None = None,
) -> Tensor:
    """The effective heat ratio (Zhang et al., NeurIPS 2021), in [0, 1]. Higher is better.

    For each of eleven quantiles of S, the heat inside the region per pixel above the quantile;
    the score is the area under that curve.

    Args:
        attributions: Any method's maps, as for `dis`.
        regions: A boolean mask, (B, H, W) or (B, 1, H, W), to whose size the maps are resized;
            or for each example a (K, 4) tensor of half-open x0, y0, x1, y1 boxes, for their union.
        sign: The part of a signed map that makes S: "positive", "absolute" or "raw".
        image_size: The (H, W) that boxes refer to, if that is not the maps' own size.

    Returns:
        One score per example, (B,). An empty region or a constant map scores NaN.

    Examples:
        >>> ehr(attributions, [torch.tensor([[30, 40, 180, 200]])])
    """
    maps, masks = maps_and_regions(attributions, regions, image_size)
    soft = soft_map(maps, sign)
    pairs = zip(soft.cpu().numpy(), masks.cpu().numpy(), strict=True)
    return _defined(torch.tensor([_heat_ratio(*pair) for pair in pairs]), soft, masks)


def pointing_game(
    attributions: Any,
    regions: Any,
    *,
    tolerance: float = 0,
    sign: Sign = "positive",
    image_size: Sequence[int] | None = None,
) -> Tensor:
    """1 if the maximum of S lies in the region, (B,). Higher is better.

    Tied maxima count by their share inside. `tolerance` widens the region by so many pixels, in
    Euclidean distance. The other arguments are those of `ehr`.
    """
    if not 0 <= tolerance < np.inf:
        raise ValueError(f"tolerance is a distance in pixels, and cannot be {tolerance}.")
    maps, masks = maps_and_regions(attributions, regions, image_size)
    soft, near = soft_map(maps, sign), masks
    if tolerance:
        distances = np.stack([distance_transform_edt(~mask) for mask in masks.cpu().numpy()])
        near = torch.from_numpy(distances <= tolerance).to(masks.device)
    return _defined(_share_inside(soft >= 1 - 1e-6, near), soft, masks)


def energy_pointing_game(
    attributions: Any,
    regions: Any,
    *,
    sign: Sign = "positive",
    image_size: Sequence[int] | None = None,
) -> Tensor:
    """The share of S that lies in the region, (B,). Higher is better. Arguments as for `ehr`."""
    maps, masks = maps_and_regions(attributions, regions, image_size)
    soft = soft_map(maps, sign)
    return _defined(_share_inside(soft, masks), soft, masks)


def _share_inside(weights: Tensor, masks: Tensor) -> Tensor:
    return (weights * masks).flatten(1).sum(1) / weights.flatten(1).sum(1)


def _heat_ratio(soft: np.ndarray, region: np.ndarray) -> float:
    hot = soft >= _HEAT_FLOOR
    if not hot.any():
        return torch.nan
    heat, inside = soft[hot].astype(float), region[hot]
    thresholds = np.minimum(np.quantile(heat, np.linspace(0, 1, 11)), 0.99 * heat.max())
    ratios = [heat[inside & (heat >= t)].sum() / (heat >= t).sum() for t in thresholds]
    return float(torch.trapezoid(torch.tensor(ratios), dx=0.1))


def _defined(scores: Tensor, soft: Tensor, masks: Tensor) -> Tensor:
    return nan_where_constant(scores, soft).masked_fill(~masks.flatten(1).any(1), torch.nan)
