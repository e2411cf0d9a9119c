"""Metrics for attribution maps, in the style of `captum.metrics`."""

from captum.metrics import infidelity, sensitivity_max

from ._confidence import area, average_drop, average_increase, dis
from ._curves import Curve, deletion, deletion_curve, insertion, insertion_curve
from ._groups import ConfidenceGroups, group_by_confidence
from ._localisation import ehr, energy_pointing_game, pointing_game
from ._pnn import PNNParts, pnn, pnn_parts, pnn_sweep
from ._road import road
from ._sanity import sanity_check, sanity_check_layers
from ._sensitivity_n import sensitivity_n, sensitivity_n_levels
from ._ssim import ssim

__all__ = [
    "ConfidenceGroups",
    "Curve",
    "PNNParts",
    "area",
    "average_drop",
    "average_increase",
    "deletion",
    "deletion_curve",
    "dis",
    "ehr",
    "energy_pointing_game",
    "group_by_confidence",
    "infidelity",
    "insertion",
    "insertion_curve",
    "pnn",
    "pnn_parts",
    "pnn_sweep",
    "pointing_game",
    "road",
    "sanity_check",
    "sanity_check_layers",
    "sensitivity_max",
    "sensitivity_n",
    "sensitivity_n_levels",
    "ssim",
]
