"""From a planned and calibrated model to maps, a group of examples at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.classifier import Classifier
from captum_common.maps import over_channels, per_map, resize

from .noisy_pass import NoisyPasses
from .optimise import Fit, confidence_through, fit_gates
from .plan import Plan
from .settings import Settings
from .statistics import LayerStatistics, Statistics

_HIGHEST_RMS = 10.0
_COLLAPSE = 0.25  # of the clean confidence
UNRESPONSIVE = (
    "The target's score does not depend on the patches at these layers, so there is no signal and "
    "the map is zero. A class-token head ignores the patches of the last block's output: choose "
    "earlier layers. Otherwise, check that the model reads its input."
)
MISFIT = (
    "The activations lie more than 10 standard deviations from the calibration mean, so the "
    "statistics do not fit this input. Check its normalisation, pass mean= and std=, or call "
    "calibrate() with a few images like it."
)
COLLAPSED = (
    "The confidence collapsed through the bottleneck, so the map may explain noise. Lower beta."
)


class Maps(NamedTuple):
    target: Tensor
    bits: Tensor
    kept: Tensor
    confidence: Tensor
    bottleneck_confidence: Tensor


def fit_maps(
    model: Classifier,
    plan: Plan,
    statistics: Statistics,
    settings: Settings,
    *,
    target: Any,
    seeds: Sequence[int],
    final_pass: bool,
    progress_label: str | None,
) -> Maps:
    """Without `final_pass`, the confidence through the bottleneck is that of the last update."""
    device = model.images.device
    layers = [
        LayerStatistics(mean.to(device, model.dtype), std.to(device, model.dtype), on.to(device))
        for mean, std, on in statistics.layers
    ]
    groups = model.examples.split(max(model.batch_size // settings.n_noise_samples, 1))
    total = len(groups) * settings.n_updates
    results = []
    with tqdm(total=total, desc=progress_label, unit="update", disable=not progress_label) as bar:
        for examples in groups:
            passes = NoisyPasses(
                model, plan, layers, settings, examples=examples, target=target, seeds=seeds
            )
            fit = fit_gates(passes, settings, bar.update)
            through = confidence_through(passes, fit.gate) if final_pass else fit.last_confidence
            _note_problems(model, examples, passes, fit, through)
            bits = fit.bits * per_map(fit.responsive, fit.bits)
            kept = passes.grid.to_image(fit.gate.sigmoid().mean(2, keepdim=True))
            results.append(Maps(passes.targets, bits, kept, passes.log_odds.sigmoid(), through))
    return Maps(*(torch.cat(parts).contiguous() for parts in zip(*results, strict=True)))


def spread(bits: Tensor, images: Tensor) -> Tensor:
    """Bits per token as a map of the images' shape that has the same sum."""
    maps = resize(bits, images.shape[2:])
    total = maps.flatten(1).sum(1) * images.shape[1]
    scale = bits.flatten(1).sum(1) / total.clamp(min=torch.finfo(total.dtype).tiny)
    return over_channels(maps * per_map(scale, maps), images)


def _note_problems(
    model: Classifier, examples: Tensor, passes: NoisyPasses, fit: Fit, through: Tensor
) -> None:
    problems = {
        UNRESPONSIVE: ~fit.responsive,
        MISFIT: passes.squared.mean((1, 2)).sqrt() > _HIGHEST_RMS,
        COLLAPSED: through < _COLLAPSE * passes.log_odds.sigmoid(),
    }
    for message, affected in problems.items():
        for example in examples[affected.cpu()].tolist():
            model.notices.add(message, example)
