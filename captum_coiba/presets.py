"""This module holds the presets of CoIBA and IBA, and the user's options that override them.

A preset is a frozen record of all the numbers that one algorithm uses. There are three kinds.
`PaperPreset` is CoIBA as published, `FastPreset` is our own optimiser for the same bottleneck, and
`IBAPreset` is CoIBA's single-layer ancestor. The values of a preset that is named "paper" never
change, while those of one named "fast" may improve between releases.

All three optimise gates. A gate is a logit, whose sigmoid is the share of a token's signal that
passes the bottleneck. A record's class variables are facts about its algorithm, and cannot be set.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, get_args

from captum_common.arguments import Call, Resolution
from captum_common.checks import check_choice, check_integer, check_positive
from captum_common.explainer import option_or

PresetName = Literal["fast", "paper"]
# The loss counts the information at the first layer alone, or its mean over all the layers.
Bound = Literal["first", "all"]


@dataclass(frozen=True, kw_only=True)
class BottleneckCall(Call):
    """This holds the arguments of one call of CoIBA or IBA. `CoIBA.attribute` describes them."""

    preset: PresetName = "fast"
    beta: float | None = None
    n_updates: int | None = None
    n_noise_samples: int | None = None
    lr: float | None = None
    bound: Bound | None = None
    resolution: Resolution = "input"


@dataclass(frozen=True, kw_only=True)
class PaperPreset:
    """This holds the numbers of CoIBA as published, which minimises its loss with Adam.

    Attributes:
        beta: The weight of the information in the loss. At 10 or more, so little passes that the
            model loses its prediction.
        n_updates: The authors run ten iterations, but read the map before the last update.
        n_noise_samples: Each gradient is the mean over this many noisy copies of the image.
        lr: Adam's learning rate. It is high, since the gates must close within a few updates.
        bound: The paper argues that the information should be counted at the first layer alone.
        start: The value of every gate before the first update. At 5, 99% of the signal passes.
        averaged_share: The map is the mean over this share of the updates, counted from the end.
            At 0, as in the paper, it comes from the last update alone.
    """

    beta: float = 1.0
    n_updates: int = 9
    n_noise_samples: int = 10
    lr: float = 1.0
    bound: Bound = "first"
    start: float = 5.0
    averaged_share: float = 0.0

    # This algorithm uses the plain gradient, has one gate per token, and sets no further floor
    # under the standard deviations from calibration.
    balanced: ClassVar[Literal[False]] = False
    per_channel: ClassVar[Literal[False]] = False
    lowest_spread: ClassVar[float] = 0.0


@dataclass(frozen=True, kw_only=True)
class FastPreset:
    """This holds the numbers of CoIBA's default optimiser, which is `optimise.priced_step`.

    Attributes:
        beta: The price of information. A gate opens if its token's gain in log-odds per unit of
            information is more than `beta` times the mean size of that gain over the patches.
        n_updates: The number of steps. Other counts gave no better maps.
        n_noise_samples: One noisy copy is enough, since the gradient leaves out the noise's term.
        lr: The most by which a gate moves in one update.
        bound: The information is counted at the first layer alone, as in the paper.
        start: The value of every gate before the first update. If it were the paper's 5, the first
            updates would let hardly any noise in.
        averaged_share: The map is the mean over this share of the updates, counted from the end.
            That averages out the noise, of which each update sees only one draw.
        smoothing: The gates are blurred by a Gaussian with this sigma, in tokens, so that the map
            is not speckled.
        convolutional_smoothing: This takes its place in a CNN. There a strided convolution reads
            every other position more than the rest, which would draw a chequerboard.
        closing_power: After the last update, each patch's information is raised to this power,
            relative to the best patches'. That closes the gates of the background further, and
            keeps the order. It is undone for an image whose prediction it would lose.
        best_share: This share of the patches, those with the most information, stay as they are.
        lowest_spread: Each standard deviation is raised to at least this share of
            the layer's mean one. A channel that hardly varied at some token would otherwise make a
            spike in the map.
        held_share: While the confidence is under this share of the clean image's, `beta` is taken
            as 0. The gates then reopen until the prediction is back. Without the prediction, the
            gradients would be arbitrary.
    """

    beta: float = 1.0
    n_updates: int = 5
    n_noise_samples: int = 1
    lr: float = 1.0
    bound: Bound = "first"
    start: float = 2.0
    averaged_share: float = 0.5
    smoothing: float = 0.45
    convolutional_smoothing: float = 0.7
    closing_power: float = 2.0
    best_share: float = 0.1
    lowest_spread: float = 0.5
    held_share: float = 0.5

    # It follows the balanced gradient of `balanced.py`, and has one gate per token.
    balanced: ClassVar[Literal[True]] = True
    per_channel: ClassVar[Literal[False]] = False


@dataclass(frozen=True, kw_only=True)
class IBAPreset:
    """This holds the numbers of IBA, which are those of its authors' code.

    Attributes:
        beta: The weight of the mean information in the loss. The paper sums the information over
            the layer's k values instead, and so writes the same weight as "beta = 10 / k".
        n_updates: The authors run ten iterations, but read the map before the last update.
        n_noise_samples: Each gradient is the mean over this many noisy copies of the image.
        lr: Adam's learning rate. It is high, since the gates must close within a few updates.
        start: The value of every gate before the first update. At 5, 99% of the signal passes.
        blur_sigma: On a CNN, sigmoid(gate) is blurred by a Gaussian with this sigma, in tokens, so
            that neighbouring positions let a similar share of the signal pass.
        blur_radius: The Gaussian is cut off this many tokens from its centre, which is two sigmas.
    """

    beta: float = 10.0
    n_updates: int = 9
    n_noise_samples: int = 10
    lr: float = 1.0
    start: float = 5.0
    blur_sigma: float = 1.0
    blur_radius: int = 2

    # It follows the plain gradient, and has a gate for each token and channel.
    balanced: ClassVar[Literal[False]] = False
    per_channel: ClassVar[Literal[True]] = True
    # It has only one layer, sets no further floor under the standard deviations, and takes the map
    # from the last update alone.
    bound: ClassVar[Bound] = "first"
    lowest_spread: ClassVar[float] = 0.0
    averaged_share: ClassVar[float] = 0.0


Preset = PaperPreset | FastPreset | IBAPreset

COIBA_PRESETS: dict[str, Preset] = {
    "fast": FastPreset(),
    "paper": PaperPreset(),
}
IBA_PRESETS: dict[str, Preset] = {
    "fast": IBAPreset(n_noise_samples=1),
    "paper": IBAPreset(),
}


def preset_for(call: BottleneckCall, presets: Mapping[str, Preset]) -> Preset:
    """Check a call's options, and return the preset that it names, overridden by those options."""
    preset = presets[check_choice("preset", call.preset, presets)]
    if call.beta is not None:
        check_positive("beta", call.beta)
    if call.n_updates is not None:
        check_integer("n_updates", call.n_updates)
    if call.n_noise_samples is not None:
        check_integer("n_noise_samples", call.n_noise_samples)
    if call.lr is not None:
        check_positive("lr", call.lr)
    preset = replace(
        preset,
        beta=option_or(call.beta, preset.beta),
        n_updates=option_or(call.n_updates, preset.n_updates),
        n_noise_samples=option_or(call.n_noise_samples, preset.n_noise_samples),
        lr=option_or(call.lr, preset.lr),
    )
    if call.bound is None:
        return preset
    if isinstance(preset, IBAPreset):
        raise ValueError(f"This method's preset={call.preset!r} does not use bound. Leave it out.")
    check_choice("bound", call.bound, get_args(Bound))
    return replace(preset, bound=call.bound)
