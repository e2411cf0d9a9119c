"""If there are few groups or items, the fast presets try every mask instead of sampling.

Each group's effect is then its Shapley value (Shapley, 1953) for the target's log-odds. Imagine
that the groups are uncovered one by one. The value is the rise in the log-odds when this group is
uncovered, averaged over every possible order.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from captum_common.features import Features

from .diagnostics import FEWEST_REPLICATES
from .metropolis import Trace
from .presets import FastPreset
from .samples import Estimate, Oracle, Samples
from .tone import proportional_estimates


def can_be_exact(features: Features, preset: FastPreset) -> bool:
    """Tell whether `n_samples` is enough to try every mask of the features.

    Features with coordinates, such as a grid's cells, are always sampled, since the fast presets
    estimate their map on a finer grid.
    """
    if features.coordinates is not None:
        return False
    # `fixed_queries` already counts the full mask (the clean input) and the empty one.
    # `fit_queries` are for tuning the finished map to the confidence, which an exact map needs too.
    n_other_masks = 2**features.count - 2
    return n_other_masks + preset.fixed_queries + preset.fit_queries <= preset.n_samples


def ask_every_mask(oracle: Oracle, features: Features) -> list[Samples]:
    """Ask about all the masks at once.

    The diagnostics expect the `Trace` of some chains. So the result is presented as one, in which
    each mask is the single step of a chain of its own.
    """
    masks = _all_masks(features.count).to(oracle.device).expand(oracle.n_examples, -1, -1)
    reading = oracle.ask(features, masks)
    all_true = torch.ones(oracle.n_examples, 1, masks.shape[1], dtype=torch.bool)
    trace = Trace(
        masks=masks[:, None],
        reading=reading.map(lambda field: field[:, None]),
        fresh=all_true,
        accepted=all_true,
        visited=masks[:, None],
        burn_in=0,
    )
    return [Samples.from_trace(features, trace)]


def shapley_maps(stages: Sequence[Samples], preset: FastPreset) -> list[Estimate]:
    """Return for each example a mask that is in proportion to the features' Shapley values."""
    (stage,) = stages
    effects = torch.stack([shapley_values(log_odds) for log_odds in stage.reading.log_odds])
    # The diagnostics compare several maps. Copies of the exact one give an error of zero.
    replicates = effects.to(stage.masks.device).expand(FEWEST_REPLICATES, -1, -1)
    return proportional_estimates(replicates, stage, preset)


def shapley_values(scores: Tensor) -> Tensor:
    """Return each feature's Shapley value, from the scores of all the masks in binary order."""
    n_features = len(scores).bit_length() - 1
    masks = _all_masks(n_features)
    n_kept = masks.sum(1)
    # Entry k is the chance that, in a random order, the features before a given feature are exactly
    # a given set of k others.
    chance_by_size = scores.new_tensor(
        [1 / (n_features * math.comb(n_features - 1, k)) for k in range(n_features)]
    )
    values = []
    for has_feature in masks.T:
        # In binary order, the masks with a feature pair up one by one with the masks without it.
        gains = scores[has_feature] - scores[~has_feature]
        values.append((gains * chance_by_size[n_kept[~has_feature]]).sum())
    return torch.stack(values)


def _all_masks(n_features: int) -> Tensor:
    """Return all the masks in binary order: mask m keeps feature i if bit i of m is set."""
    return (torch.arange(2**n_features)[:, None] >> torch.arange(n_features)) % 2 == 1
