"""The presets' constants, as literals."""

import pytest

from captum_coiba import IBA, CoIBA
from captum_coiba.statistics import LOWEST_STD
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.paper import PRIOR_RANGE, Cooling

CHAINS = {"n_chains": 8, "n_proposals": 1}
FLIPS = {"n_samples": 4000, "beta": 0.1, "burn_in": None, "proposal": "flip", **CHAINS}
NEAR = {"epsilon": 0.1, "distance": None}
ADAM = {"n_updates": 9, "n_noise_samples": 10, "lr": 1.0, "start": 5.0, "averaged_share": 0.0}
ADAM |= {"balanced": False, "lowest_spread": 0.0}
PAPER = {
    MHE: {**FLIPS, **NEAR, "grid_size": 8, "compact": True},
    MHEe: {**FLIPS, "grid_size": 8},
    MHEPro: {**FLIPS, **NEAR, "grid_size": 11, "compact": True, "n_stages": 4},
    CoIBA: {**ADAM, "beta": 1.0, "bound": "first", "per_channel": False},
    IBA: {**ADAM, "beta": 10.0, "per_channel": True},
}
# These may improve between releases, but never by accident.
ROUNDS = {"n_chains": None, "n_proposals": 1, "guidance": (0.5, 0.8), "carry": 0.4}
ROUNDS |= {"n_samples": 512, "grid_size": 8, "lengths": (0.56, 0.56)}
FAST = {
    MHE: {**ROUNDS, **NEAR, "fit": True, "scales": ((0.36, 1.0), (0.8, 0.5), (2.0, 0.2))},
    MHEe: {**ROUNDS, "scales": ((0.36, 1.0), (0.8, 0.5), (2.0, 0.2))},
    MHEPro: {**ROUNDS, **NEAR, "n_samples": 1024, "grid_size": 12, "fit": True, "n_stages": 3}
    | {"lengths": (1.0, 0.6), "scales": ((0.45, 1.0), (1.2, 0.4), (3.0, 0.15))},
    CoIBA: PAPER[CoIBA]
    | {"n_updates": 5, "n_noise_samples": 1, "start": 2.0, "averaged_share": 0.5}
    | {"balanced": True, "smoothing": 0.45, "lowest_spread": 0.5, "closing_power": 2.0},
    IBA: PAPER[IBA] | {"n_noise_samples": 1},
}


@pytest.mark.parametrize("kind", PAPER)
@pytest.mark.parametrize(("name", "literals"), [("paper", PAPER), ("fast", FAST)])
def test_a_presets_constants(kind, name, literals):
    preset = kind._PRESETS[name]
    found = {key.lower(): getattr(preset, key) for key in dir(preset)}
    assert {key: found[key] for key in literals[kind]} == literals[kind]


def test_the_constants_beside_the_paper_presets():
    assert PRIOR_RANGE == (0.1, 0.9)
    assert (Cooling.WINDOW, Cooling.FACTOR, Cooling.ACCEPTANCE) == (32, 0.7, 0.25)
    assert LOWEST_STD == 0.01
