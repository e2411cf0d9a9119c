"""This module holds the table of the metrics that an evaluation takes by name.

The table holds only each function's name, so `--help` can list the metrics without importing torch.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

# These are the titles of the report's tables.
_SCOREBOARD = "Scoreboard"
_CURVES = "Insertion and deletion"
_CONFIDENCE = "Confidence"
_LOCALISATION = "Localisation"
_LEVELS = "ROAD and sensitivity-n, averaged over their levels"
USER_METRICS_GROUP = "Other metrics"


class MetricRow(NamedTuple):
    """A row of the table says how to compute a metric, and how to report it.

    Attributes:
        function: The name of a function in `captum_metrics`, or a user's function itself.
        group: The title of the report's table that shows the metric.
        higher_is_better: Whether a better map has a higher score.
        needs: What the metric needs beside the map: the "model", the image's "boxes", further
            maps from the "method", or nothing.
    """

    function: str | Callable[..., Any]
    group: str
    higher_is_better: bool
    needs: Literal["model", "boxes", "method"] | None = "model"


# The report keeps this order. First come the metrics on which a meaningless map can hardly do well.
BUILT_IN = {
    "relevance_gain": MetricRow("relevance_gain_parts", _SCOREBOARD, higher_is_better=True),
    "seed_agreement": MetricRow(
        "seed_agreement", _SCOREBOARD, higher_is_better=True, needs="method"
    ),
    "class_contrast": MetricRow(
        "class_contrast", _SCOREBOARD, higher_is_better=True, needs="method"
    ),
    "deletion": MetricRow("deletion_curve", _CURVES, higher_is_better=False),
    "insertion": MetricRow("insertion_curve", _CURVES, higher_is_better=True),
    "average_drop": MetricRow("average_drop", _CONFIDENCE, higher_is_better=False),
    "average_increase": MetricRow("average_increase", _CONFIDENCE, higher_is_better=True),
    "dis": MetricRow("dis", _CONFIDENCE, higher_is_better=False),
    "area": MetricRow("area", _CONFIDENCE, higher_is_better=False, needs=None),
    "pnn": MetricRow("pnn_parts", "PNN", higher_is_better=True),
    "pointing_game": MetricRow(
        "pointing_game", _LOCALISATION, higher_is_better=True, needs="boxes"
    ),
    "energy_pointing_game": MetricRow(
        "energy_pointing_game", _LOCALISATION, higher_is_better=True, needs="boxes"
    ),
    "ehr": MetricRow("ehr", _LOCALISATION, higher_is_better=True, needs="boxes"),
    "road": MetricRow("road", _LEVELS, higher_is_better=False),
    "sensitivity_n": MetricRow("sensitivity_n", _LEVELS, higher_is_better=True),
}
METRICS = dict(BUILT_IN)  # `register_metric` adds to this copy.

# The report explains each built-in metric with its sentence.
MEANINGS = {
    "relevance_gain": (
        "How much better the confidence holds up when the map's least important pixels are hidden "
        "first than when its most important are. A random map gets 0."
    ),
    "seed_agreement": (
        "How alike the method's maps are under two random seeds, from 0 for noise to 1 if equal."
    ),
    "class_contrast": (
        "The share of the map that falls on the right image, in a mosaic of four classes. A map "
        "that ignores the class gets 0.25."
    ),
    "deletion": (
        "The mean confidence while the pixels are removed, the most important first. A good map "
        "makes it fall early."
    ),
    "insertion": (
        "The mean confidence while the pixels are restored, the most important first. A good map "
        "makes it rise early."
    ),
    "average_drop": "The share of the confidence lost when only what the map marks is kept.",
    "average_increase": "How often the confidence rises when only what the map marks is kept.",
    "dis": "How far the confidence moves, up or down, when only what the map marks is kept.",
    "area": "How much of the image the map marks. An empty map wins, so read it with dis.",
    "pnn": (
        "Whether the map's strong, middling and weak pixels each affect the confidence as they "
        "should. It is (P_dec + N_inc - N_mid + 3) / 5."
    ),
    "pointing_game": "How often the map's peak lies on the object's box.",
    "energy_pointing_game": "The share of the map that lies inside the object's box.",
    "ehr": "How much of the map's strongest part lies in the object's box, over many thresholds.",
    "road": (
        "How well the class survives when the most important pixels are filled in from their "
        "neighbours. With order=lerf, the least important are filled in."
    ),
    "sensitivity_n": (
        "How well the map's sum over a random set of pixels predicts the effect of removing them, "
        "as a correlation."
    ),
}

BOX_METRICS = tuple(name for name, row in BUILT_IN.items() if row.needs == "boxes")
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

    The results file records whether higher is better, so a later report works without this call.

    Args:
        name: Lower-case letters, digits and underscores.
        function: It is called as `function(model, inputs, attributions, target=target)`, with any
            options as further keywords: the metric "peak:k=3" passes `k=3`. `model` returns a
            plain tensor, (B, classes). `attributions` are (B, 1, H, W), and `target` is (B,). The
            function must return one number for each image, which may be NaN.
        higher_is_better: Whether the report should rank higher scores first.

    Examples:
        >>> def peak(model, inputs, attributions, target):
        ...     return attributions.flatten(1).amax(1)
        >>> register_metric("peak", peak, higher_is_better=True)
    """
    if not re.fullmatch("[a-z][a-z0-9_]*", name) or name in BUILT_IN:
        raise ValueError(f"{name!r} is built in, or no name. Choose another, such as 'my_metric'.")
    if not callable(function) or not isinstance(higher_is_better, bool):
        raise TypeError("register_metric takes a function, and higher_is_better=True or False.")
    METRICS[name] = MetricRow(function, USER_METRICS_GROUP, higher_is_better)
