"""What the metrics make of a map's order, and of a map that has none."""

import torch
from torch import Tensor

from captum_common.maps import is_constant, per_map
from captum_common.warnings import UndefinedScoreWarning, warn


def ranks(summed: Tensor) -> Tensor:
    """Each pixel's place, from 0 for the highest. Ties go to the first in reading order."""
    order = summed.flatten(1).argsort(dim=1, descending=True, stable=True)
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places).view_as(summed)


def nan_where_constant(scores: Tensor, maps: Tensor) -> Tensor:
    """The scores, on the maps' device, with NaN for each map that points at nothing."""
    constant = is_constant(maps)
    warn(
        UndefinedScoreWarning(
            "A constant map scores NaN. In the metrics that take sign=, so does a map without a "
            "positive part: pass sign='absolute' or sign='raw' there."
        ),
        constant.tolist(),
    )
    scores = scores.to(maps.dtype).to(maps.device)
    return scores.masked_fill(per_map(constant, scores), torch.nan)
