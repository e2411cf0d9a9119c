"""This module runs one call of an MHE explainer, from the clean inputs to the records.

It samples masks, and estimates a map from them. Then it *fits* the map, which means raising it to
the power gamma under which the model keeps its confidence. Last, it works out how far the map can
be trusted.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Target, Tensors
from captum_common.batch import Batch
from captum_common.features import Features
from captum_common.items import scaled_to_peak
from captum_common.maps import min_max, per_map
from captum_common.packing import PackedBatch, Segment
from captum_common.question import Question
from captum_common.score.classes import BASELINE_SUFFICES, BLANK_TOLERANCE
from captum_common.score.readings import Reading

from . import diagnostics
from .algorithms import Algorithm, choose_algorithms
from .black_box import estimate_part, sample_parts
from .explanation import MHEExplanation
from .fit import fit_gamma, is_blank_as_confident
from .metropolis import Trace
from .presets import GuidedPreset, MHECall, PaperPreset, Preset
from .samples import Estimate, Samples
from .tone import EVERYWHERE_ALIKE


class Request(NamedTuple):
    """A request is a call whose options have been checked and resolved.

    Attributes:
        method: The explainer's name.
        call: The user's arguments.
        preset: The numbers of the algorithm.
        features: What can be hidden: one set for all the examples, or one for each.
        targets: The targets to explain, each in any of Captum's forms.
        keep_samples: Whether the records should hold every mask.
    """

    method: str
    call: MHECall
    preset: Preset
    features: Sequence[Features]
    targets: Sequence[Target]
    keep_samples: bool = False


class _Maps(NamedTuple):
    """These are the maps of some examples, before the fit.

    Attributes:
        unfitted: The maps at full size, as the algorithm's `Adjustment` takes them.
        effects: The evidence for and against, at full size.
        effect_error: Its standard error.
        replicates: For each example, a stack of small versions of its map. The first is made from
            all the samples, and the others from parts of them, to show how much it varies.
        no_signal: For each example, whether its mask is flat and so says nothing.
    """

    unfitted: Tensor
    effects: Tensor
    effect_error: Tensor
    replicates: list[Tensor]
    no_signal: Tensor


class _PartResult(NamedTuple):
    """This holds a record's fields for some examples and one target. See `MHEExplanation`."""

    mask: Tensor
    effects: Tensor
    effect_error: Tensor
    area: Tensor
    standard_error: Tensor
    confidence: Tensor
    baseline_confidence: Tensor
    explained_confidence: Tensor
    unfitted_confidence: Tensor
    gamma: Tensor
    acceptance_rate: Tensor
    effective_sample_size: Tensor
    chain_agreement: Tensor
    used_gradients: Tensor


class _Sampled(NamedTuple):
    """This holds what sampling has found for some examples and one target, before any fit.

    Attributes:
        part: The question about these examples.
        column: The target's place among the request's.
        algorithm: How they were sampled.
        stages: The samples.
        maps: The maps that were estimated from them.
        clean: The target's reading for the clean inputs.
        blank: Its reading for the baselines.
    """

    part: Question
    column: int
    algorithm: Algorithm
    stages: Sequence[Samples]
    maps: _Maps
    clean: Reading
    blank: Reading

    @property
    def features(self) -> Features:
        return self.stages[-1].features


def explain(question: Question, request: Request) -> list[MHEExplanation]:
    """Return one record for each of the request's targets, all from the same samples."""
    results_by_target: list[list[_PartResult]] = [[] for _ in request.targets]
    traces: list[tuple[Trace, ...]] = []
    # Someone who asks for the signed effects of columns or tokens is not looking at the mask.
    warns_of_masks = question.batch.holds_images or not request.call.signed
    with question:
        for sampled in _sample_and_estimate(question, request):
            results_by_target[sampled.column].append(_fit_and_diagnose(sampled, warns_of_masks))
            if request.keep_samples and sampled.column == 0:
                stage_traces = [stage.trace for stage in sampled.stages]
                for example in range(len(sampled.part.batch)):
                    traces.append(tuple(each.select(example).on_host() for each in stage_traces))
    return [
        _record(question, request, column, results, tuple(traces))
        for column, results in enumerate(results_by_target)
    ]


def effects_alone(question: Question, request: Request) -> list[Tensor]:
    """Return each target's effects as full maps, with no queries spent on fitting a mask."""
    effects_by_target: list[list[Tensor]] = [[] for _ in request.targets]
    with question:
        for sampled in _sample_and_estimate(question, request):
            _agreement(sampled)
            effects_by_target[sampled.column].append(sampled.maps.effects)
    return [torch.cat(effects) for effects in effects_by_target]


