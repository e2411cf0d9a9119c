"""The ways a chain proposes its next mask, and how each tunes itself."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from captum_common.seeding import uniform

from .metropolis import Generators, State, Transition


class Cooling:
    """A factor per example that falls from 1 while under a quarter of the proposals pass."""

    WINDOW = 32  # proposals between decisions; fewer would let chance ratchet the factor down
    FACTOR = 0.7
    ACCEPTANCE = 0.25

    def __init__(self, n_examples: int, lowest: float) -> None:
        self.scale = torch.ones(n_examples, dtype=torch.float64)
        self._lowest = min(lowest, 1.0)
        self._tried = torch.zeros(n_examples)
        self._accepted = torch.zeros(n_examples)

    def update(self, transition: Transition) -> None:
        self._tried += transition.fresh.sum(1)
        self._accepted += transition.accepted.sum(1)
        due = self._tried >= self.WINDOW
        stuck = due & (self._accepted < self.ACCEPTANCE * self._tried)
        self.scale = torch.where(stuck, self.scale * self.FACTOR, self.scale).clamp(self._lowest)
        self._tried[due] = 0
        self._accepted[due] = 0


class DistanceFlips:
    """Algorithm 1: flip each cell with probability dis + beta, scaled down during burn-in."""

    def __init__(self, n_examples: int, n_cells: int, beta: float) -> None:
        self._beta = beta
        self.cooling = Cooling(n_examples, lowest=1 / (beta * n_cells))

    def draw(self, state: State, generators: Generators) -> Tensor:
        flips = uniform(generators, *state.masks.shape[1:]) < self._rate(state)[..., None]
        return state.masks ^ flips

    def log_ratio(self, state: State, proposed: State) -> Tensor:
        flipped = (state.masks != proposed.masks).sum(-1)
        kept = state.masks.shape[-1] - flipped
        forth, back = self._rate(state), self._rate(proposed)
        return flipped * (back / forth).log() + kept * ((1 - back) / (1 - forth)).log()

    def adapt(self, transition: Transition) -> None:
        self.cooling.update(transition)

    def _rate(self, state: State) -> Tensor:
        return (self.cooling.scale[:, None] * (state.distance + self._beta)).clamp(1e-6, 1 - 1e-6)


class FixedFlips:
    """Flip each cell with one fixed probability. At one half, the masks are simply random."""

    def __init__(self, rate: float) -> None:
        self._rate = rate

    def draw(self, state: State, generators: Generators) -> Tensor:
        return state.masks ^ (uniform(generators, *state.masks.shape[1:]) < self._rate)

    def log_ratio(self, state: State, proposed: State) -> float:
        return 0.0

    def adapt(self, transition: Transition) -> None:
        """Nothing to tune."""


class PriorRedraws:
    """Algorithm 3: redraw cells from the last stage's map, fewer of them while few moves pass."""

    def __init__(self, prior: Tensor) -> None:
        n_examples, n_cells = prior.shape
        self._prior = prior[:, None]
        self.cooling = Cooling(n_examples, lowest=2 / n_cells)  # every other redraw is a flip

    def draw(self, state: State, generators: Generators) -> Tensor:
        """This is reversible under the prior, so the prior and Q cancel in the acceptance."""
        chosen, values = uniform(generators, 2, *state.masks.shape[1:]).unbind(1)
        redrawn = chosen < self.cooling.scale[:, None, None]
        return torch.where(redrawn, values < self._prior, state.masks)

    def log_ratio(self, state: State, proposed: State) -> float:
        return 0.0

    def adapt(self, transition: Transition) -> None:
        self.cooling.update(transition)


class CrankNicolson:
    """For states of normal noise: carry a share of it over, and draw the rest anew.

    That leaves the normal prior invariant, so the acceptance depends on the reading alone.
    """

    def __init__(self, carry: float) -> None:
        self._carry = carry

    def noise(self, shape: Sequence[int], generators: Generators) -> Tensor:
        return torch.stack([torch.randn(*shape[1:], generator=g) for g in generators])

    def draw(self, state: State, generators: Generators) -> Tensor:
        new = self.noise(state.masks.shape, generators)
        return self._carry * state.masks + math.sqrt(1 - self._carry**2) * new

    def log_ratio(self, state: State, proposed: State) -> float:
        return 0.0

    def adapt(self, transition: Transition) -> None:
        """Nothing to tune."""
