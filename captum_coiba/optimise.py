"""This module fits the gates of a bottleneck to each image, and reads the maps from them.

`objective.py` says what a gate is, and gives the gradients. Here the gates follow those gradients,
by Adam as in the papers, or by `priced_step` in CoIBA's fast preset. Both kinds of step treat each
example on its own, so a map does not depend on the rest of its batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.maps import is_constant, per_map
from captum_common.question import Question
from captum_common.warnings import CalibrationWarning, NoSignalWarning, UnfittedWarning

from .objective import OPEN_GATE, Gradients, MeanReading, Objective, make_objective
from .plan import Plan
from .presets import FastPreset, Preset
from .statistics import Statistics

# Standardised activations have a root mean square near 1 if the statistics fit the input.
_HIGHEST_RMS = 10.0
# Under this share of the clean confidence, the bottleneck has lost the prediction.
_COLLAPSED_SHARE = 0.25
# Shuffling hides nothing if it changes the confidence by less than this share.
_UNCHANGED_SHARE = 0.1

_NO_SIGNAL = NoSignalWarning(
    "The target's score does not depend on the patches at these layers, so there is no signal and "
    "the map is zero. A class-token head ignores the patches of the last block's output: choose "
    "earlier layers. A confidence of exactly 1 has no gradient: return logits, and use CoIBA's "
    "default preset. Otherwise, check that the model reads its input."
)
_STATISTICS_DO_NOT_FIT = CalibrationWarning(
    "The activations lie more than 10 standard deviations from the calibration mean, so the "
    "statistics do not fit this input. Check its normalisation, or call calibrate() with more "
    "images like it."
)
_BLANK_IMAGE = NoSignalWarning(
    "The image is of one flat colour, so no place in it stands out, and the map is zero."
)
_SHUFFLING_HIDES_NOTHING = CalibrationWarning(
    "The model gives the same answer when the image's pixels are shuffled, so it reads colour or "
    "fine texture, wherever they are. The map shows only which places have more of that than the "
    "rest. To see all of it, call calibrate() with images of every class, or use MHE."
)
_COLLAPSED = UnfittedWarning(
    "The confidence collapsed through the bottleneck, so the map may explain noise. Lower beta."
)


class BottleneckMaps(NamedTuple):
    """This holds the results for some examples. `BottleneckExplanation` describes the fields."""

    target: Tensor
    bits: Tensor
    kept: Tensor
    information_share: Tensor
    confidence: Tensor
    bottleneck_confidence: Tensor


class GateFit(NamedTuple):
    """This holds the gates after their last update, and what was observed on the way.

    Attributes:
        gate: The fitted gates as logits, (examples, tokens, 1 or channels). Their sigmoid is the
            share of the signal that passes.
        bits: The information that passes through each patch token, (examples, 1, h, w).
        last_reading: The model's answer through the last gates that it was asked about.
        has_signal: Whether the score ever depended on the gate of a patch, (examples,).
    """

    gate: Tensor
    bits: Tensor
    last_reading: MeanReading
    has_signal: Tensor


def fit_maps(
    question: Question,
    plan: Plan,
    statistics: Statistics | None,
    preset: Preset,
    seeds: Sequence[int],
    *,
    final_pass: bool,
    progress_label: str | None,
) -> BottleneckMaps:
    """Fit a bottleneck to every example, in chunks as large as one forward pass allows.

    Args:
        question: The model, the images and their targets.
        plan: The layers that get the bottleneck.
        statistics: The mean and the spread of those layers' outputs. With None, each example
            gets its own.
        preset: The kind of fit, and its numbers.
        seeds: The seed of each example's noise.
        final_pass: Whether to run the model once more, for its confidence through the fitted
            gates. Otherwise that confidence is the last one that the fit has seen.
        progress_label: The label of the progress bar, or None for no bar.
    """
    batch = question.batch
    layers = None
    if statistics is not None:
        layers = [
            layer.with_lowest_spread(preset.lowest_spread).to(batch.device, batch.dtype)
            for layer in statistics.layers
        ]
    progress = tqdm(
        total=len(batch) * preset.n_updates,
        desc=progress_label,
        unit="update",
        disable=progress_label is None,
    )

    def fit_part(rows: slice) -> BottleneckMaps:
        part = question.part(rows)
        objective = make_objective(part, plan, layers, preset, seeds)
        fit = fit_gates(objective, preset, on_update=lambda: progress.update(len(part.batch)))
        reading = objective.read_through(fit.gate) if final_pass else fit.last_reading
        is_blank = _is_blank(part.batch.inputs) & (statistics is None)
        _note_warnings(part, objective, fit, reading, is_blank)
        bits = torch.where(per_map(fit.has_signal & ~is_blank, fit.bits), fit.bits, 0)
        signal_share = fit.gate.sigmoid().mean(2, keepdim=True)
        return BottleneckMaps(
            target=part.targets,
            bits=bits,
            kept=objective.token_map.to_image(signal_share),
            information_share=_information_share(bits, objective),
            confidence=objective.clean.value,
            bottleneck_confidence=reading.value,
        )

    chunks = question.runner.chunks
    with progress:
        parts = list(chunks.map(fit_part, len(batch), rows_each=preset.n_noise_samples))
    fields = [torch.cat(pieces).contiguous() for pieces in zip(*parts, strict=True)]
    return BottleneckMaps(*fields)


def fit_gates(objective: Objective, preset: Preset, on_update: Callable[[], object]) -> GateFit:
    """Make the preset's updates of the gates, and call `on_update` after each."""
    patches = objective.token_map.patches
    parameters = objective.initial_parameters().requires_grad_()
    adam = torch.optim.Adam([parameters], lr=preset.lr)
    has_signal = torch.zeros(len(parameters), dtype=torch.bool, device=parameters.device)
    # The map is the mean of the information after each of the last few updates.
    n_averaged = max(math.ceil(preset.averaged_share * preset.n_updates), 1)
    first_averaged = preset.n_updates - n_averaged
    mean_nats = torch.zeros_like(parameters[..., :1])

    for update in range(preset.n_updates):
        with torch.enable_grad():
            gate = objective.gate(parameters)
            gradients = objective.gradients(gate)

        if preset.balanced:
            # This is the fast preset's step. A reading's `kept` is the target's confidence. While
            # too little of it is left, information has no price, so that the gates open again.
            holds_prediction = gradients.reading.kept > preset.held_share * objective.clean.kept
            prices = preset.beta * torch.where(holds_prediction, 1.0, 0.0)
            parameters.data += preset.lr * priced_step(gradients, patches, prices)
        else:
            # The loss is beta * information - score. Autograd carries its gradient on from the
            # gates to the parameters.
            adam.zero_grad()
            gate.backward(preset.beta * gradients.information - gradients.score)
            adam.step()

        has_signal |= gradients.score[:, patches].flatten(1).any(1)
        gate = objective.gate(parameters).detach()
        if update >= first_averaged:
            mean_nats += objective.information(gate).sum(2, keepdim=True) / n_averaged
        on_update()

    nats = mean_nats.clamp(min=0)
    reading = gradients.reading
    if preset.balanced:
        nats, reading = _close_background(objective, preset, nats, reading)
        gate = objective.gate_for(nats)
    bits = objective.token_map.to_image(nats) / math.log(2)
    return GateFit(gate, bits, reading, has_signal)


