"""Fitting the gates: keep the target's confidence, and let as little information pass as can be."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .bottleneck import blurred
from .noisy_pass import NoisyPasses
from .settings import Settings

_LOSS_SCALE = 256.0  # keeps small gradients from vanishing in float16; exact, as a power of two


class Fit(NamedTuple):
    gate: Tensor  # (examples, tokens, 1 or channels)
    bits: Tensor  # (examples, 1, h, w)
    last_confidence: Tensor  # through the bottleneck, before the last update
    responsive: Tensor  # whether the score ever depended on a patch


def fit_gates(passes: NoisyPasses, settings: Settings, on_update: Callable[[], object]) -> Fit:
    """The examples' losses are summed, and Adam works per element, so they stay independent."""
    shape = passes.squared.shape if settings.PER_CHANNEL else (*passes.squared.shape[:2], 1)
    parameter = passes.squared.new_full(shape, settings.START, requires_grad=True)
    optimiser = torch.optim.Adam([parameter], lr=settings.lr)
    responsive = torch.zeros(len(parameter), dtype=torch.bool, device=parameter.device)

    def current_gate() -> Tensor:
        return blurred(parameter, passes.grid) if passes.convolutional else parameter

    n_averaged = max(math.ceil(settings.AVERAGED_SHARE * settings.n_updates), 1)
    nats = passes.squared.new_zeros(*shape[:2], 1)
    for updates_left in reversed(range(settings.n_updates)):
        with torch.enable_grad():
            gate = current_gate()
            gradient, confidence, n_bounded = _through_model(passes, gate, settings)
            bound = passes.first_information(gate).mean((1, 2)).sum() / n_bounded
            optimiser.zero_grad()
            (settings.beta * bound + (gate * gradient).sum()).backward()
        optimiser.step()
        responsive |= gradient[:, passes.grid.patches].flatten(1).any(1)
        gate = current_gate().detach()
        if updates_left < n_averaged:
            nats += passes.first_information(gate).sum(2, keepdim=True) / n_averaged
        on_update()
    bits = nats.clamp(min=0) / math.log(2)
    return Fit(gate, passes.grid.to_image(bits), confidence, responsive)


def confidence_through(passes: NoisyPasses, gate: Tensor) -> Tensor:
    """The target's confidence, averaged over the noise samples."""
    confidences = torch.cat([log_odds.sigmoid() for _, log_odds, _ in passes.run(gate)])
    return confidences.view(len(gate), -1).mean(1)


def _through_model(
    passes: NoisyPasses, gate: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, int]:
    """The gradient of the terms that need the model, the confidence, and the bounded layers."""
    leaf = gate.detach().requires_grad_()
    gradient, confidences = torch.zeros_like(leaf), []
    for _, log_odds, later in passes.run(leaf):
        if not log_odds.requires_grad:
            raise ValueError(
                "No gradient reaches the layers from the model's output. Remove any no_grad, "
                "detach or numpy from the forward function, or use MHE, which needs none."
            )
        loss = -logsigmoid(log_odds) + settings.beta * sum(later) / (1 + len(later))
        (part,) = torch.autograd.grad(_LOSS_SCALE * loss.sum(), leaf, materialize_grads=True)
        gradient += part / (_LOSS_SCALE * settings.n_noise_samples)
        confidences.append(log_odds.detach().sigmoid())
    if not gradient.isfinite().all():
        raise ValueError("The model's gradients are NaN or infinite. Try float32 or bfloat16.")
    return gradient, torch.cat(confidences).view(len(gate), -1).mean(1), 1 + len(later)
