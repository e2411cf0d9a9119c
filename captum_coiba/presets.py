"""The presets of CoIBA and IBA. A paper preset's values never change."""

from dataclasses import dataclass, replace

from captum_common.checks import check_choice, check_integer, check_positive
from captum_common.explainer import keyword


@dataclass(frozen=True, kw_only=True)
class Preset:
    beta: float = keyword(check_positive)  # the price of information
    n_updates: int = keyword(check_integer)
    n_noise_samples: int = keyword(check_integer)
    lr: float = keyword(check_positive)
    bound: str = keyword(check_choice, choices=("first", "all"))  # the layers that pay the price
    start: float = 5.0  # of every gate
    per_channel: bool = False  # a gate for each token and channel, as IBA has, or for each token
    averaged_share: float = 0.0  # of the updates, the last ones, whose maps are averaged
    balanced: bool = False  # `BalancedObjective` and its steps, or the paper's loss and Adam
    smoothing: float = 0.0  # of a balanced gate: the sigma of a Gaussian, in tokens
    lowest_spread: float = 0.0  # of a unit, as a share of its layer's


# The authors run ten iterations, but read the map before the last update.
_COIBA = Preset(beta=1.0, n_updates=9, n_noise_samples=10, lr=1.0, bound="first")
COIBA_PRESETS = {
    # From 5, the first updates would hardly let any noise in.
    "fast": replace(
        _COIBA,
        n_updates=6,
        n_noise_samples=1,
        start=2.0,
        averaged_share=0.5,
        balanced=True,
        smoothing=0.45,
        lowest_spread=0.5,
    ),
    "paper": _COIBA,
}

_IBA = Preset(beta=10.0, n_updates=9, n_noise_samples=10, lr=1.0, per_channel=True)
IBA_PRESETS = {"fast": replace(_IBA, n_noise_samples=1), "paper": _IBA}
