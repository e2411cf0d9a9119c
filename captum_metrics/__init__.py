"""These metrics score any method's attribution maps, in the style of `captum.metrics`.

Each returns one score per example, or one per example and level, and says which direction is
better. `dis` describes the arguments that most of them share. Captum's own `infidelity` and
`sensitivity_max` are here too, so that one import serves a whole evaluation.
"""

from captum.metrics import infidelity, sensitivity_max

from captum_common.version import __version__ as __version__

from ._comparison import ConfidenceGroups, centre, edges, everything, group_by_confidence
from ._confidence import (
    PNNParts,
    area,
    average_drop,
    average_increase,
    dis,
    pnn,
    pnn_parts,
    pnn_sweep,
)
from ._curves import Curve, deletion, deletion_curve, insertion, insertion_curve
from ._explainers import class_contrast, seed_agreement
from ._localisation import ehr, energy_pointing_game, pointing_game
from ._removal import relevance_gain, relevance_gain_parts, sensitivity_n, sensitivity_n_levels
from ._road import road
from ._sanity import sanity_check, sanity_check_layers, ssim

__all__ = [
    "ConfidenceGroups",
    "Curve",
    "PNNParts",
    "area",
    "average_drop",
    "average_increase",
    "centre",
    "class_contrast",
    "deletion",
    "deletion_curve",
    "dis",
    "edges",
    "ehr",
    "energy_pointing_game",
    "everything",
    "group_by_confidence",
    "infidelity",
    "insertion",
    "insertion_curve",
    "pnn",
    "pnn_parts",
    "pnn_sweep",
    "pointing_game",
    "relevance_gain",
    "relevance_gain_parts",
    "road",
    "sanity_check",
    "sanity_check_layers",
    "seed_agreement",
    "sensitivity_max",
    "sensitivity_n",
    "sensitivity_n_levels",
    "ssim",
]
