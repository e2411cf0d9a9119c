"""The samplers of the fast presets: chains that seek the edge of the model's decision."""

import math

from torch import Tensor

from ..cells import Grid, Segments, ShiftedGrid, coarse_to_fine
from ..samples import Samples
from ..settings import Settings
from . import metropolis
from .chains import run_stage
from .metropolis import Kernel, Transition
from .oracle import Oracle
from .proposals import AdaptiveRedraws

_ACCEPTANCE = 0.3


def high_confidence(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    half = oracle.clean.log_value - math.log(2)

    def keeps_half_the_confidence(transition: Transition) -> Tensor:
        return metropolis.confidence(transition.proposed) > half

    proposal = AdaptiveRedraws(len(half), keeps_half_the_confidence, share=0.5)
    return _run(oracle, [cells], Kernel(proposal, metropolis.confidence), settings)


def near_prediction(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    return _run(oracle, [cells], _kernel(oracle, settings), settings)


def in_stages(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    """Each stage starts from the density that the last one learnt."""
    grids = coarse_to_fine(cells, settings.n_stages, coarsest=0.7)  # 7, 8, 10
    return _run(oracle, grids, _kernel(oracle, settings), settings)


def _kernel(oracle: Oracle, settings: Settings) -> Kernel:
    def passed(transition: Transition) -> Tensor:
        return transition.accepted | ~transition.fresh  # staying put is no failure

    proposal = AdaptiveRedraws(len(oracle.generators), passed, _ACCEPTANCE)
    return Kernel(proposal, metropolis.near_prediction(settings.epsilon))


def _run(
    oracle: Oracle, stages: list[Grid | Segments], kernel: Kernel, settings: Settings
) -> list[Samples]:
    shifted = [ShiftedGrid(c, settings.n_chains) if isinstance(c, Grid) else c for c in stages]
    schedule = settings.schedule(len(stages))
    return [run_stage(oracle, cells, kernel, keep_adapting=True, **schedule) for cells in shifted]
