"""One call of an MHE explainer, from the clean images to the records."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import as_given
from captum_common.explainer import UNUSED
from captum_common.maps import min_max, over_channels, per_map
from captum_common.question import Question
from captum_common.score.classes import BLANK_PASSES, BLANK_TOLERANCE
from captum_common.score.readings import Reading

from .cells import Grid, Segments
from .estimators import diagnostics
from .estimators.jackknife import FEWEST_MAPS, jackknife_error
from .estimators.regression import EVERYWHERE_ALIKE
from .exact import exact_if_affordable
from .explanation import MHEExplanation
from .fit import blank_passes, fit_gamma
from .presets import Preset
from .samples import Samples, Trace
from .sampling import Run, estimate, sample

Fields = dict[str, Tensor]  # of a record, for some of the examples


class Request(NamedTuple):
    preset: Preset
    cells: Sequence[Grid | Segments]  # for all the examples alike, or for each
    targets: Sequence[Any]  # each in any of Captum's forms
    signed: bool
    keep_samples: bool


def explain(question: Question, request: Request, run: Run) -> list[MHEExplanation]:
    """One record for each of the request's targets, all from the same samples."""
    preset = request.preset
    fields: list[list[Fields]] = [[] for _ in request.targets]
    traces: list[tuple[Trace, ...]] = []
    with question:  # which borrows the model, and warns at the end of whatever was noted
        # The clean images settle the classes, and the confidence that a map has to reproduce.
        clean = question.read_clean(
            request.targets, None if preset.distance is UNUSED else preset.distance
        )
        # The baseline alone, with everything masked.
        blank = question.read_blank()
        # The sampler chooses masks, a round at a time, and is told what the model makes of them.
        presets = [exact_if_affordable(preset, cells) for cells in request.cells]
        samplers = [
            partial(own.sampler, cells=cells, settings=own)
            for own, cells in zip(presets, request.cells, strict=True)
        ]
        # A part is as many examples as go through the rounds together.
        for part, stages in sample(question, clean, samplers, preset.round_size, run, blank):
            own_preset = presets[part.places[0] % len(presets)]
            for column, found in enumerate(fields):
                known = clean.at(part.places, column), blank.at(part.places, column)
                found.append(_maps(part, stages, own_preset, column, *known))
            for example in range(len(part.images)) if request.keep_samples else ():
                traces.append(tuple(stage.trace.of(example).on_host() for stage in stages))
    return [
        _record(question, request, run.method, *found, tuple(traces)) for found in enumerate(fields)
    ]


def _maps(
    part: Question,
    stages: Sequence[Samples],
    preset: Preset,
    column: int,
    clean: Reading,
    blank: Reading,
) -> Fields:
    """From some examples' samples to their maps of one target."""

    def at_full_size(maps: Iterable[Tensor]) -> Tensor:
        cells = stages[-1].cells
        assert isinstance(cells, Grid | Segments)
        full = (cells.at_full_size(m.to(part.images.device, part.dtype)) for m in maps)
        return torch.cat(torch.broadcast_tensors(*full))

    # The estimator gives each example a map from all its samples, and more from parts of them.
    estimates = estimate(part, stages, partial(preset.estimator, settings=preset), column)
    no_signal = torch.tensor([found is None for found in estimates])
    zero = torch.zeros(FEWEST_MAPS, *[1] * (part.images.ndim - 1), device=stages[0].masks.device)
    replicates = [zero if found is None else found.maps for found in estimates]
    is_exact = any(found is not None and found.is_exact for found in estimates)
    if not is_exact:
        replicates = [min_max(maps) for maps in replicates]
    signed = at_full_size(
        zero[:1] if e is None or e.effects is None else e.effects for e in estimates
    )
    soft = at_full_size(maps[:1] for maps in replicates)
    soft = soft if is_exact else min_max(soft)  # S, in [0, 1]
    even = torch.tensor([e is not None and EVERYWHERE_ALIKE in e.doubts for e in estimates])
    soft, no_signal = soft.masked_fill(per_map(even.to(soft.device), soft), 1), no_signal | even

    # The fit looks for a gamma under which baseline + S ** gamma * (image - baseline) keeps the
    # confidence. In a preset without one, it only measures that confidence.
    part.note(BLANK_PASSES, blank_passes(clean, blank, BLANK_TOLERANCE) & ~no_signal)
    budget = 1 + preset.fit_queries
    fitted = fit_gamma(part, soft, clean, blank, budget=budget, column=column, skip=no_signal)
    bent = [maps**gamma for maps, gamma in zip(replicates, fitted.gamma.tolist(), strict=True)]

    checks = diagnostics.of_chains(stages, replicates)
    if is_exact:  # a flat map has no correlation to measure
        checks["chain_agreement"].fill_(1)
    disagree = checks["chain_agreement"] < diagnostics.LOWEST_AGREEMENT
    part.note(diagnostics.DISAGREEMENT, disagree & ~no_signal.to(disagree.device))
    if preset.epsilon is not UNUSED:
        beyond = diagnostics.all_beyond(stages, preset.epsilon)
        if preset.fit is not UNUSED:  # these masks seek half the confidence, so ask the map too
            missed = (fitted.confidence - clean.value).abs() / part.unit[:, column]
            beyond &= missed >= preset.epsilon
        part.note(diagnostics.NONE_WITHIN_EPSILON, ~no_signal & beyond)
    return {
        "mask": soft ** per_map(fitted.gamma, soft).to(soft),
        "signed": signed / per_map(signed.abs().flatten(1).amax(1).clamp(min=1e-30), signed),
        "standard_error": at_full_size(jackknife_error(maps)[None] for maps in bent),
        "confidence": clean.value,
        "baseline_confidence": blank.value,
        "explained_confidence": fitted.confidence,
        "unfitted_confidence": fitted.unfitted_confidence,
        "gamma": fitted.gamma,
        **checks,
    }


def _record(
    question: Question,
    request: Request,
    method: str,
    column: int,
    parts: Sequence[Fields],
    traces: tuple[tuple[Trace, ...], ...],
) -> MHEExplanation:
    images = question.images

    def joined(name: str) -> Tensor:
        values = [part[name].to(images.device, question.dtype) for part in parts]
        return torch.cat([v if v.ndim == 1 else over_channels(v, images[: len(v)]) for v in values])

    fields = {name: joined(name) for name in parts[0]}
    fields["explained_input"] = question.masked(fields["mask"], question.examples).to(images.dtype)
    fields |= {"inputs": images, "area": fields["mask"].flatten(1).mean(1)}
    fields = {name: v if v.ndim == 1 else as_given(v, question.axes) for name, v in fields.items()}
    return MHEExplanation(
        **fields,
        attribution=fields["signed" if request.signed else "mask"],
        target=question.targets[:, column],
        n_queries=torch.tensor(question.n_queries, device=images.device),
        samples=traces if request.keep_samples else None,
        method=method,
        _axes=question.axes,
        _quantity=question.quantity,
        _grid=_own_grid(request),
    )


def _own_grid(request: Request) -> tuple[int, ...] | None:
    """The paper's sum is an upsampling of its cells."""
    cells = request.cells[0]
    return cells.shape if isinstance(cells, Grid) and request.preset.is_paper else None