def signed_maps(effects: Tensor, features: Features, batch: Batch) -> Tensors:
    """Return full maps of effects in the shape of the inputs, scaled to [-1, 1]."""
    return features.contributions(scaled_to_peak(effects.flatten(1)).view_as(effects), batch)


def _sample_and_estimate(question: Question, request: Request) -> Iterator[_Sampled]:
    """Sample the batch a few examples at a time, and yield their maps for each target in turn."""
    is_paper = isinstance(request.preset, PaperPreset)
    # The clean inputs settle the classes, and the confidence that a map has to reproduce.
    clean = question.read_clean(request.targets, request.preset.distance)
    blank = question.read_blank()
    algorithms = choose_algorithms(question, request.call, request.preset, request.features)
    jobs = [algorithm.job for algorithm in algorithms]
    for part, stages in sample_parts(question, request.call, request.method, jobs, clean, blank):
        positions = part.runner.positions
        algorithm = algorithms[positions.start]
        if not part.batch.holds_images:
            # The effects of columns and tokens have a unit, so their sizes must mean something.
            for stage in stages:
                part.refuse_certainty(stage.reading)
        for column in range(len(request.targets)):
            estimates = estimate_part(part, stages, algorithm.estimator, column)
            maps = _assemble_maps(estimates, stages[-1], part, column, is_paper)
            target_clean = clean.at(positions, column)
            target_blank = blank.at(positions, column)
            yield _Sampled(part, column, algorithm, stages, maps, target_clean, target_blank)


def _assemble_maps(
    estimates: Sequence[Estimate | None],
    stage: Samples,
    part: Question,
    column: int,
    is_paper: bool,
) -> _Maps:
    """Bring the examples' estimates to full size. None gives a map of zeros."""
    batch = part.batch
    one_pixel_shape = [1] * (batch.inputs.ndim - 1)
    zeros = torch.zeros(diagnostics.FEWEST_REPLICATES, *one_pixel_shape, device=stage.masks.device)
    complete = [Estimate(zeros) if estimate is None else estimate for estimate in estimates]

    units = part.effect_unit[:, column].tolist()
    effect_replicates = [
        zeros if estimate.effects is None else unit * estimate.effects
        for estimate, unit in zip(complete, units, strict=True)
    ]
    effects = _full_maps([maps[:1] for maps in effect_replicates], stage.features, batch)
    errors = [diagnostics.jackknife_error(maps)[None] for maps in effect_replicates]
    effect_error = _full_maps(errors, stage.features, batch)

    # The paper's sum has any range, and is scaled to [0, 1]. The other maps come on their scale.
    replicates = [min_max(each.maps) if is_paper else each.maps for each in complete]
    unfitted = _full_maps([maps[:1] for maps in replicates], stage.features, batch)
    if is_paper:
        # Interpolation lowers the peaks a little, so the maps are stretched once more.
        unfitted = min_max(unfitted)
    # If every place matters equally, the mask keeps the whole input, and so points at nothing.
    all_matters = torch.tensor([EVERYWHERE_ALIKE in estimate.doubts for estimate in complete])
    unfitted = unfitted.masked_fill(per_map(all_matters.to(unfitted.device), unfitted), 1)

    nothing_matters = torch.tensor([estimate is None for estimate in estimates])
    return _Maps(unfitted, effects, effect_error, replicates, nothing_matters | all_matters)


def _full_maps(compact_maps: Sequence[Tensor], features: Features, batch: Batch) -> Tensor:
    """Join one compact map per example into a tensor of full maps, beside the inputs."""
    full_maps = [features.full_maps(maps.to(batch.device, batch.dtype)) for maps in compact_maps]
    return torch.cat(torch.broadcast_tensors(*full_maps))


def _agreement(sampled: _Sampled) -> Tensor:
    """Return how well the maps from two halves of the samples agree, and note if they do not."""
    maps = sampled.maps
    agreements = []
    for replicates in maps.replicates:
        masks = sampled.algorithm.adjustment.masks(replicates, torch.ones(len(replicates)))
        agreements.append(diagnostics.chain_agreement(masks))
    agreement = torch.stack(agreements)
    if sampled.algorithm.is_exact:
        # An exact map has no sampling error, even if it is flat and so has no correlation.
        agreement.fill_(1)
    disagrees = agreement < diagnostics.LOWEST_AGREEMENT
    sampled.part.note(diagnostics.DISAGREEMENT, disagrees & ~maps.no_signal.to(disagrees.device))
    return agreement


