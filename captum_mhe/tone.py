"""This module turns a fast preset's effects into masks in [0, 1], which the fit can adjust.

Each place first gets a *level*, which rises with its effect. Its mask is then

    2 ** -(gamma * 2 ** -level),

which is 1/2 at a level of log2(gamma), and falls quickly to 0 below that. On this curve, raising
the mask to the power gamma only moves that threshold. So a fit that needs more of the input takes
in the next most important regions, and does not lift the whole background to grey.

Exact effects need no such curve, and nor do those of columns and tokens. Their masks are in
proportion to the effects.
"""

import torch
from torch import Tensor

from captum_common.items import scaled_to_peak
from captum_common.maps import is_constant, min_max, per_map
from captum_common.warnings import NoSignalWarning

from .diagnostics import jackknife_error
from .presets import GuidedPreset, ToneConstants
from .samples import Estimate, Samples

# This share of the curve's height follows the level, so that peaks stay in order where the curve is
# flat at 1. A much smaller share does the same where it is flat at 0.
_PEAK_SLOPE = 0.02
_BACKGROUND_SLOPE = 1e-3
EVERYWHERE_ALIKE = NoSignalWarning(
    "Every place matters about as much as any other, so the map is flat. The model reads the "
    "image as a whole, such as its mean colour."
)
# An effect under this share of the range of the log-odds is rounding noise.
_ROUNDING = 1e-5
NOTHING_COUNTS = NoSignalWarning(
    "On balance, no group, column or token speaks for the target, so the map is zero. "
    "signed=True shows what speaks against it."
)


def proportional_estimates(effects: Tensor, stage: Samples, preset: GuidedPreset) -> list[Estimate]:
    """Return each example's estimate, with masks in proportion to the effects.

    The effects have the shape (replicates, examples, features), and come from this stage's samples.
    """
    log_odds = stage.reading.log_odds
    rounding = _ROUNDING * (log_odds.amax(1) - log_odds.amin(1))
    effects = effects.masked_fill(effects.abs() < rounding[:, None].to(effects), 0)
    # With `opposition`, evidence against the target is kept in the map as well.
    counts_both_signs = stage.reading.two_sided or preset.opposition
    masks = scaled_to_peak(effects.abs() if counts_both_signs else effects.relu())

    estimates = []
    for example, has_relevance in enumerate(masks[0].any(1).tolist()):
        mask_maps = stage.features.compact_maps(masks[:, example])
        effect_maps = stage.features.compact_maps(effects[:, example])
        doubts = () if has_relevance else (NOTHING_COUNTS,)
        estimates.append(Estimate(mask_maps, effect_maps, doubts))
    return estimates


def level_estimates(
    effect_maps: Tensor, preset: GuidedPreset, two_sided: bool, details: Tensor
) -> list[Estimate]:
    """Return each example's estimate, whose maps are levels.

    Args:
        effect_maps: Compact maps that lead with (replicates, examples). See `diagnostics.py`.
        preset: The preset that has sampled them.
        two_sided: Whether a change in either direction matters, as in a regression.
        details: Each example's effects at their most detailed, which show whether they are all
            alike.
    """
    tone = preset.tone
    effects = effect_maps.flatten(2)  # (replicates, examples, places)
    error = jackknife_error(effects).mean(1, keepdim=True)  # (examples, 1)
    if two_sided:
        relevance = effects.abs()
    elif preset.opposition:
        relevance = _with_sure_opposition(_without_fills_effect(effects, tone), error, tone)
    else:
        relevance = effects

    # Stretching effects that are all alike to [0, 1] would draw nothing but their noise.
    details = details.flatten(1)
    are_alike = details.std(1) < tone.even_spread * details.mean(1).abs()
    levels = _levels(relevance, error, tone).masked_fill(are_alike[:, None], 1)
    levels = levels.view_as(effect_maps)

    estimates = []
    for example, is_flat in enumerate(are_alike.tolist()):
        doubts = (EVERYWHERE_ALIKE,) if is_flat else ()
        estimates.append(Estimate(levels[:, example], effect_maps[:, example], doubts))
    return estimates


def masks_of_levels(levels: Tensor, gammas: Tensor) -> Tensor:
    """Return masks that span [0, 1], from maps of levels with one gamma each.

    A constant map has no threshold to move, and is returned as it is.
    """
    curve = (-per_map(gammas, levels) * (-levels).exp2()).exp2()
    order = min_max(levels)
    masks = min_max(curve * (1 - _PEAK_SLOPE * (1 - order)) + _BACKGROUND_SLOPE * order)
    return torch.where(per_map(is_constant(levels), levels), levels, masks)


def _without_fills_effect(effects: Tensor, tone: ToneConstants) -> Tensor:
    """Remove a negative effect that nearly all places share.

    It means that the fill itself speaks for the target, as black does for a class of black marks.
    Taken for evidence against, it would put the whole background into the map.
    """
    shared_effect = effects[0].quantile(tone.background_share, dim=1, keepdim=True)
    return effects - shared_effect.clamp(max=0)


def _with_sure_opposition(effects: Tensor, error: Tensor, tone: ToneConstants) -> Tensor:
    """Count negative effects by their size, but only those that stand clear of the noise.

    Plain absolute values would lift the negative half of the noise too, and rank the places worse.
    """
    # `bar` is the size that a negative effect must exceed to count. The stronger the most negative
    # effect is, the lower the bar, so that the fainter places round that effect count too.
    most_negative = effects[0].amin(1, keepdim=True)
    bar = tone.sure_multiple * tone.significance * error + most_negative
    bar = bar.clamp(error, tone.significance * error)
    opposition = torch.minimum(-effects, tone.opposition_slope * (-effects - bar))
    return torch.maximum(effects, opposition)


def _levels(relevance: Tensor, error: Tensor, tone: ToneConstants) -> Tensor:
    """Return levels that are 0 at a *midpoint* of the relevance, just clear of the noise."""
    root_mean_square = relevance.square().mean(2, keepdim=True).sqrt()
    peak = relevance.amax(2, keepdim=True)
    lowest_share, highest_share = tone.midpoint_bounds
    midpoint = (tone.half_kept_errors * error).clamp(
        lowest_share * root_mean_square, highest_share * root_mean_square
    )
    midpoint = torch.maximum(midpoint, tone.least_peak_share * peak).clamp(min=1e-30)

    # The places below the midpoint have much the same relevance, so a lower threshold would take
    # them all in at once. Their ranks spread them out. Places that tie get the same rank.
    relevance = relevance.contiguous()
    ascending = relevance.sort(2).values
    ranks = torch.searchsorted(ascending, relevance)
    rank_of_midpoint = torch.searchsorted(ascending, midpoint)
    share_behind = (rank_of_midpoint - ranks).clamp(min=0) / relevance.shape[2]
    return tone.steepness * (relevance / midpoint - 1) - tone.rank_levels * share_behind**2
