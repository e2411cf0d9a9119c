"""Localisation metrics ask whether a map points at the object. They never run the model.

The user marks each object's region with a mask or with boxes. As in the other metrics, S is the
soft mask: the map, scaled to [0, 1].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from captum_common.maps import Sign, soft_map, summed_map

from ._inputs import Attributions, nan_where_constant

# A sequence has an entry for each example: a mask, or boxes in any form that makes a tensor.
Regions = Tensor | np.ndarray | Sequence[Any]

# These three numbers are part of the definition of `ehr`. It ignores the values of S under 0.1,
# takes 11 quantiles of the rest as thresholds, and caps each threshold at 0.99 of the maximum.
_HEAT_FLOOR = 0.1
_N_QUANTILES = 11
_HIGHEST_THRESHOLD = 0.99
# A value of S that is this close to 1 differs from the maximum only by rounding.
_PEAK_TOLERANCE = 1e-6
# A box may overhang the map. But if it ends beyond this many times the map's width or height, it
# was probably drawn at another scale.
_FARTHEST_REACH = 2


def ehr(
    attributions: Attributions,
    regions: Regions,
    *,
    sign: Sign = "positive",
    image_size: Sequence[int] | None = None,
) -> Tensor:
    """Return the effective heat ratio (Zhang et al., NeurIPS 2021), in [0, 1]. Higher is better.

    S is the map, scaled to [0, 1], and its values under 0.1 are ignored. Eleven quantiles of the
    rest serve as thresholds. At each threshold, take the pixels whose S reaches it. The ratio is
    (the sum of S over the taken pixels inside the region) / (the number of taken pixels). The score
    is the area under the curve of the eleven ratios.

    Args:
        attributions: Any method's maps, as for `dis`.
        regions: A boolean mask, (B, H, W) or (B, 1, H, W), to whose size the maps are resized.
            Or, for each example, a (K, 4) tensor of half-open x0, y0, x1, y1 boxes, whose union
            is the region.
        sign: The part of a signed map that makes S: "positive", "absolute" or "raw".
        image_size: The (H, W) that boxes refer to, if that is not the maps' own size.

    Returns:
        One score per example, (B,). An empty region or a constant map scores NaN.

    Examples:
        >>> ehr(attributions, [torch.tensor([[30, 40, 180, 200]])])
    """
    maps, in_region = _align(attributions, regions, image_size)
    soft_masks = soft_map(maps, sign)
    pairs = zip(soft_masks.cpu().numpy(), in_region.cpu().numpy(), strict=True)
    scores = torch.tensor([_heat_ratio(soft_mask, region) for soft_mask, region in pairs])
    return _nan_where_undefined(scores, soft_masks, in_region)


def pointing_game(
    attributions: Attributions,
    regions: Regions,
    *,
    tolerance: float = 0,
    sign: Sign = "positive",
    image_size: Sequence[int] | None = None,
) -> Tensor:
    """Return 1 where the map's maximum lies in the region, and else 0, (B,). Higher is better.

    If several pixels tie for the maximum, the score is the share of them that lie in the region.
    `tolerance` widens the region by that many pixels, in Euclidean distance. The other arguments
    are those of `ehr`.
    """
    if not 0 <= tolerance < np.inf:
        raise ValueError(f"tolerance is a distance in pixels, and cannot be {tolerance}.")
    maps, in_region = _align(attributions, regions, image_size)
    soft_masks = soft_map(maps, sign)
    is_peak = soft_masks >= 1 - _PEAK_TOLERANCE
    scores = _share_inside(is_peak, _widened(in_region, tolerance))
    return _nan_where_undefined(scores, soft_masks, in_region)


def energy_pointing_game(
    attributions: Attributions,
    regions: Regions,
    *,
    sign: Sign = "positive",
    image_size: Sequence[int] | None = None,
) -> Tensor:
    """Return the share of the sum of S that lies in the region, (B,). Higher is better.

    S and the arguments are those of `ehr`.
    """
    maps, in_region = _align(attributions, regions, image_size)
    soft_masks = soft_map(maps, sign)
    return _nan_where_undefined(_share_inside(soft_masks, in_region), soft_masks, in_region)


def _heat_ratio(soft_mask: np.ndarray, in_region: np.ndarray) -> float:
    """Return the effective heat ratio of one example."""
    is_hot = soft_mask >= _HEAT_FLOOR
    if not is_hot.any():
        return torch.nan
    heat = soft_mask[is_hot].astype(float)
    is_inside = in_region[is_hot]
    quantiles = np.quantile(heat, np.linspace(0, 1, _N_QUANTILES))
    ratios = []
    for threshold in np.minimum(quantiles, _HIGHEST_THRESHOLD * heat.max()):
        reaches_threshold = heat >= threshold
        ratios.append(heat[is_inside & reaches_threshold].sum() / reaches_threshold.sum())
    return float(torch.trapezoid(torch.tensor(ratios), dx=1 / (_N_QUANTILES - 1)))


def _widened(in_region: Tensor, tolerance: float) -> Tensor:
    """Tell for each pixel whether it lies within this distance of its example's region."""
    if tolerance == 0:
        return in_region
    distances = np.stack([distance_transform_edt(~region) for region in in_region.cpu().numpy()])
    return torch.from_numpy(distances <= tolerance).to(in_region.device)


