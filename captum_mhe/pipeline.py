"""This module runs one call of an MHE explainer, from the clean inputs to the records.

It samples masks, and estimates a map from them. Then it *fits* the map, which means raising it to
the power gamma under which the model keeps its confidence. Last, it works out how far the map can
be trusted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Target
from captum_common.batch import Batch
from captum_common.features import Features
from captum_common.maps import min_max, per_map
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
    keep_samples: bool


class _Maps(NamedTuple):
    """These are the maps of some examples, before the fit.

    Attributes:
        unfitted: The maps at full size, as the algorithm's `Adjustment` takes them.
        signed: The evidence for and against, at full size and in [-1, 1].
        replicates: For each example, a stack of small versions of its map. The first is made from
            all the samples, and the others from parts of them, to show how much it varies.
        no_signal: For each example, whether its mask is flat and so says nothing.
        is_exact: Whether every mask was asked about.
    """

    unfitted: Tensor
    signed: Tensor
    replicates: list[Tensor]
    no_signal: Tensor
    is_exact: bool


class _PartResult(NamedTuple):
    """This holds a record's fields for some examples and one target. See `MHEExplanation`."""

    mask: Tensor
    signed: Tensor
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


def explain(question: Question, request: Request) -> list[MHEExplanation]:
    """Return one record for each of the request's targets, all from the same samples."""
    is_paper = isinstance(request.preset, PaperPreset)
    results_by_target: list[list[_PartResult]] = [[] for _ in request.targets]
    traces: list[tuple[Trace, ...]] = []

    with question:
        # The clean inputs settle the classes, and the confidence that a map has to reproduce.
        clean = question.read_clean(request.targets, request.preset.distance)
        blank = question.read_blank()
        algorithms = choose_algorithms(question, request.call, request.preset, request.features)
        jobs = [algorithm.job for algorithm in algorithms]
        parts = sample_parts(question, request.call, request.method, jobs, clean, blank)
        for part, stages in parts:
            positions = part.runner.positions
            algorithm = algorithms[positions.start]
            for column, results in enumerate(results_by_target):
                estimates = estimate_part(part, stages, algorithm.estimator, column)
                maps = _assemble_maps(estimates, stages[-1], part.batch, is_paper)
                target_clean = clean.at(positions, column)
                target_blank = blank.at(positions, column)
                results.append(
                    _fit_and_diagnose(
                        part, algorithm, stages, maps, target_clean, target_blank, column
                    )
                )
            if request.keep_samples:
                for example in range(len(positions)):
                    traces.append(tuple(stage.trace.select(example).on_host() for stage in stages))

    return [
        _record(question, request, column, results, tuple(traces))
        for column, results in enumerate(results_by_target)
    ]


def _assemble_maps(
    estimates: Sequence[Estimate | None], stage: Samples, batch: Batch, is_paper: bool
) -> _Maps:
    """Bring the examples' estimates to full size. None gives a map of zeros."""
    one_pixel_shape = [1] * (batch.inputs.ndim - 1)
    zeros = torch.zeros(diagnostics.FEWEST_REPLICATES, *one_pixel_shape, device=stage.masks.device)
    complete = [Estimate(zeros) if estimate is None else estimate for estimate in estimates]
    is_exact = any(estimate.is_exact for estimate in complete)

    no_effects = zeros[:1]
    effects = [
        no_effects if estimate.effects is None else estimate.effects for estimate in complete
    ]
    signed = _full_maps(effects, stage.features, batch)
    largest_effect = signed.abs().flatten(1).amax(1).clamp(min=1e-30)
    signed = signed / per_map(largest_effect, signed)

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
    return _Maps(unfitted, signed, replicates, nothing_matters | all_matters, is_exact)


def _full_maps(compact_maps: Sequence[Tensor], features: Features, batch: Batch) -> Tensor:
    """Join one compact map per example into a tensor of full maps, beside the inputs."""
    full_maps = [features.full_maps(maps.to(batch.device, batch.dtype)) for maps in compact_maps]
    return torch.cat(torch.broadcast_tensors(*full_maps))


def _fit_and_diagnose(
    part: Question,
    algorithm: Algorithm,
    stages: Sequence[Samples],
    maps: _Maps,
    clean: Reading,
    blank: Reading,
    column: int,
) -> _PartResult:
    """Fit the masks to the confidence of the target in this column, and note what is doubtful.

    Even a preset without a fit spends one query here, to measure the explained confidence.
    """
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
    agreements = []
    for replicates, gamma in zip(maps.replicates, fit.gamma, strict=True):
        gammas = gamma.expand(len(replicates))
        errors.append(diagnostics.jackknife_error(adjustment.masks(replicates, gammas))[None])
        unfitted_masks = adjustment.masks(replicates, torch.ones_like(gammas))
        agreements.append(diagnostics.chain_agreement(unfitted_masks))

    agreement = torch.stack(agreements)
    if maps.is_exact:
        # Agreement compares the maps from two halves of the samples. An exact map has no sampling
        # error, even where it is flat and the correlation is undefined.
        agreement.fill_(1)
    disagrees = agreement < diagnostics.LOWEST_AGREEMENT
    part.note(diagnostics.DISAGREEMENT, disagrees & has_signal.to(disagrees.device))

    traces = [stage.trace for stage in stages]
    if preset.epsilon is not None:
        misses = diagnostics.all_beyond(traces, preset.epsilon)
        if isinstance(preset, GuidedPreset):
            # Guided masks aim at half the confidence, so all of them may be further than epsilon
            # from it. That is only a fault if the finished map is that far off too.
            shortfall = (fit.confidence - clean.value).abs() / part.unit[:, column]
            misses &= shortfall >= preset.epsilon
        part.note(diagnostics.NONE_WITHIN_EPSILON, misses & has_signal)

    return _PartResult(
        mask=adjustment.masks(maps.unfitted, fit.gamma),
        signed=maps.signed,
        standard_error=_full_maps(errors, stages[-1].features, part.batch),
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
    signed = features.attribution(result.signed, batch)
    explained_input = batch.blend(result.mask).to(batch.inputs.dtype)

    # The paper's map is an enlargement of its cells, so it can be stored at their resolution.
    cell_shape = None
    if isinstance(request.preset, PaperPreset) and features.coordinates is not None:
        cell_shape = tuple(axis.n_points for axis in features.coordinates)
    return MHEExplanation(
        attribution=signed if request.call.signed else mask,
        mask=mask,
        signed=signed,
        standard_error=features.attribution(result.standard_error, batch),
        explained_input=batch.in_users_layout(explained_input),
        target=question.targets[:, column],
        confidence=result.confidence,
        explained_confidence=result.explained_confidence,
        unfitted_confidence=result.unfitted_confidence,
        baseline_confidence=result.baseline_confidence,
        gamma=result.gamma,
        area=result.mask.flatten(1).mean(1),
        n_queries=torch.tensor(question.runner.n_queries, device=batch.device),
        acceptance_rate=result.acceptance_rate,
        effective_sample_size=result.effective_sample_size,
        chain_agreement=result.chain_agreement,
        used_gradients=result.used_gradients.bool(),
        samples=traces if request.keep_samples else None,
        method=request.method,
        inputs=batch.in_users_layout(batch.inputs),
        _axes=batch.axes,
        _quantity=question.quantity,
        _grid=cell_shape,
    )
