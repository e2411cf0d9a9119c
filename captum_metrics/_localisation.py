"""Localisation metrics: does the map point at the object?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from captum_common.maps import Sign, soft_map

from ._maps import nan_where_constant
from ._regions import maps_and_regions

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
