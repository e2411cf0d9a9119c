"""What the chains are drawn towards."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .metropolis import State


def near_prediction(epsilon: float) -> Callable[[State], Tensor]:
    """MHE's target: exp(-dis) on the masks within epsilon."""
    return lambda state: torch.where(state.distance < epsilon, -state.distance, -torch.inf)


def confidence(state: State) -> Tensor:
    """MHE-e's target: the confidence of the class."""
    return logsigmoid(state.log_odds[..., 0])


def needless_growth(epsilon: float) -> Callable[[State, State], Tensor]:
    """The compactness rule: between two masks that both fit well, never move to the larger."""

    def veto(state: State, proposed: State) -> Tensor:
        both_fit = torch.maximum(state.distance, proposed.distance) < epsilon / 10
        return both_fit & (proposed.masks.sum(-1) > state.masks.sum(-1))

    return veto
