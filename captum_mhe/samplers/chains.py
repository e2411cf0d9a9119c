"""Running chains for a number of steps."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..cells import Grid, Segments
from ..samples import Samples, Trace
from .metropolis import Evaluate, Generators, Kernel, State, step
from .oracle import Oracle


def run_stage(
    oracle: Oracle,
    cells: Grid | Segments,
    kernel: Kernel,
    *,
    n_chains: int,
    n_proposals: int,
    **schedule: Any,
) -> Samples:
    """Run chains from the full mask, which is the clean image and so needs no query."""
    full = torch.ones(len(oracle.generators), n_chains, cells.n_cells, dtype=torch.bool)
    start = State(full, oracle.clean.map(lambda part: part[:, None].expand(-1, n_chains, -1)))
    ask = partial(oracle.ask, cells)
    trace = run_chains(start, kernel, ask, oracle.generators, n_proposals=n_proposals, **schedule)
    return Samples.of_trace(cells, trace)


def run_chains(
    state: State,
    kernel: Kernel,
    evaluate: Evaluate,
    generators: Generators,
    *,
    n_steps: int,
    burn_in: int,
    n_proposals: int = 1,
) -> Trace:
    """Take `n_steps` steps. The proposal adapts during burn-in."""
    columns: list[Tensor] = []
    for index in range(n_steps):
        state, transition = step(state, kernel, evaluate, generators, n_proposals)
        if index < burn_in:
            kernel.proposal.adapt(transition)
        masks, reading = transition.proposed
        row = (masks, transition.fresh, transition.accepted, state.masks, *reading)
        # Allocated once: small tensors kept between a model's large ones would fragment the heap.
        columns = columns or [part.new_empty(len(part), n_steps, *part.shape[1:]) for part in row]
        for column, part in zip(columns, row, strict=True):
            column[:, index] = part
    masks, fresh, accepted, visited, *read = columns
    return Trace(masks, type(reading)(*read), fresh, accepted, visited, burn_in)