def _share_inside(weights: Tensor, in_region: Tensor) -> Tensor:
    """Return the share of each example's total weight that lies in its region, (B,)."""
    return (weights * in_region).flatten(1).sum(1) / weights.flatten(1).sum(1)


def _nan_where_undefined(scores: Tensor, soft_masks: Tensor, in_region: Tensor) -> Tensor:
    """Return the scores with NaN for each constant map, and for each empty region."""
    is_empty = ~in_region.flatten(1).any(1)
    return nan_where_constant(scores, soft_masks).masked_fill(is_empty, torch.nan)


class _Aligned(NamedTuple):
    """This holds the maps and the regions in one shape, (B, 1, *size), and on one device.

    Attributes:
        maps: The attributions, summed over their channels.
        in_region: Whether each pixel belongs to its example's region.
    """

    maps: Tensor
    in_region: Tensor


def _align(
    attributions: Attributions, regions: Regions, image_size: Sequence[int] | None
) -> _Aligned:
    """Work out whether the regions are masks or boxes, and bring the maps to their resolution."""
    if isinstance(regions, list | tuple):
        starts_with_mask = len(regions) > 0 and torch.as_tensor(regions[0]).dtype == torch.bool
        if starts_with_mask:
            masks = torch.stack([torch.as_tensor(mask) for mask in regions])
            return _align_with_masks(attributions, masks)
        return _align_with_boxes(attributions, regions, image_size)

    regions = torch.as_tensor(regions)
    # Boxes have the shape (B, K, 4). A mask that is four pixels wide is told from them only if it
    # is boolean or has a channel axis.
    holds_boxes = regions.dtype != torch.bool and regions.shape[-1] == 4 and regions.ndim <= 3
    if not holds_boxes:
        return _align_with_masks(attributions, regions)
    if regions.ndim < 3:
        raise ValueError("regions needs one entry per example. For one image, pass [boxes].")
    return _align_with_boxes(attributions, list(regions), image_size)


def _align_with_masks(attributions: Attributions, masks: Tensor) -> _Aligned:
    if masks.ndim == 3:
        masks = masks[:, None]
    has_one_channel = masks.ndim >= 4 and masks.shape[1] == 1
    is_binary = ((masks == 0) | (masks == 1)).all()
    if not (has_one_channel and is_binary):
        raise ValueError(
            "regions must be a boolean mask, (B, H, W) or (B, 1, H, W), or a (K, 4) tensor of "
            f"boxes per example; got {masks.dtype} of shape {tuple(masks.shape)}. For a label "
            "image, pass labels == wanted."
        )
    maps = summed_map(attributions, len(masks), masks.shape[2:])
    return _Aligned(maps, masks.to(maps.device, torch.bool))


def _align_with_boxes(
    attributions: Attributions, regions: Sequence[Any], image_size: Sequence[int] | None
) -> _Aligned:
    maps = summed_map(attributions, len(regions), image_size)
    size = tuple(maps.shape[2:])
    boxes_per_example = [_check_boxes(boxes, size) for boxes in regions]
    if image_size is None:
        _check_scale(torch.cat(boxes_per_example), size)
    masks = torch.stack([_union(boxes, size) for boxes in boxes_per_example])
    return _Aligned(maps, masks[:, None].to(maps.device))


def _check_boxes(region: Any, size: tuple[int, ...]) -> Tensor:
    """Return one example's boxes as a (K, 4) tensor on the CPU, or refuse them."""
    boxes = torch.as_tensor(region).cpu().double()
    has_four_columns = boxes.ndim in (1, 2) and boxes.shape[-1] == 4
    is_empty = boxes.numel() == 0
    if len(size) != 2 or not (has_four_columns or is_empty):
        raise ValueError(
            "Each example's boxes must be a (K, 4) tensor of x0, y0, x1, y1 on a 2-D map, not of "
            f"shape {tuple(boxes.shape)}. Masks must be boolean."
        )
    boxes = boxes.reshape(-1, 4)
    x0, y0, x1, y1 = boxes.unbind(1)
    if not ((x0 <= x1) & (y0 <= y1)).all():
        raise ValueError(
            "A box ends before it starts. Boxes are x0, y0, x1, y1; convert others with "
            "torchvision.ops.box_convert."
        )
    return boxes


def _check_scale(boxes: Tensor, size: tuple[int, ...]) -> None:
    """Refuse boxes that seem to be drawn on a much larger image than the maps."""
    height, width = size
    _, _, x1, y1 = boxes.unbind(1)
    if (x1 > _FARTHEST_REACH * width).any() or (y1 > _FARTHEST_REACH * height).any():
        raise ValueError(
            f"Boxes reach far beyond maps of size {size}. If they are in the "
            "image's pixels, pass the image's size as image_size=(H, W)."
        )


def _union(boxes: Tensor, size: tuple[int, ...]) -> Tensor:
    """Tell for each pixel whether its centre lies in any of the half-open boxes, (H, W)."""
    height, width = size
    row_centres = torch.arange(height) + 0.5
    column_centres = torch.arange(width) + 0.5
    x0, y0, x1, y1 = boxes.split(1, dim=1)
    covers_row = (y0 <= row_centres) & (row_centres < y1)
    covers_column = (x0 <= column_centres) & (column_centres < x1)
    # This product of (H, K) and (K, W) counts the boxes that cover both a row and a column.
    n_covering_boxes = covers_row.T.float() @ covers_column.float()
    return n_covering_boxes > 0
