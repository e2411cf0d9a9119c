"""What the tables do not show, in sentences: a control unbeaten, or too few images."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from ..evaluation.results import Results
from ..methods.table import CONTROLS
from .columns import Column
from .tables import estimate

_NO_CONTEST = ("area", "seed_agreement")  # an empty map and a fixed one win these by right
_POWER = 0.8
_HOPELESS = 100_000  # images


def unbeaten_controls(columns: Sequence[Column]) -> list[str]:
    """To beat one, the 95% interval of the lead, image by image, must lie above zero."""
    lost: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for column in columns:
        methods = [method for method in column.values if method not in CONTROLS]
        controls = [name for name in CONTROLS if name in column.values]
        for method in methods if not column.title.startswith(_NO_CONTEST) else ():
            for control in controls:
                difference = column.values[method] - column.values[control]
                lead = estimate(difference if column.higher_is_better else -difference)
                if lead.n and not lead.mean > lead.margin:
                    lost[method][control].append(column.title)
    return [f"{method} does not clearly beat {_grouped(found)}." for method, found in lost.items()]


def _grouped(titles_by_control: Mapping[str, Sequence[str]]) -> str:
    """Controls that are unbeaten in the same scores are named together."""
    controls = defaultdict(list)
    for control, titles in titles_by_control.items():
        controls[", ".join(titles)].append(control)
    groups = (f"{' or '.join(names)} ({titles})" for titles, names in controls.items())
    return f"the control {', nor '.join(groups)}"


def images_wanted(column: Column, reference: str) -> list[str]:
    """For each method that cannot yet be told from the reference."""
    sentences = []
    for method, values in column.values.items():
        differences = values - column.values[reference]
        lead = estimate(differences)
        if method in (reference, *CONTROLS) or not abs(lead.mean) <= lead.margin:
            continue
        pair = f"{method} and {reference} cannot be told apart by {column.title}"
        needed = images_to_tell(lead.mean, float(np.nanstd(differences, ddof=1)))
        sentences.append(
            f"{pair}, and more images are unlikely to help."
            if needed > _HOPELESS
            else f"{pair}. If the difference of {lead.mean:+.3f} is real, about "
            f"{max(math.ceil(needed) - lead.n, 1)} more images would show it four times in five."
        )
    return sentences


def images_to_tell(lead: float, spread: float) -> float:
    """The sample at which a paired test at 5% has a power of 80%; the 2 allows for Student's t."""
    z = stats.norm.ppf(0.975) + stats.norm.ppf(_POWER)
    return (z * spread / lead) ** 2 + 2 if lead else math.inf


def accuracy_sentence(results: Results) -> str:
    """Return how often the model is right, or nothing if there are no labels."""
    labelled = results.labels >= 0
    if not labelled.any():
        return ""
    share = f"{(results.predictions == results.labels)[labelled].mean():.1%}"
    if "independent" in results.settings["scores"] and len(results.settings["class_names"]) > 2:
        return f"The top class is among the labels in {share} of {labelled.sum()} labelled images."
    return f"The model's accuracy is {share}, on {labelled.sum()} labelled images."
