"""This module runs many Metropolis-Hastings chains at once. It knows nothing of images or models.

In one step, each chain proposes a new position, and moves there with the probability

    min(1, P(new) * Q(new, old) / (P(old) * Q(old, new))),

where P is the *target density*, and Q(a, b) is the chance of proposing b from a. In the long run, a
chain then visits each position in proportion to P. A "log-target" is log P. An axis called
"targets" is something else: it runs over the classes that are explained.

Tensors lead with the axes (examples, chains). Each example has its own generator, so that its
chains do not depend on which examples run beside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from captum_common.score.readings import Reading, joined
from captum_common.seeding import uniform

Generators = Sequence[torch.Generator]


class State(NamedTuple):
    """A state is where each chain stands, with what the model made of it.

    Attributes:
        position: What a proposal changes, (examples, chains, features). In the paper's algorithms
            it is the mask itself. In the guided sampler it is the noise behind the mask.
        mask: Which features the model was shown, in the same shape. It holds booleans, or shares in
            [0, 1] if it has a gradient.
        reading: The model's answer to that mask, (examples, chains, targets).
        gradient: The gradient of one target's log-odds by the mask, if it was asked for.
    """

    position: Tensor
    mask: Tensor
    reading: Reading
    gradient: Tensor | None = None

    @property
    def distance(self) -> Tensor:
        """Return how far each chain's mask has moved the model's output, (examples, chains)."""
        # The distance compares whole outputs, so it is the same in every column of the last axis.
        return self.reading.distance[..., 0]

    def at(self, *index: Tensor | slice) -> "State":
        """Index the examples and the chains."""
        gradient = None if self.gradient is None else self.gradient[index]
        return State(self.position[index], self.mask[index], self.reading.at(*index), gradient)

    def where(self, condition: Tensor, otherwise: "State") -> "State":
        """Return this state in the chains where the condition holds, and the other elsewhere."""

        def choose(if_true: Tensor, if_false: Tensor) -> Tensor:
            return torch.where(condition[..., None].to(if_true.device), if_true, if_false)

        # A chain's first state may have no gradient, since the model was not asked about it.
        gradient = self.gradient
        if self.gradient is not None and otherwise.gradient is not None:
            gradient = choose(self.gradient, otherwise.gradient)
        return State(
            choose(self.position, otherwise.position),
            choose(self.mask, otherwise.mask),
            self.reading.map(choose, otherwise.reading),
            gradient,
        )


def joined_states(states: Sequence[State]) -> State:
    """Concatenate states along the axis of the chains."""
    gradients = [state.gradient for state in states if state.gradient is not None]
    return State(
        position=torch.cat([state.position for state in states], 1),
        mask=torch.cat([state.mask for state in states], 1),
        reading=joined([state.reading for state in states], 1),
        gradient=torch.cat(gradients, 1) if gradients else None,
    )


class Transition(NamedTuple):
    """A transition tells what happened in one step. Its tensors lead with (examples, proposals).

    Attributes:
        proposed: The states that were proposed. The proposals of one chain lie side by side.
        fresh: Whether a proposal differed from its chain's position, and so cost a query.
        accepted: Whether it passed the Metropolis-Hastings test.
    """

    proposed: State
    fresh: Tensor
    accepted: Tensor


class Proposal(Protocol):
    """A proposal is a rule for drawing a chain's next position. By default, it is symmetric."""

    def draw(self, state: State, generators: Generators) -> Tensor:
        """Return a new position for every chain."""

    def log_ratio(self, state: State, proposed: State) -> Tensor | float:
        """Return log Q(proposed, state) - log Q(state, proposed).

        If the proposal is reversible under a prior, this term cancels that prior's part of the
        target density. Both are then left out.
        """
        return 0.0

    def adapt(self, transition: Transition) -> None:
        """Learn from one step of the burn-in. By default, there is nothing to learn."""
        return


# This gives the logarithm of the target density, up to a constant, for each chain.
LogTarget = Callable[[State], Tensor]
# This takes positions, and flags that say which of them are fresh (see `Transition`). It returns
# their states. The states of positions that are not fresh are ignored, so they may hold anything.
Evaluate = Callable[[Tensor, Tensor], State]


@dataclass(frozen=True)
class Kernel:
    """A kernel is the rule by which chains move.

    Attributes:
        proposal: How a new position is drawn.
        log_target: Which states the chains should visit.
        veto: A further reason to reject a move from one state to another, if there is one.
    """

    proposal: Proposal
    log_target: LogTarget
    veto: Callable[[State, State], Tensor] | None = None


def log_confidence(state: State) -> Tensor:
    """Return MHE-e's log-target, under which masks are visited in proportion to the confidence."""
    return state.reading.merit[..., 0]


def accept(log_ratio: Tensor, uniforms: Tensor) -> Tensor:
    """Return True with the probability min(1, exp(log_ratio)). A ratio of NaN is a rejection."""
    return uniforms.log() < log_ratio


