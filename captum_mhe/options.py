"""This module checks the options of a call of the MHE family, and applies them to its preset."""

from collections.abc import Mapping
from typing import get_args

from captum_common.checks import check_choice, check_flag, check_integer, check_positive
from captum_common.score.readings import DISTANCES

from .presets import MHECall, Preset, ProposalName


def preset_for(call: MHECall, presets: Mapping[str, Preset]) -> Preset:
    """Return the preset that a call names, with its options. This needs no model."""
    preset = presets[check_choice("preset", call.preset, presets)]
    _refuse_unused_options(call, presets)
    _check_ranges(call)
    return preset.with_options(call)


def _refuse_unused_options(call: MHECall, presets: Mapping[str, Preset]) -> None:
    """Refuse an option that would have no effect, and name the preset in which it has one."""
    options = {
        "epsilon": call.epsilon,
        "distance": call.distance,
        "n_stages": call.n_stages,
        "beta": call.beta,
        "burn_in": call.burn_in,
        "proposal": call.proposal,
        "compact": call.compact,
        "fit": call.fit,
        # No preset needs gradients, so any of them can be told to do without.
        "gradients": call.gradients or None,
    }
    for option, value in options.items():
        if value is None or option in presets[call.preset].options:
            continue
        suitable = [name for name, preset in presets.items() if option in preset.options]
        remedy = f"Pass preset={suitable[0]!r}, or leave it out." if suitable else "Leave it out."
        raise ValueError(f"This method's preset={call.preset!r} does not use {option}. {remedy}")
    if call.proposal == "random" and call.beta is not None:
        raise ValueError("proposal='random' does not use beta. Leave it out.")


def _check_ranges(call: MHECall) -> None:
    """Refuse an option of the wrong type or size. `grid_size` is checked against the inputs."""
    counts = {
        "n_samples": call.n_samples,
        "n_chains": call.n_chains,
        "n_proposals": call.n_proposals,
        "n_stages": call.n_stages,
    }
    for name, count in counts.items():
        if count is not None:
            check_integer(name, count)
    if call.epsilon is not None:
        check_positive("epsilon", call.epsilon)
    if call.distance is not None:
        check_choice("distance", call.distance, DISTANCES)
    if call.beta is not None:
        check_positive("beta", call.beta, maximum=1)
    if call.burn_in is not None:
        check_integer("burn_in", call.burn_in, minimum=0)
    if call.proposal is not None:
        check_choice("proposal", call.proposal, get_args(ProposalName))
    if call.compact is not None:
        check_flag("compact", call.compact)
    if call.fit is not None:
        check_flag("fit", call.fit)
    if call.gradients is not None:
        check_flag("gradients", call.gradients)
    if call.signed is not None:
        check_flag("signed", call.signed)
