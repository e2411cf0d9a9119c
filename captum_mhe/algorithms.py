"""This module chooses the algorithm that explains each example of a call.

The paper's preset has one algorithm. A fast preset has three. It tries every mask if there are few.
Otherwise it runs the guided sampler: with gradients where they can be trusted, and else without.
Tables, texts and tuples have the same samplers as images, and estimators that keep the unit.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from captum_common.arguments import single
from captum_common.features import Features
from captum_common.question import Question

from . import exact, guided, itemwise, paper
from .black_box import SamplingJob
from .fit import PLAIN_POWER, POWER_FOR_ITEMS, Adjustment
from .gradient import GradientLearner, gradient_maps
from .presets import FastPreset, GradientPreset, GuidedPreset, MHECall, PaperPreset, Preset
from .regression import ValueLearner, regression_maps, signed_effects
from .samples import Estimator, Sampler, Samples, one_by_one
from .tone import masks_of_levels
from .trust import N_TRIAL_QUERIES, trusted_examples

_IDS_HAVE_NO_GRADIENT = (
    "gradients=True was passed, but token ids have no gradient. Leave gradients out, or use "
    "captum_mhe.LayerMHE(model, embeddings)."
)


class Algorithm(NamedTuple):
    """An algorithm is a way to sample, with the estimator and the fit that suit its samples."""

    preset: PaperPreset | GuidedPreset
    job: SamplingJob
    estimator: Estimator
    adjustment: Adjustment = PLAIN_POWER
    is_exact: bool = False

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
    several_fills = question.batch.holds_images and single(call.baselines, "baselines") is None
    if len(features) == 1:
        features = [features[0]] * len(question.batch)
    presets = _preset_of_each_example(question, call, preset, features, several_fills)
    algorithms: list[Algorithm] = []
    for example, (chosen, own_features) in enumerate(zip(presets, features, strict=True)):
        if example > 0 and chosen == presets[example - 1] and own_features is features[example - 1]:
            algorithms.append(algorithms[-1])
            continue
        algorithm = _algorithm(chosen, own_features, n_targets, several_fills)
        algorithms.append(algorithm if question.batch.holds_images else _for_items(algorithm))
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
    has_tokens = not question.batch.is_continuous
    if is_required and has_tokens:
        raise ValueError(_IDS_HAVE_NO_GRADIENT)
    if isinstance(preset, FastPreset) and has_tokens and call.n_samples is None:
        return [preset.for_tokens(each.count) for each in features]
    if isinstance(preset, PaperPreset) or is_forbidden or has_tokens:
        return [preset] * n_examples

    after_trial = replace(preset, fixed_queries=preset.fixed_queries + N_TRIAL_QUERIES)
    with_gradients = _gradient_preset(after_trial, call, n_targets=question.targets.shape[1])
    if is_required:
        trusted_examples(question, several_fills, is_required=True)
        return [with_gradients] * n_examples

    if not (guided.is_affordable(with_gradients) and guided.is_affordable(after_trial)):
        return [preset] * n_examples

    # An example that can be exact needs no trial, whatever its neighbours need.
    presets: list[Preset | GradientPreset] = []
    for is_exact, run in groupby(features, lambda each: exact.can_be_exact(each, preset)):
        rows = slice(len(presets), len(presets) + len(list(run)))
        if is_exact:
            presets += [preset] * (rows.stop - rows.start)
        else:
            verdicts = trusted_examples(question.part(rows), several_fills, is_required=False)
            presets += [with_gradients if is_trusted else after_trial for is_trusted in verdicts]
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
        return Algorithm(preset, job, _papers_estimator(partial(signed_effects, preset=preset)))

    round_size = guided.chain_count(preset) * preset.n_proposals
    if isinstance(preset, FastPreset) and exact.can_be_exact(features, preset):
        sampler = partial(exact.ask_every_mask, features=features)
        job = SamplingJob(sampler, preset.n_samples, round_size)
        return Algorithm(preset, job, partial(exact.shapley_maps, preset=preset), is_exact=True)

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


def _for_items(algorithm: Algorithm) -> Algorithm:
    """Return an algorithm with the same sampler, for columns or tokens."""
    preset = algorithm.preset
    estimator = algorithm.estimator
    if isinstance(preset, PaperPreset):
        estimator = _papers_estimator(partial(itemwise.sparse_effects, constants=preset.sparsity))
    elif isinstance(preset, GradientPreset):
        estimator = partial(itemwise.estimates_from_gradients, preset=preset)
    elif isinstance(preset, FastPreset) and not algorithm.is_exact:
        estimator = partial(itemwise.estimates_from_values, preset=preset)
    return algorithm._replace(estimator=estimator, adjustment=POWER_FOR_ITEMS)


def _papers_estimator(estimate_effects: Callable[[Sequence[Samples]], Tensor]) -> Estimator:
    return one_by_one(partial(paper.weighted_sum, estimate_effects=estimate_effects))
