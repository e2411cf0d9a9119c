"""The fast presets' sampler: chains of smooth random masks, guided by the map so far.

A chain's state is a field of noise. Its mask keeps the places where noise plus guide is highest.
Half of the chains add the guide, and learn what suffices; the others subtract it, and learn what is
needed. After each round the guide is estimated again, and the share that a mask keeps moves to
where the model is about to change its mind, since a query tells most there.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.score.readings import Reading, joined

from ..cells import Grid, Segments
from ..lattice import lattice_of, smooth_noise
from ..samples import Samples, Trace
from ..settings import Settings
from .guide import Guide
from .metropolis import Kernel, State, confidence, step
from .oracle import Oracle
from .proposals import CrankNicolson

LogTarget = Callable[[State], Tensor]
_FEWEST_PER_SLOT = 5


class _Step(NamedTuple):
    masks: Tensor
    reading: Reading
    accepted: Tensor
    visited: Tensor
    groups: Tensor


def high_confidence(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    """MHE-e: a chain moves to a mask in proportion to its confidence."""
    return _sample(oracle, cells, settings, confidence)


def near_prediction(oracle: Oracle, cells: Grid | Segments, settings: Settings) -> list[Samples]:
    """MHE: a mask that moves the prediction by a further epsilon is e times less likely."""
    return _sample(oracle, cells, settings, lambda state: -state.distance / settings.epsilon)


def _sample(
    oracle: Oracle, cells: Grid | Segments, settings: Settings, log_target: LogTarget
) -> list[Samples]:
    lattice, stages = lattice_of(cells), []
    for _, own in groupby(_steps(oracle, lattice, settings, log_target), lambda pair: pair[0]):
        masks, readings, accepted, visited, groups = zip(*(one for _, one in own), strict=True)
        reading = readings[0].map(lambda *parts: torch.stack(parts, 1), *readings[1:])
        moved = torch.stack(accepted, 1)
        every = torch.ones_like(moved)
        trace = Trace(torch.stack(masks, 1), reading, every, moved, torch.stack(visited, 1), 0)
        stages.append(Samples.of_trace(lattice, trace, torch.cat(groups)))
    return stages


def _steps(
    oracle: Oracle, lattice: Grid | Segments, settings: Settings, log_target: LogTarget
) -> Iterator[tuple[int, _Step]]:
    """Each step of the chains, with its stage. By default, a round is one step."""
    n_chains, rounds = settings.rounds()
    proposal, guide = CrankNicolson(settings.carry), Guide(oracle, lattice, settings)
    shape = len(oracle.generators), n_chains, lattice.n_cells
    full = torch.ones(shape, dtype=torch.bool, device=oracle.device)
    clean = oracle.clean.map(lambda part: part[:, None].expand(-1, n_chains, -1))
    state, visited = State(proposal.noise(shape, oracle.generators), clean), full
    # Only differences within a slot's masks count, so many targets take turns, a few each round.
    n_steps, n_served = 0, min(guide.n_slots, 2 * max(n_chains // (2 * _FEWEST_PER_SLOT), 1))
    for index, (stage, length, steps) in enumerate(rounds):
        asked: list[_Step] = []
        for _ in range(steps):
            turn = (n_steps * n_chains + torch.arange(n_chains)) % n_served
            slots = (index * n_served + turn) % guide.n_slots
            slots, n_steps = slots.repeat_interleave(settings.n_proposals), n_steps + 1
            masks = full[:, :1].repeat(1, len(slots), 1)

            def evaluate(white: Tensor, _: Tensor) -> Reading:
                noise = smooth_noise(white.to(oracle.device), lattice, length)  # noqa: B023
                masks[:] = guide.cut(noise, slots)  # noqa: B023
                return oracle.ask(lattice, masks)  # noqa: B023

            kernel = Kernel(proposal, log_target)
            state, move = step(state, kernel, evaluate, oracle.generators, settings.n_proposals)
            visited = move.after(masks, visited)
            groups = index * guide.n_slots + slots
            asked.append(_Step(masks, move.proposed.reading, move.accepted, visited, groups))
            yield stage, asked[-1]
        if index + 1 < len(rounds):
            guide.learn(
                torch.cat([one.masks for one in asked], 1),
                joined([one.reading for one in asked], 1),
                torch.cat([one.groups for one in asked]),
                progress=index / max(len(rounds) - 2, 1),
            )
