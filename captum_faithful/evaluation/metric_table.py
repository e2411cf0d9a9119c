"""The table of the metrics that an evaluation takes by name. Reading it imports none of them."""

from typing import NamedTuple


class MetricRow(NamedTuple):
    function: str  # in captum_metrics; it gives a score, a curve, parts, or a score per level
    group: str  # the report's table that it goes in
    higher_is_better: bool
    needs: str | None = "model"  # "model", "boxes", "method", or nothing but the map


_CURVES, _LEVELS = "Insertion and deletion", "ROAD and sensitivity-n, averaged over their levels"
_SCOREBOARD = "Scoreboard"
# The scores that are hard to win without explaining come first, and then the papers' tables.
METRICS = {
    "relevance_gain": MetricRow("relevance_gain_parts", _SCOREBOARD, True),
    "seed_agreement": MetricRow("seed_agreement", _SCOREBOARD, True, needs="method"),
    "class_contrast": MetricRow("class_contrast", _SCOREBOARD, True, needs="method"),
    "deletion": MetricRow("deletion_curve", _CURVES, False),
    "insertion": MetricRow("insertion_curve", _CURVES, True),
    "average_drop": MetricRow("average_drop", "Confidence", False),
    "average_increase": MetricRow("average_increase", "Confidence", True),
    "dis": MetricRow("dis", "Confidence", False),
    "area": MetricRow("area", "Confidence", False, needs=None),
    "pnn": MetricRow("pnn_parts", "PNN", True),
    "pointing_game": MetricRow("pointing_game", "Localisation", True, needs="boxes"),
    "energy_pointing_game": MetricRow("energy_pointing_game", "Localisation", True, needs="boxes"),
    "ehr": MetricRow("ehr", "Localisation", True, needs="boxes"),
    "road": MetricRow("road", _LEVELS, False),
    "sensitivity_n": MetricRow("sensitivity_n", _LEVELS, True),
}
LOCALISATION = tuple(name for name, row in METRICS.items() if row.needs == "boxes")
DEFAULT_METRICS = (
    "relevance_gain",
    "dis",
    "area",
    "average_drop",
    "average_increase",
    "pnn",
    "deletion",
    "insertion",
)
