"""This module chooses the algorithm that explains each example of a call.

The paper's preset has one algorithm. A fast preset has three. It tries every mask if there are few.
Otherwise it runs the guided sampler: with gradients where they can be trusted, and else without.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from captum_common.arguments import single
from captum_common.features import Features
from captum_common.question import Question

from . import exact, guided, paper
from .black_box import SamplingJob
from .fit import PLAIN_POWER, Adjustment
from .gradient import GradientLearner, gradient_maps
from .presets import FastPreset, GradientPreset, GuidedPreset, MHECall, PaperPreset, Preset
from .regression import ValueLearner, regression_maps
from .samples import Estimator, Sampler, one_by_one
from .tone import masks_of_levels
from .trust import N_TRIAL_QUERIES, trusted_examples


class Algorithm(NamedTuple):
    """An algorithm is a way to sample, with the estimator and the fit that suit its samples."""

    preset: PaperPreset | GuidedPreset
    job: SamplingJob
    estimator: Estimator
    adjustment: Adjustment = PLAIN_POWER

    @property
    def uses_gradients(self) -> bool:
        return isinstance(self.preset, GradientPreset)


def choose_algorithms(
    question: Question, call: MHECall, preset: Preset, features: Sequence[Features]
) -> list[Algorithm]:
    """Return an algorithm for each example. The question must have read its clean inputs.

    `features` holds one set for all the examples, or one for each. Neighbours that can be sampled
    together get the same object.
    """
    n_targets = question.targets.shape[1]
    several_fills = single(call.baselines, "baselines") is None
    presets = _preset_of_each_example(question, call, preset, features, several_fills)
    algorithms: list[Algorithm] = []
    for example, chosen in enumerate(presets):
        is_like_previous = example > 0 and len(features) == 1 and chosen is presets[example - 1]
        if is_like_previous:
            algorithms.append(algorithms[-1])
        else:
            own_features = features[example % len(features)]
            algorithms.append(_algorithm(chosen, own_features, n_targets, several_fills))
    return algorithms


def _preset_of_each_example(
    question: Question,
    call: MHECall,
    preset: Preset,
    features: Sequence[Features],
    several_fills: bool,
) -> Sequence[Preset | GradientPreset]:
    """Decide for each example whether it gets gradients, by a trial unless that is settled."""
    n_examples = len(question.batch)
    is_required = bool(call.gradients)
    is_forbidden = call.gradients is not None and not is_required
    if isinstance(preset, PaperPreset) or is_forbidden:
        return [preset] * n_examples

    after_trial = replace(preset, fixed_queries=preset.fixed_queries + N_TRIAL_QUERIES)
    with_gradients = _gradient_preset(after_trial, call, n_targets=question.targets.shape[1])
    if is_required:
        trusted_examples(question, several_fills, is_required=True)
        return [with_gradients] * n_examples

    are_exact = [exact.can_be_exact(each, preset) for each in features]
    affords_trial = guided.is_affordable(with_gradients) and guided.is_affordable(after_trial)
    if all(are_exact) or not affords_trial:
        return [preset] * n_examples

    presets: list[Preset | GradientPreset] = []
    verdicts = trusted_examples(question, several_fills, is_required=False)
    for example, is_trusted in enumerate(verdicts):
        is_exact = exact.can_be_exact(features[example % len(features)], after_trial)
        presets.append(with_gradients if is_trusted and not is_exact else after_trial)
    return presets


def _gradient_preset(preset: FastPreset, call: MHECall, n_targets: int) -> GradientPreset:
    """Return the preset's counterpart with gradients, under the user's options."""
    default = preset.with_gradients
    # A gradient is of one target, so each needs masks of its own. A regression's probes, and
    # whatever else the call has added to the fixed queries, must not come out of so small a budget.
    n_masks = default.n_samples - default.fixed_queries - N_TRIAL_QUERIES - default.fit_queries
    n_samples = n_targets * n_masks + preset.fixed_queries + default.fit_queries
    scaled = replace(default, n_samples=n_samples, fixed_queries=preset.fixed_queries)
    chosen = scaled.for_targets(n_targets).with_options(call)
    extra_budget = max(chosen.n_samples / n_samples, 1)
    return replace(chosen, fine_blur=chosen.fine_blur / extra_budget**chosen.sharpening)


def _algorithm(
    preset: Preset | GradientPreset, features: Features, n_targets: int, several_fills: bool
) -> Algorithm:
    """Return the algorithm that a preset stands for, on these features."""
    if isinstance(preset, PaperPreset):
        sampler: Sampler = partial(paper.sample_as_published, features=features, preset=preset)
        job = SamplingJob(sampler, preset.n_samples, preset.n_chains * preset.n_proposals)
        return Algorithm(preset, job, one_by_one(partial(paper.weighted_sum, preset=preset)))

    round_size = guided.chain_count(preset) * preset.n_proposals
    if isinstance(preset, FastPreset) and exact.can_be_exact(features, preset):
        sampler = partial(exact.ask_every_mask, features=features)
        job = SamplingJob(sampler, preset.n_samples, round_size)
        return Algorithm(preset, job, partial(exact.shapley_maps, preset=preset))

    make_learner: guided.MakeLearner
    estimator: Estimator
    if isinstance(preset, GradientPreset):
        make_learner = partial(GradientLearner, preset=preset, n_targets=n_targets)
        estimator = partial(gradient_maps, preset=preset)
    else:
        make_learner = partial(ValueLearner, preset=preset)
        estimator = partial(regression_maps, preset=preset)
    sampler = partial(
        guided.sample_with_guide,
        features=features,
        preset=preset,
        make_learner=make_learner,
        several_fills=several_fills,
    )
    job = SamplingJob(sampler, preset.n_samples, round_size)
    adjustment = Adjustment(masks_of_levels, preset.tone.fit_doublings, preset.tone.fit_precision)
    return Algorithm(preset, job, estimator, adjustment)
