"""Fitting the gates of any objective."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .objective import Objective
from .presets import Preset


class Fit(NamedTuple):
    gate: Tensor  # (examples, tokens, 1 or channels)
    bits: Tensor  # (examples, 1, h, w)
    last_confidence: Tensor  # through the bottleneck, before the last update
    responsive: Tensor  # whether the score ever depended on a patch


def fit_gates(objective: Objective, preset: Preset, on_update: Callable[[], object]) -> Fit:
    """The examples' losses are summed, and Adam works per element, so they stay independent."""
    parameters = objective.start().requires_grad_()
    optimiser = torch.optim.Adam([parameters], lr=preset.lr)
    responsive = torch.zeros(len(parameters), dtype=torch.bool, device=parameters.device)
    n_averaged = max(math.ceil(preset.averaged_share * preset.n_updates), 1)
    nats = torch.zeros_like(parameters[..., :1])
    for updates_left in reversed(range(preset.n_updates)):
        with torch.enable_grad():
            loss, felt, confidence = objective.loss(objective.gate(parameters))
            optimiser.zero_grad()
            loss.backward()
        optimiser.step()
        responsive |= felt
        gate = objective.gate(parameters).detach()
        if updates_left < n_averaged:
            nats += objective.information(gate).sum(2, keepdim=True) / n_averaged
        on_update()
    bits = nats.clamp(min=0) / math.log(2)
    return Fit(gate, objective.tokens.to_image(bits), confidence, responsive)
