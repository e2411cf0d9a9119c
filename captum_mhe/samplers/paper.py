"""The samplers of the paper's Algorithms 1 to 3. They never change."""

from collections.abc import Callable

import torch
from torch import Tensor

from captum_common.maps import is_constant, min_max, resize

from ..cells import Grid, Segments, coarse_to_fine
from ..samples import Samples
from ..settings import Settings
from .chains import run_stage
from .metropolis import Kernel, Proposal, State, confidence, near_prediction
from .oracle import Oracle
from .proposals import DistanceFlips, FixedFlips, PriorRedraws

PRIOR_RANGE = (0.1, 0.9)


def algorithm_1(
    oracle: Oracle, cells: Grid | Segments, settings: Settings, n_stages: int = 1
) -> list[Samples]:
    """MHE: flip cells, and stay among the masks that keep the prediction."""
    proposal: Proposal = FixedFlips(0.5)
    if settings.proposal == "flip":
        proposal = DistanceFlips(len(oracle.generators), cells.n_cells, settings.beta)
    veto = needless_growth(settings.epsilon) if settings.compact else None
    kernel = Kernel(proposal, near_prediction(settings.epsilon), veto)
    return [run_stage(oracle, cells, kernel, **settings.schedule(n_stages))]


def algorithm_2(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    """MHE-e: flip cells, and visit each mask in proportion to its confidence."""
    proposal = FixedFlips(settings.beta if settings.proposal == "flip" else 0.5)
    return [run_stage(oracle, cells, Kernel(proposal, confidence), **settings.schedule())]


def algorithm_3(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    """MHE-pro: each stage's map is the prior of the next, on a finer grid."""
    first, *later = coarse_to_fine(cells, settings.n_stages, coarsest=5 / 11)  # 5, 7, 9, 11
    stages = algorithm_1(oracle, first, settings, settings.n_stages)
    prior = torch.full((len(oracle.generators), first.n_cells), 0.5, dtype=torch.float64)
    for coarse, fine in zip([first, *later], later, strict=False):
        prior = next_prior(stages[-1], prior, coarse, fine)
        kernel = Kernel(PriorRedraws(prior), near_prediction(settings.epsilon))
        stages.append(run_stage(oracle, fine, kernel, **settings.schedule(settings.n_stages)))
    return stages


def needless_growth(epsilon: float) -> Callable[[State, State], Tensor]:
    """The compactness rule: between two masks that both fit well, never move to the larger."""

    def veto(state: State, proposed: State) -> Tensor:
        both_fit = torch.maximum(state.distance, proposed.distance) < epsilon / 10
        return both_fit & (proposed.masks.sum(-1) > state.masks.sum(-1))

    return veto


def next_prior(
    stage: Samples, prior: Tensor, coarse: Grid | Segments, fine: Grid | Segments
) -> Tensor:
    """The stage's mean recorded mask on the finer grid; its own prior if that says nothing."""

    def refine(values: Tensor) -> Tensor:
        if isinstance(coarse, Grid) and isinstance(fine, Grid):
            return resize(values.view(-1, 1, *coarse.shape), fine.shape).flatten(1)
        return values

    counts = (stage.trace.masks & stage.trace.recorded[..., None]).sum((1, 2)).double()
    learnt = min_max(refine(counts)).clamp(*PRIOR_RANGE)
    return torch.where(is_constant(counts)[:, None], refine(prior), learnt)
