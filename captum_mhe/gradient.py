"""This module estimates each feature's effect from the model's gradients by the masks.

A value tells one number about a mask, and a gradient tells one for every place. Not all of those
are of use. Where a mask keeps or hides a place wholly, the gradient says what a faint change would
do, which has little to do with hiding it. At the mask's *rim*, it says what moving the rim would
do. So each gradient is weighted by m * (1 - m), which is largest on the rim of a soft mask m.
Summed over masks of all sizes, that is a path integral, as in Integrated Gradients.

A place's effect is the weighted mean of the gradients near it. The estimate sees masks and
gradients, but never a pixel.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from captum_common.features import Features

from .diagnostics import MOST_FOLDS, fold_weights
from .metropolis import State
from .presets import GradientPreset
from .samples import Estimate, Oracle, Samples
from .smoothness import local_means
from .tone import level_estimates

_TINY = 1e-30


class GradientLearner:
    """This `Learner` of the guided sampler asks about soft masks, and sums their gradients."""

    mask_dtype = torch.float64

    def __init__(self, features: Features, preset: GradientPreset, n_targets: int) -> None:
        self._features = features
        self._preset = preset
        self._n_targets = n_targets
        self._sums: Tensor | float = 0.0

    def targets_per_round(self, n_chains: int) -> int:
        """Return all the targets, since even a single mask has a use."""
        return self._n_targets

    def ask(self, oracle: Oracle, positions: Tensor, margins: Tensor, columns: Tensor) -> State:
        masks = (margins / self._preset.softness).sigmoid().to(self.mask_dtype)
        reading, gradient = oracle.ask_with_gradient(
            self._features, masks, columns, self._preset.rival_share
        )
        return State(positions, masks, reading, gradient)

    def learn(self, proposed: State, cohorts: Tensor, columns: Tensor) -> Tensor:
        assert proposed.gradient is not None, "`ask` has asked for the gradients"
        terms = _terms(proposed.mask, proposed.gradient, self._features, self._preset)
        is_for_target = (torch.arange(self._n_targets)[:, None] == columns).to(terms)
        self._sums = self._sums + is_for_target @ terms
        effects = _effects(self._sums, self._features, self._preset)
        return effects.abs() if proposed.reading.two_sided else effects


def gradient_maps(stages: Sequence[Samples], preset: GradientPreset) -> list[Estimate]:
    """Return for each example a map of levels (see `tone.py`), from one target's gradients."""
    features = stages[-1].features
    sums = replicate_sums(stages, preset)
    effects = _effects(sums, features, preset).movedim(1, 0)
    effect_maps = features.compact_maps(effects.flatten(0, 1)).unflatten(0, effects.shape[:2])

    # A wide mean makes noisy effects look alike, so that question is settled without it.
    details = _effects(sums[:, :, 0], features, replace(preset, wide_weight=0))
    two_sided = stages[-1].reading.two_sided
    return level_estimates(effect_maps, preset, two_sided, features.compact_maps(details))


def replicate_sums(stages: Sequence[Samples], preset: GradientPreset) -> Tensor:
    """Return the sums of `_terms` in each replicate, (3, examples, replicates, features)."""
    masks = torch.cat([stage.masks for stage in stages], 1)
    gradients = torch.cat([stage.gradients for stage in stages if stage.gradients is not None], 1)
    terms = _terms(masks, gradients, stages[-1].features, preset)
    # Masks that follow the guide and masks that avoid it alternate. A fold takes them in pairs.
    folds = torch.arange(masks.shape[1]) // 2 % MOST_FOLDS
    return fold_weights(MOST_FOLDS)[:, folds].to(terms) @ terms


def _terms(masks: Tensor, gradients: Tensor, features: Features, preset: GradientPreset) -> Tensor:
    """Return what each mask adds to a weighted mean, (3, examples, n, features).

    The three parts are the weighted gradients, their magnitudes, and their weights.
    """
    rims = masks * (1 - masks)
    weighted_gradients = rims * gradients
    sizes = local_means(weighted_gradients, features, preset.fine_blur).norm(dim=-1, keepdim=True)
    damped_gradients = weighted_gradients / sizes.clamp(min=_TINY) ** preset.damping
    return torch.stack([damped_gradients, damped_gradients.abs(), rims])


def _effects(sums: Tensor, features: Features, preset: GradientPreset) -> Tensor:
    """Return the effects, (..., features), from sums of `_terms`, (3, ..., features).

    A deep network's gradients are so noisy that the mean of the nearest ones is unsure. It is drawn
    towards the mean over a wider area: the more so, the noisier they are and the fewer rims have
    passed there. The map then has detail only where it has evidence.
    """
    near_gradients, near_magnitudes, near_rims = local_means(sums, features, preset.fine_blur)
    wide_gradients, _, wide_rims = local_means(sums, features, preset.wide_blur)
    wide_effects = wide_gradients / wide_rims.clamp(min=_TINY)

    # Noise is the share of the gradients that cancels in their mean.
    total_magnitude = near_magnitudes.sum(-1, keepdim=True).clamp(min=_TINY)
    noise = 1 - near_gradients.abs().sum(-1, keepdim=True) / total_magnitude
    wide_weight = preset.wide_weight * noise**3 * near_rims.mean(-1, keepdim=True)
    total_weight = (near_rims + wide_weight).clamp(min=_TINY)
    effects = (near_gradients + wide_weight * wide_effects) / total_weight

    # A place that the model does not read must not borrow an effect from its surroundings.
    largest_effects = near_magnitudes / near_rims.clamp(min=_TINY)
    return effects.clamp(-largest_effects, largest_effects)