def step(
    state: State, kernel: Kernel, evaluate: Evaluate, generators: Generators, n_proposals: int = 1
) -> tuple[State, Transition]:
    """Advance every chain. Of several proposals, a chain moves to the best that was accepted.

    Only with one proposal do the visits follow the target density exactly.
    """
    n_examples, n_chains = state.distance.shape
    chain_of_proposal = torch.arange(n_chains).repeat_interleave(n_proposals)
    transition = _try_moves(state.at(slice(None), chain_of_proposal), kernel, evaluate, generators)

    log_targets = kernel.log_target(transition.proposed)
    log_targets = log_targets.masked_fill(~transition.accepted, -torch.inf)
    best_within_chain = log_targets.view(n_examples, n_chains, n_proposals).argmax(-1)
    best = best_within_chain + n_proposals * torch.arange(n_chains)
    examples = torch.arange(n_examples)[:, None]
    moves = transition.accepted[examples, best]
    return transition.proposed.at(examples, best).where(moves, state), transition


def _try_moves(
    state: State, kernel: Kernel, evaluate: Evaluate, generators: Generators
) -> Transition:
    """Propose one move for each chain, and decide on it."""
    positions = kernel.proposal.draw(state, generators)
    fresh = (positions != state.position).any(-1)
    proposed = evaluate(positions, fresh).where(fresh, state)
    log_ratio = kernel.log_target(proposed) - kernel.log_target(state)
    log_ratio = log_ratio + kernel.proposal.log_ratio(state, proposed)
    accepted = fresh & accept(log_ratio, uniform(generators, fresh.shape[1]))
    if kernel.veto is not None:
        accepted &= ~kernel.veto(state, proposed)
    return Transition(proposed, fresh, accepted)


@dataclass(frozen=True)
class Trace:
    """A trace holds every step of some chains.

    Its tensors lead with (examples, steps), or with (steps,) if it is of one example.

    Attributes:
        masks: The proposed masks, (..., proposals, features).
        reading: The model's answers to them, (..., proposals, targets).
        fresh: Whether each proposal cost a query, (..., proposals).
        accepted: Whether it was accepted, (..., proposals).
        visited: Each chain's mask after the step, (..., chains, features).
        burn_in: The number of steps at the start that do not count.
    """

    masks: Tensor
    reading: Reading
    fresh: Tensor
    accepted: Tensor
    visited: Tensor
    burn_in: int

    @property
    def distance(self) -> Tensor:
        """Return how far each proposal moved the model's output, (..., proposals)."""
        return self.reading.distance[..., 0]

    @property
    def log_odds(self) -> Tensor:
        """Return the log-odds under each proposal, (..., proposals, targets)."""
        return self.reading.log_odds

    @property
    def n_chains(self) -> int:
        return self.visited.shape[-2]

    @property
    def recorded(self) -> Tensor:
        """Tell for each proposal whether it was accepted after the burn-in."""
        n_steps = self.accepted.shape[-2]
        is_after_burn_in = torch.arange(n_steps) >= self.burn_in
        return self.accepted & is_after_burn_in[:, None]

    @property
    def chains(self) -> Tensor:
        """Return the number of the chain that made each proposal."""
        n_proposals = self.fresh.shape[-1]
        return (torch.arange(n_proposals) * self.n_chains // n_proposals).expand(self.fresh.shape)

    def on_host(self) -> "Trace":
        """Return the trace with its masks on the CPU, where everything else is already."""
        return replace(self, masks=self.masks.cpu(), visited=self.visited.cpu())

    def select(self, examples: int | list[int]) -> "Trace":
        """Return the trace of some examples. A single number drops the examples' axis."""
        return Trace(
            self.masks[examples],
            self.reading.at(examples),
            self.fresh[examples],
            self.accepted[examples],
            self.visited[examples],
            self.burn_in,
        )


def empty_trace(state: State, n_steps: int, n_proposals: int, burn_in: int) -> Trace:
    """Return an uninitialised trace for chains that start in this state. `record` fills it.

    It is allocated once, because many small tensors that are kept between a model's large ones
    would fragment the heap.
    """
    n_examples, n_chains, n_features = state.mask.shape
    per_proposal = (n_examples, n_steps, n_chains * n_proposals)
    return Trace(
        masks=state.mask.new_empty(*per_proposal, n_features),
        reading=state.reading.map(lambda field: field.new_empty(*per_proposal, field.shape[-1])),
        fresh=torch.empty(per_proposal, dtype=torch.bool),
        accepted=torch.empty(per_proposal, dtype=torch.bool),
        visited=state.mask.new_empty(n_examples, n_steps, n_chains, n_features),
        burn_in=burn_in,
    )


def record(trace: Trace, step_number: int, transition: Transition, state: State) -> None:
    """Write one step into a trace. `state` is where the chains stand after it."""
    trace.masks[:, step_number] = transition.proposed.mask
    for traced_field, field in zip(trace.reading, transition.proposed.reading, strict=True):
        traced_field[:, step_number] = field
    trace.fresh[:, step_number] = transition.fresh
    trace.accepted[:, step_number] = transition.accepted
    trace.visited[:, step_number] = state.mask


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
    """Take `n_steps` steps from this state. The proposal adapts during the burn-in only."""
    trace = empty_trace(state, n_steps, n_proposals, burn_in)
    for step_number in range(n_steps):
        state, transition = step(state, kernel, evaluate, generators, n_proposals)
        if step_number < burn_in:
            kernel.proposal.adapt(transition)
        record(trace, step_number, transition, state)
    return trace
