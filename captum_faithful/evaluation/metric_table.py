"""The table of the metrics that an evaluation takes by name. Reading it imports none of them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class MetricRow(NamedTuple):
    # A user's, or a name in captum_metrics. That gives a score, a curve, parts, or one per level.
    function: str | Callable[..., Any]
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
BUILT_IN, OWN_GROUP = dict(METRICS), "Other metrics"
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


def register_metric(name: str, function: Callable[..., Any], *, higher_is_better: bool) -> None:
    """Add a metric to those that `evaluate` takes by name, for this process.

    The results file keeps its direction, so a report needs no registering.

    Args:
        name: Lower-case letters, digits and underscores.
        function: Called as `function(model, inputs, attributions, target=target)`, with any options
            that follow the name. `model` returns a plain tensor of scores, `attributions` are
            (B, 1, H, W), and `target` is (B,). It returns a number for each image, or NaN.
        higher_is_better: For the report.

    Examples:
        >>> def peak(model, inputs, attributions, target):
        ...     return attributions.flatten(1).amax(1)
        >>> register_metric("peak", peak, higher_is_better=True)
    """
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in BUILT_IN:
        raise ValueError(f"{name!r} is built in, or no name. Choose another, such as 'my_metric'.")
    if not callable(function) or not isinstance(higher_is_better, bool):
        raise TypeError("register_metric takes a function, and higher_is_better=True or False.")
    METRICS[name] = MetricRow(function, OWN_GROUP, higher_is_better)
