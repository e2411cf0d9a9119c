"""One Metropolis-Hastings step for many chains at once. It knows nothing of images.

Tensors lead with (examples, chains). Each example has its own generator, so that its chains do
not depend on which examples run beside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from captum_common.seeding import uniform

Generators = Sequence[torch.Generator]


class State(NamedTuple):
    """Binary masks with what the model made of them, so that no mask is scored twice."""

    masks: Tensor  # (examples, chains, cells), boolean
    distance: Tensor  # (examples, chains), from the clean prediction
    log_odds: Tensor  # (examples, chains, targets)

    def where(self, condition: Tensor, other: "State") -> "State":
        """This state in the chains where `condition` holds, and `other` elsewhere."""
        return State(
            torch.where(condition[..., None], self.masks, other.masks),
            torch.where(condition, self.distance, other.distance),
            torch.where(condition[..., None], self.log_odds, other.log_odds),
        )


class Transition(NamedTuple):
    proposed: State
    fresh: Tensor  # the proposal differed from the state, and so cost a query
    accepted: Tensor


class Proposal(Protocol):
    def draw(self, state: State, generators: Generators) -> Tensor:
        """New masks."""

    def log_ratio(self, state: State, proposed: State) -> Tensor | float:
        """log Q(proposed, state) - log Q(state, proposed), leaving out a prior that cancels."""

    def adapt(self, transition: Transition) -> None:
        """Learn from one step."""


# (masks, which of them to score) -> their state; the entries that were not scored are ignored.
Evaluate = Callable[[Tensor, Tensor], State]


@dataclass(frozen=True)
class Kernel:
    proposal: Proposal
    log_target: Callable[[State], Tensor]
    veto: Callable[[State, State], Tensor] | None = None


def accept(log_ratio: Tensor, uniforms: Tensor) -> Tensor:
    """True with probability min(1, exp(log_ratio)). A ratio of NaN is a rejection."""
    return uniforms.log() < log_ratio


def try_moves(
    state: State, kernel: Kernel, evaluate: Evaluate, generators: Generators
) -> Transition:
    """Propose one move per chain, and decide on it."""
    masks = kernel.proposal.draw(state, generators)
    fresh = (masks != state.masks).any(-1)
    proposed = evaluate(masks, fresh).where(fresh, state)
    log_ratio = kernel.log_target(proposed) - kernel.log_target(state)
    log_ratio = log_ratio + kernel.proposal.log_ratio(state, proposed)
    accepted = fresh & accept(log_ratio, uniform(generators, fresh.shape[1]))
    if kernel.veto is not None:
        accepted &= ~kernel.veto(state, proposed)
    return Transition(proposed, fresh, accepted)


def step(
    state: State, kernel: Kernel, evaluate: Evaluate, generators: Generators, n_proposals: int = 1
) -> tuple[State, Transition]:
    """Advance every chain. Of several proposals, a chain moves to the best that was accepted.

    A chain's proposals lie side by side in the transition. Only with one proposal do the visits
    follow the target exactly.
    """
    copies = State(*(part.repeat_interleave(n_proposals, dim=1) for part in state))
    transition = try_moves(copies, kernel, evaluate, generators)
    merit = kernel.log_target(transition.proposed).masked_fill(~transition.accepted, -torch.inf)
    n_examples, n_chains = state.distance.shape
    best = merit.view(n_examples, n_chains, n_proposals).argmax(-1)
    chosen = torch.arange(n_examples)[:, None], best + n_proposals * torch.arange(n_chains)
    moved = State(*(part[chosen] for part in transition.proposed))
    return moved.where(transition.accepted[chosen], state), transition