def _close_background(
    objective: Objective, preset: FastPreset, nats: Tensor, last_reading: MeanReading
) -> tuple[Tensor, MeanReading]:
    """Return less information for the lesser patches, if one more pass shows that it suffices.

    The updates put the patches in a good order, but leave the background half open: its last bits
    are cheap. Updates that close it further spoil that order.
    """
    patches = objective.token_map.patches
    patch_nats = nats[:, patches]
    best_nats = patch_nats.quantile(1 - preset.best_share, dim=1, keepdim=True)
    shares = (patch_nats / best_nats.clamp(min=torch.finfo(nats.dtype).tiny)).clamp(max=1)
    closed_nats = nats.clone()
    closed_nats[:, patches] *= shares ** (preset.closing_power - 1)

    closed = objective.read_through(objective.gate_for(closed_nats))
    suffices = closed.kept > preset.held_share * objective.clean.kept
    reading = MeanReading(
        value=torch.where(suffices, closed.value, last_reading.value),
        kept=torch.where(suffices, closed.kept, last_reading.kept),
    )
    return torch.where(per_map(suffices, nats), closed_nats, nats), reading


def priced_step(gradients: Gradients, patches: Sequence[int], prices: Tensor) -> Tensor:
    """Return a step that opens the gates whose information is worth its price, and closes the rest.

    A token's worth is the score that is gained for each further unit of information through it:

        worth = (d score / d gate) / |d information / d gate|
        step  = tanh(worth / mean |worth| - price)

    The mean is over the image's patches, so that one price suits both a certain prediction and a
    doubtful one. Adam would give every token a step of the same size, and so lose their order.

    Args:
        gradients: The gradients at the present gates.
        patches: The numbers of the tokens that are patches of the image.
        prices: The price for each example, (examples,).
    """
    tiny = torch.finfo(gradients.score.dtype).tiny
    worth = gradients.score / gradients.information.abs().clamp(min=tiny)
    usual_worth = worth[:, patches].abs().mean(1, keepdim=True).clamp(min=tiny)
    return (worth / usual_worth - per_map(prices, worth)).tanh()


def _information_share(bits: Tensor, objective: Objective) -> Tensor:
    """Return the bits that pass as a share of those that open gates would let pass, (examples,)."""
    open_gate = torch.full_like(objective.squared_z_scores[..., :1], OPEN_GATE)
    open_nats = objective.information(open_gate).sum(2, keepdim=True)
    open_bits = objective.token_map.to_image(open_nats) / math.log(2)
    on_image = objective.token_map.frame.on_cells
    passed_bits = on_image(bits.minimum(open_bits)).flatten(1).sum(1)
    return passed_bits / on_image(open_bits).flatten(1).sum(1).clamp(min=1)


def _is_blank(images: Tensor) -> Tensor:
    """Tell for each image whether all of its channels are constant."""
    return is_constant(images.flatten(0, 1).float()).view(images.shape[:2]).all(1)


def _note_warnings(
    question: Question, objective: Objective, fit: GateFit, reading: MeanReading, is_blank: Tensor
) -> None:
    """Have a warning issued, when the call ends, for each example whose map is in doubt."""
    clean = objective.clean
    question.note(_BLANK_IMAGE, is_blank)
    question.note(_NO_SIGNAL, ~fit.has_signal & ~is_blank)
    question.note(_COLLAPSED, reading.kept < _COLLAPSED_SHARE * clean.kept)
    if objective.shuffled is None:
        root_mean_square = objective.squared_z_scores.mean((1, 2)).sqrt()
        question.note(_STATISTICS_DO_NOT_FIT, root_mean_square > _HIGHEST_RMS)
        return
    lost_share = 1 - objective.shuffled.kept / clean.kept
    # Shuffling often raises an unlikely class, which says nothing of what that class reads.
    keeps_prediction = clean.predicted & (lost_share < _UNCHANGED_SHARE)
    is_unchanged = keeps_prediction | (lost_share.abs() < _UNCHANGED_SHARE)
    question.note(_SHUFFLING_HIDES_NOTHING, is_unchanged & fit.has_signal & ~is_blank)
