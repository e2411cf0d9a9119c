"""Fitting the gates of any objective.

From a planned and calibrated model to maps, a group of examples at a time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.maps import over_channels, per_map, resize
from captum_common.question import Question
from captum_common.warnings import CalibrationWarning, NoSignalWarning, UnfittedWarning

from .objective import BalancedObjective, ChannelObjective, Objective, Slopes, Through
from .presets import Preset
from .replay import Plan
from .statistics import LayerStatistics, Statistics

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


_HIGHEST_RMS = 10.0
_COLLAPSE = 0.25  # of the clean confidence
UNRESPONSIVE = NoSignalWarning(
    "The target's score does not depend on the patches at these layers, so there is no signal and "
    "the map is zero. A class-token head ignores the patches of the last block's output: choose "
    "earlier layers. A confidence of exactly 1 has no gradient: return logits, and use CoIBA's "
    "default preset. Otherwise, check that the model reads its input."
)
MISFIT = CalibrationWarning(
    "The activations lie more than 10 standard deviations from the calibration mean, so the "
    "statistics do not fit this input. Check its normalisation, pass mean= and std=, or call "
    "calibrate() with a few images like it."
)
COLLAPSED = UnfittedWarning(
    "The confidence collapsed through the bottleneck, so the map may explain noise. Lower beta."
)


class Fitted(NamedTuple):
    target: Tensor
    bits: Tensor
    kept: Tensor
    confidence: Tensor
    bottleneck_confidence: Tensor


def fit_maps(
    question: Question,
    plan: Plan,
    statistics: Statistics,
    preset: Preset,
    seeds: Sequence[int],
    final_pass: bool,
    progress_label: str | None,
) -> Fitted:
    """Without `final_pass`, the confidence through the bottleneck is that of the last update."""
    device, dtype = question.batch.inputs.device, question.batch.dtype
    layers = [
        LayerStatistics(mean.to(device, dtype), std.to(device, dtype), active.to(device))
        for mean, std, active in (
            layer.floored(preset.lowest_spread) for layer in statistics.layers
        )
    ]
    shared = BalancedObjective if preset.balanced else Objective
    kind = ChannelObjective if preset.per_channel else shared
    n_images, hidden = len(question.batch.inputs), not progress_label

    def fitted(rows: slice) -> Fitted:
        part = question.part(rows)
        objective = kind(part, plan, layers, preset, seeds)
        fit = fit_gates(objective, preset, partial(bar.update, len(part.batch.inputs)))
        clean, through = objective.clean, objective.through(fit.gate) if final_pass else fit.last
        part.note(UNRESPONSIVE, ~fit.responsive)
        part.note(MISFIT, objective.squared.mean((1, 2)).sqrt() > _HIGHEST_RMS)
        part.note(COLLAPSED, through.kept < _COLLAPSE * clean.kept)
        bits = fit.bits * per_map(fit.responsive, fit.bits)
        kept = objective.tokens.to_image(fit.gate.sigmoid().mean(2, keepdim=True))
        return Fitted(part.targets, bits, kept, clean.value, through.value)

    total = n_images * preset.n_updates
    with tqdm(total=total, desc=progress_label, unit="update", disable=hidden) as bar:
        results = list(question.runner.chunks.map(fitted, n_images, preset.n_noise_samples))
    return Fitted(*(torch.cat(field).contiguous() for field in zip(*results, strict=True)))


def spread(bits: Tensor, images: Tensor) -> Tensor:
    """Bits per token as a map of the images' shape that has the same sum."""
    maps = resize(bits, images.shape[2:])
    total = maps.flatten(1).sum(1) * images.shape[1]
    scale = bits.flatten(1).sum(1) / total.clamp(min=torch.finfo(total.dtype).tiny)
    return over_channels(maps * per_map(scale, maps), images)
