"""Fitting the gates of any objective."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.maps import per_map

from .objective import Objective, Slopes, Through
from .presets import Preset

# Under this share of the clean confidence, information is free until the prediction is back:
# the gradients of a lost prediction point anywhere.
_HELD_SHARE = 0.5


class Fit(NamedTuple):
    gate: Tensor  # (examples, tokens, 1 or channels)
    bits: Tensor  # (examples, 1, h, w)
    last: Through  # before the last update
    responsive: Tensor  # whether the score ever depended on a patch


def fit_gates(objective: Objective, preset: Preset, on_update: Callable[[], object]) -> Fit:
    """Either kind of step treats each example on its own, so they stay independent."""
    parameters, patches = objective.start().requires_grad_(), objective.tokens.patches
    adam = torch.optim.Adam([parameters], lr=preset.lr)
    responsive = torch.zeros(len(parameters), dtype=torch.bool, device=parameters.device)
    n_averaged = max(math.ceil(preset.averaged_share * preset.n_updates), 1)
    nats = torch.zeros_like(parameters[..., :1])
    for updates_left in reversed(range(preset.n_updates)):
        with torch.enable_grad():
            gate = objective.gate(parameters)
            slopes = objective.slopes(gate)
        if preset.balanced:
            holding = slopes.through.kept > _HELD_SHARE * objective.clean.kept
            parameters.data += preset.lr * priced_step(slopes, patches, preset.beta * holding)
        else:
            adam.zero_grad()
            gate.backward(preset.beta * slopes.information - slopes.score)
            adam.step()
        responsive |= slopes.score[:, patches].flatten(1).any(1)
        gate = objective.gate(parameters).detach()
        if updates_left < n_averaged:
            nats += objective.information(gate).sum(2, keepdim=True) / n_averaged
        on_update()
    bits = nats.clamp(min=0) / math.log(2)
    return Fit(gate, objective.tokens.to_image(bits), slopes.through, responsive)


def priced_step(slopes: Slopes, patches: Sequence[int], prices: Tensor) -> Tensor:
    """Open a gate whose next bit is worth more than its price, and close the others.

    Worth is in units of the image's mean, so one price suits a certain prediction and a doubtful
    one. Adam would give every token a step of the same size, and so lose their order.
    """
    tiny = torch.finfo(slopes.score.dtype).tiny
    worth = slopes.score / slopes.information.abs().clamp(min=tiny)
    usual = worth[:, patches].abs().mean(1, keepdim=True).clamp(min=tiny)
    return (worth / usual - per_map(prices, worth)).tanh()
