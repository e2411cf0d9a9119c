"""From one example's chains to its map for one class, fitted and with its diagnostics."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.classifier import BLANK_PASSES, BLANK_TOLERANCE, Classifier
from captum_common.maps import min_max, resize

from . import diagnostics
from .basis import Basis, SegmentBasis, SmoothBasis
from .evidence import Queries, count_folds, gather_queries, jackknife_error
from .fitting import Fitted, fit_gamma
from .layouts import Layout, Segments, ShiftedGrid
from .no_signal import NO_SIGNAL, is_flat
from .regression import signed_effects
from .scorer import Stage
from .settings import Settings, Warn

NONE_WITHIN_EPSILON = (
    "No smaller image keeps the confidence: not one mask came within epsilon, so the map rests on "
    "masks that miss it. Raise epsilon, use a finer grid, or try other baselines."
)


class Summary(NamedTuple):
    """The maps are (1, 1 or C, *size)."""

    mask: Tensor
    signed: Tensor
    standard_error: Tensor
    explained_confidence: float
    unfitted_confidence: float
    gamma: float
    acceptance_rate: float
    effective_sample_size: float
    chain_agreement: float


class Question(NamedTuple):
    example: int
    member: int  # the example's place in the group that was sampled together
    target: int
    column: int  # the target's place among those that the chains recorded
    confidence: float
    baseline_confidence: float


def summarise(
    model: Classifier,
    settings: Settings,
    stages: Sequence[Stage],
    question: Question,
) -> Summary:
    warn = partial(model.notices.add, example=question.example)
    queries = gather_queries(stages, question.member, question.column)
    traces = [stage.trace.of(question.member) for stage in stages]
    acceptance = diagnostics.acceptance_rate(traces)
    sample_size = sum(diagnostics.effective_sample_size(t.visited[t.burn_in :]) for t in traces)

    def at_full_size(maps: Tensor) -> Tensor:
        return resize(maps.to(model.images.device, model.dtype), model.images.shape[2:])

    if abs(question.confidence - question.baseline_confidence) <= BLANK_TOLERANCE:
        warn(BLANK_PASSES)
    if not len(queries[-1].masks) or is_flat(torch.cat([stage.log_odds for stage in queries])):
        warn(NO_SIGNAL)
        zero = torch.zeros_like(model.images[:1, :1], dtype=model.dtype)
        blank = question.baseline_confidence
        return Summary(zero, zero, zero, blank, blank, 1.0, acceptance, sample_size, 0.0)

    basis = _basis(model, question.example, stages[len(stages) // 2].layout, settings.LENGTH_SCALE)
    effects = signed_effects(queries, basis, count_folds(settings.n_chains), settings.NOISE)
    maps = min_max(settings.maps(queries, effects, warn))
    agreement = diagnostics.chain_agreement(maps)
    _warn_if_poor(settings, queries, acceptance, sample_size, agreement, warn)

    soft = min_max(at_full_size(maps[:1]))
    fitted = _fit(model, settings, soft, question)
    signed = at_full_size(effects[:1] / effects[0].abs().max().clamp(min=1e-300))
    return Summary(
        soft**fitted.gamma,
        signed / signed.abs().max().clamp(min=1e-30),
        at_full_size(jackknife_error(maps**fitted.gamma)[None]),
        fitted.confidence,
        fitted.unfitted_confidence,
        fitted.gamma,
        acceptance,
        sample_size,
        agreement,
    )


def _basis(model: Classifier, example: int, cells: Layout, length_scale: float) -> Basis:
    if isinstance(cells, Segments):
        return SegmentBasis(cells)
    grid = cells.grid if isinstance(cells, ShiftedGrid) else cells
    return SmoothBasis(grid, model.images[example] - model.baselines[example], length_scale)


def _fit(model: Classifier, settings: Settings, soft: Tensor, question: Question) -> Fitted:
    return fit_gamma(
        model,
        question.example,
        question.target,
        soft,
        confidence=question.confidence,
        baseline_confidence=question.baseline_confidence,
        budget=1 + settings.fit_queries,
    )


def _warn_if_poor(
    settings: Settings,
    queries: Sequence[Queries],
    acceptance: float,
    sample_size: float,
    agreement: float,
    warn: Warn,
) -> None:
    if all((stage.distance >= getattr(settings, "epsilon", torch.inf)).all() for stage in queries):
        warn(NONE_WITHIN_EPSILON)
    stuck = acceptance < diagnostics.LOWEST_ACCEPTANCE
    if not settings.USES_REJECTED_MASKS and (stuck or sample_size < diagnostics.LOWEST_SAMPLE_SIZE):
        warn(diagnostics.POOR_MIXING)
    if agreement < diagnostics.LOWEST_AGREEMENT:
        warn(diagnostics.DISAGREEMENT)