def _fit_and_diagnose(sampled: _Sampled, warns_of_masks: bool) -> _PartResult:
    """Fit the masks to the confidence of the target, and note what is doubtful.

    Even a preset without a fit spends one query here, to measure the explained confidence.
    """
    part, column, algorithm, stages, maps, clean, blank = sampled
    if not warns_of_masks:
        part = part.without_notes()
    preset = algorithm.preset
    adjustment = algorithm.adjustment
    has_signal = ~maps.no_signal
    part.note(BASELINE_SUFFICES, is_blank_as_confident(clean, blank, BLANK_TOLERANCE) & has_signal)
    fit = fit_gamma(
        part,
        maps.unfitted,
        clean,
        blank,
        budget=1 + preset.fit_queries,
        adjustment=adjustment,
        column=column,
        skip=maps.no_signal,
    )
    errors = []
    for replicates, gamma in zip(maps.replicates, fit.gamma, strict=True):
        gammas = gamma.expand(len(replicates))
        errors.append(diagnostics.jackknife_error(adjustment.masks(replicates, gammas))[None])
    agreement = _agreement(sampled)

    traces = [stage.trace for stage in stages]
    if preset.epsilon is not None:
        misses = diagnostics.all_beyond(traces, preset.epsilon)
        if isinstance(preset, GuidedPreset):
            # Guided masks aim at half the confidence, so all of them may be further than epsilon
            # from it. That is only a fault if the finished map is that far off too.
            shortfall = (fit.confidence - clean.value).abs() / part.unit[:, column]
            misses &= shortfall >= preset.epsilon
        part.note(diagnostics.NONE_WITHIN_EPSILON, misses & has_signal)

    masks = adjustment.masks(maps.unfitted, fit.gamma)
    return _PartResult(
        mask=masks,
        effects=maps.effects,
        effect_error=maps.effect_error,
        area=sampled.features.areas(masks),
        standard_error=_full_maps(errors, sampled.features, part.batch),
        confidence=clean.value,
        baseline_confidence=blank.value,
        explained_confidence=fit.confidence,
        unfitted_confidence=fit.unfitted_confidence,
        gamma=fit.gamma,
        acceptance_rate=diagnostics.acceptance_rate(traces),
        effective_sample_size=diagnostics.total_sample_size(traces),
        chain_agreement=agreement,
        used_gradients=torch.full_like(has_signal, algorithm.uses_gradients),
    )


def _record(
    question: Question,
    request: Request,
    column: int,
    parts: Sequence[_PartResult],
    traces: tuple[tuple[Trace, ...], ...],
) -> MHEExplanation:
    """Join the parts' results for one target into the record that the user gets."""
    batch = question.batch
    features = request.features[0]
    joined_fields = [
        torch.cat([tensor.to(batch.device, batch.dtype) for tensor in field_of_each_part])
        for field_of_each_part in zip(*parts, strict=True)
    ]
    result = _PartResult(*joined_fields)
    mask = features.attribution(result.mask, batch)
    signed = signed_maps(result.effects, features, batch)
    # An image's effects are smoothed and damped, which leaves them without a unit.
    effects = None
    effect_error = None
    segments: tuple[Segment, ...] = ()
    if isinstance(batch, PackedBatch):
        effects = features.contributions(result.effects, batch)
        effect_error = features.contributions(result.effect_error, batch)
        segments = batch.segments

    # The paper's map is an enlargement of its cells, so it can be stored at their resolution.
    cell_shape = None
    if isinstance(request.preset, PaperPreset) and features.coordinates is not None:
        cell_shape = tuple(axis.n_points for axis in features.coordinates)
    return MHEExplanation(
        attribution=signed if request.call.signed else mask,
        mask=mask,
        signed=signed,
        standard_error=features.attribution(result.standard_error, batch),
        effects=effects,
        effect_error=effect_error,
        explained_input=batch.as_inputs(batch.blend(result.mask)),
        target=question.targets[:, column],
        confidence=result.confidence,
        explained_confidence=result.explained_confidence,
        unfitted_confidence=result.unfitted_confidence,
        baseline_confidence=result.baseline_confidence,
        gamma=result.gamma,
        area=result.area,
        n_queries=torch.tensor(question.runner.n_queries, device=batch.device),
        acceptance_rate=result.acceptance_rate,
        effective_sample_size=result.effective_sample_size,
        chain_agreement=result.chain_agreement,
        used_gradients=result.used_gradients.bool(),
        samples=traces if request.keep_samples else None,
        method=request.method,
        inputs=batch.as_inputs(batch.inputs),
        _segments=segments,
        _axes=batch.axes,
        _quantity=question.quantity,
        _grid=cell_shape,
    )
