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
            gradient, felt, confidence = _through_model(passes, gate, settings)
            bound = passes.first_information(gate).mean((1, 2)).sum() / passes.n_bounded
            optimiser.zero_grad()
            (settings.beta * bound + (gate * gradient).sum()).backward()
        optimiser.step()
        responsive |= felt[:, passes.grid.patches].flatten(1).any(1)
        gate = current_gate().detach()
        if updates_left < n_averaged:
            nats += passes.first_information(gate).sum(2, keepdim=True) / n_averaged
        on_update()
    bits = nats.clamp(min=0) / math.log(2)
    return Fit(gate, passes.grid.to_image(bits), confidence, responsive)


def confidence_through(passes: NoisyPasses, gate: Tensor) -> Tensor:
    """The target's confidence, averaged over the noise samples."""
    confidences = torch.cat([log_odds.sigmoid() for log_odds, _ in passes.run(gate)])
    return confidences.view(len(gate), -1).mean(1)


def _through_model(
    passes: NoisyPasses, gate: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of the terms that need the model, the cross-entropy's part, the confidence."""
    leaf = gate.detach().requires_grad_()
    of_entropy, of_bound, confidences = torch.zeros_like(leaf), torch.zeros_like(leaf), []

    def gradient_of(losses: Tensor, keep: bool) -> Tensor:
        total = _LOSS_SCALE * losses.sum()
        (part,) = torch.autograd.grad(total, leaf, retain_graph=keep, materialize_grads=True)
        return part / (_LOSS_SCALE * settings.n_noise_samples)

    for log_odds, later in passes.run(leaf):
        if not log_odds.requires_grad:
            raise ValueError(
                "No gradient reaches the layers from the model's output. Remove any no_grad, "
                "detach or numpy from the forward function, or use MHE, which needs none."
            )
        of_entropy += gradient_of(-logsigmoid(log_odds), keep=bool(later))
        if later:
            of_bound += settings.beta / passes.n_bounded * gradient_of(torch.stack(later), False)
        confidences.append(log_odds.detach().sigmoid())
    gradient = of_entropy + of_bound
    if not gradient.isfinite().all():
        raise ValueError("The model's gradients are NaN or infinite. Try float32 or bfloat16.")
    return gradient, of_entropy, torch.cat(confidences).view(len(gate), -1).mean(1)
