"""These estimators are for items, such as columns and tokens, which have no neighbours.

An image's estimators borrow from nearby pixels, and rescale what is too loud. That ranks pixels
well, but leaves the effects without a unit. These keep the unit, so a linear model's effects come
out exact. In the place of smoothness, the regression expects that few items matter much.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .diagnostics import MOST_FOLDS, fold_weights
from .gradient import replicate_sums
from .presets import FastPreset, GradientPreset, SparsityConstants
from .regression import Ridge, cohorts_of, folds_of_masks, minus_cohort_means
from .samples import Estimate, Samples
from .tone import proportional_estimates

_TINY = 1e-150


def estimates_from_gradients(stages: Sequence[Samples], preset: GradientPreset) -> list[Estimate]:
    """Return each example's estimate, in which an effect is a weighted mean of the gradients."""
    weighted_gradients, _, weights = replicate_sums(stages, preset)
    effects = weighted_gradients / weights.clamp(min=_TINY)
    return proportional_estimates(effects.movedim(1, 0), stages[-1], preset)


def estimates_from_values(stages: Sequence[Samples], preset: FastPreset) -> list[Estimate]:
    """Return each example's estimate, from the model's values alone."""
    effects = sparse_effects(stages, preset.sparsity)
    return proportional_estimates(effects.flatten(2), stages[-1], preset)


def sparse_effects(stages: Sequence[Samples], constants: SparsityConstants) -> Tensor:
    """Do as `regression.signed_effects` does, by a regression that favours few large effects.

    A ridge regression is repeated, and each time an item's prior variance follows its last effect
    (as in FOCUSS: Gorodnitsky and Rao, 1997). Every replicate is fitted anew. With fewer masks than
    items the residuals are near zero, and would say nothing of the error.
    """
    masks = torch.cat([stage.masks for stage in stages], -2).double()
    log_odds = torch.cat([stage.reading.log_odds for stage in stages], -1)[..., None].to(masks)
    cohorts = torch.cat([cohorts_of(stage, number) for number, stage in enumerate(stages)])
    folds = torch.cat([folds_of_masks(stage) for stage in stages])

    replicates = []
    for is_in_replicate in fold_weights(MOST_FOLDS)[:, folds].numpy():
        chosen = torch.from_numpy(is_in_replicate.nonzero()[0])
        rows = minus_cohort_means(masks[..., chosen, :], cohorts[chosen])
        response = minus_cohort_means(log_odds[..., chosen, :], cohorts[chosen])
        n_cohorts = len(set(cohorts[chosen].tolist()))
        replicates.append(_reweighted_ridge(rows, response, n_cohorts, constants))
    return torch.stack(replicates)


def _reweighted_ridge(
    rows: Tensor, response: Tensor, n_cohorts: int, constants: SparsityConstants
) -> Tensor:
    """Return the effects, (..., 1, items), for rows (..., masks, items)."""
    effects = rows.new_zeros(*rows.shape[:-2], 1, rows.shape[-1])
    if rows.shape[-2] <= n_cohorts:
        return effects
    spreads = torch.ones_like(effects)
    for _ in range(constants.n_rounds):
        ridge = Ridge(rows * spreads)
        penalty = ridge.likeliest_penalty(response, constants.penalties, n_fitted=n_cohorts)
        effects = spreads * ridge.solve(ridge.factor(penalty), response).mT
        sizes = effects.abs() / effects.abs().mean(-1, keepdim=True).clamp(min=_TINY)
        spreads = (sizes**constants.power + constants.least_variance).sqrt()
    return effects
