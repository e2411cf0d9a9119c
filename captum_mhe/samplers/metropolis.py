"""One Metropolis-Hastings step for many chains at once. It knows nothing of images.

Tensors lead with (examples, chains). Each example has its own generator, so that its chains do
not depend on which examples run beside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from captum_common.score.readings import Reading
from captum_common.seeding import uniform

Generators = Sequence[torch.Generator]


class State(NamedTuple):
    """Masks with what the model made of them, so that no mask is scored twice."""

    masks: Tensor  # (examples, chains, cells): boolean, or the noise that masks are cut from
    reading: Reading  # (examples, chains, targets)

    @property
    def distance(self) -> Tensor:
        return self.reading.distance[..., 0]

    def at(self, *index: Tensor | slice) -> "State":
        return State(self.masks[index], self.reading.at(*index))

    def where(self, condition: Tensor, other: "State") -> "State":
        """This state in the chains where `condition` holds, and `other` elsewhere."""

        def choose(own: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(condition[..., None], own, theirs)

        return State(choose(self.masks, other.masks), self.reading.map(choose, other.reading))


class Transition(NamedTuple):
    proposed: State
    fresh: Tensor  # the proposal differed from the state, and so cost a query
    accepted: Tensor
    best: Tensor | None = None  # (examples, chains): the proposal that each chain looked to

    def after(self, proposed: Tensor, before: Tensor) -> Tensor:
        """Each chain's own value of something that every proposal has, once it has moved."""
        assert self.best is not None, "a whole step was taken"
        chosen = torch.arange(len(before))[:, None], self.best
        moved = self.accepted[chosen][..., None].to(before.device)
        return torch.where(moved, proposed[chosen], before)


class Proposal(Protocol):
    def draw(self, state: State, generators: Generators) -> Tensor:
        """New masks."""

    def log_ratio(self, state: State, proposed: State) -> Tensor | float:
        """log Q(proposed, state) - log Q(state, proposed), leaving out a prior that cancels."""

    def adapt(self, transition: Transition) -> None:
        """Learn from one step."""


# (masks, which of them to score) -> their readings; those that were not scored are ignored.
Evaluate = Callable[[Tensor, Tensor], Reading]


@dataclass(frozen=True)
class Kernel:
    proposal: Proposal
    log_target: Callable[[State], Tensor]
    veto: Callable[[State, State], Tensor] | None = None


def near_prediction(epsilon: float) -> Callable[[State], Tensor]:
    """MHE's target: exp(-dis) on the masks within epsilon."""
    return lambda state: torch.where(state.distance < epsilon, -state.distance, -torch.inf)


def confidence(state: State) -> Tensor:
    """MHE-e's target: the confidence of the class."""
    return state.reading.merit[..., 0]


def accept(log_ratio: Tensor, uniforms: Tensor) -> Tensor:
    """True with probability min(1, exp(log_ratio)). A ratio of NaN is a rejection."""
    return uniforms.log() < log_ratio


def try_moves(
    state: State, kernel: Kernel, evaluate: Evaluate, generators: Generators
) -> Transition:
    """Propose one move per chain, and decide on it."""
    masks = kernel.proposal.draw(state, generators)
    fresh = (masks != state.masks).any(-1)
    proposed = State(masks, evaluate(masks, fresh)).where(fresh, state)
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
    n_examples, n_chains = state.distance.shape
    copies = state.at(slice(None), torch.arange(n_chains).repeat_interleave(n_proposals))
    transition = try_moves(copies, kernel, evaluate, generators)
    merit = kernel.log_target(transition.proposed).masked_fill(~transition.accepted, -torch.inf)
    best = merit.view(n_examples, n_chains, n_proposals).argmax(-1)
    transition = transition._replace(best=best + n_proposals * torch.arange(n_chains))
    masks, reading = transition.proposed
    reading = reading.map(transition.after, state.reading)
    return State(transition.after(masks, state.masks), reading), transition
