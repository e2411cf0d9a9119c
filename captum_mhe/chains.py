"""Running chains for a number of steps, and the record of what they did."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .metropolis import Evaluate, Generators, Kernel, State, step


@dataclass(frozen=True)
class Trace:
    """Every step of a run. Tensors lead with (examples, steps), or (steps,) for one example."""

    masks: Tensor  # (..., proposals, cells); the proposals of a chain lie side by side
    distance: Tensor  # (..., proposals)
    log_odds: Tensor  # (..., proposals, targets)
    fresh: Tensor  # (..., proposals)
    accepted: Tensor  # (..., proposals)
    visited: Tensor  # (..., chains, cells): the state after the step
    burn_in: int

    @property
    def recorded(self) -> Tensor:
        """Which proposals were accepted after burn-in."""
        return self.accepted & (torch.arange(self.accepted.shape[-2]) >= self.burn_in)[:, None]

    @property
    def chains(self) -> Tensor:
        """Which chain made each proposal."""
        n_proposals, n_chains = self.fresh.shape[-1], self.visited.shape[-2]
        return (torch.arange(n_proposals) * n_chains // n_proposals).expand(self.fresh.shape)

    def of(self, example: int) -> "Trace":
        tensors = {k: v[example] for k, v in vars(self).items() if isinstance(v, Tensor)}
        return Trace(**tensors, burn_in=self.burn_in)


def run_chains(
    state: State,
    kernel: Kernel,
    evaluate: Evaluate,
    generators: Generators,
    *,
    n_steps: int,
    burn_in: int,
    n_proposals: int = 1,
    keep_adapting: bool = False,
) -> Trace:
    """Take `n_steps` steps. The proposal adapts during burn-in, or throughout."""
    columns: list[Tensor] = []
    for index in range(n_steps):
        state, transition = step(state, kernel, evaluate, generators, n_proposals)
        if keep_adapting or index < burn_in:
            kernel.proposal.adapt(transition)
        row = (*transition.proposed, transition.fresh, transition.accepted, state.masks)
        # Allocated once: small tensors kept between a model's large ones would fragment the heap.
        columns = columns or [part.new_empty(len(part), n_steps, *part.shape[1:]) for part in row]
        for column, part in zip(columns, row, strict=True):
            column[:, index] = part
    masks, distance, log_odds, fresh, accepted, visited = columns
    return Trace(masks, distance, log_odds, fresh, accepted, visited, burn_in)
