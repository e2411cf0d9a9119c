"""This module writes an inspection's findings.csv, predictions.csv and inspection.json."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from captum_common.storage import replacing

from ..evaluation.results import Results
from ..reporting.exports import write_csv
from .findings import Outcome, confirmed, finding_of
from .records import outcome_as_json
from .selection import Seen
from .testing import Tested

Verdict = Literal["shortcut", "none confirmed", "untested"]

JSON_NAME = "inspection.json"
FORMAT = "captum-faithful inspection"
VERSION = 1
_PREDICTIONS_HEADER = ("file", "label", "prediction", "confidence")
_FINDINGS_NUMBERS = (
    "images_affected",
    "images_checked",
    "removal",
    "removal_error",
    "pasting",
    "pasting_error",
)


class Survey(NamedTuple):
    """A survey holds all that an inspection's files and page show.

    Attributes:
        results: The predictions and the maps.
        seen: The images that were predicted.
        map_of: For each image that has a map, by its place in the results, the method's label.
        tested: What the tests have found.
        fail_above: The largest share of images that a cue may turn, if the user has set one.
    """

    results: Results
    seen: Sequence[Seen]
    map_of: dict[int, str]
    tested: Tested
    fail_above: float | None

    @property
    def class_names(self) -> Sequence[str]:
        return self.results.settings["class_names"]

    @property
    def findings(self) -> list[Outcome]:
        return confirmed(self.tested.outcomes)

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return "shortcut"
        return "none confirmed" if self.tested.searched_classes else "untested"

    @property
    def untested(self) -> dict[str, str]:
        """Return the reason for each class that was not searched, by the class's name."""
        return {self.class_names[index]: why for index, why in sorted(self.tested.untested.items())}

    @property
    def above_the_limit(self) -> list[Outcome]:
        """Return the findings, suspects and retests that turn more than `fail_above`."""
        if self.fail_above is None:
            return []
        return [
            outcome
            for outcome in self.tested.outcomes
            if outcome.effect.is_confirmed or outcome.origin != "found"
            if outcome.effect.turned > self.fail_above
        ]

    def of_origin(self, origin: str) -> list[Outcome]:
        return [outcome for outcome in self.tested.outcomes if outcome.origin == origin]


def write_files(survey: Survey) -> None:
    """Write the three files beside the results."""
    folder = survey.results.path.parent
    header = ("class", "kind", "x0", "y0", "x1", "y1", *_FINDINGS_NUMBERS)
    write_csv(folder / "findings.csv", header, _finding_rows(survey))
    write_csv(folder / "predictions.csv", _PREDICTIONS_HEADER, _prediction_rows(survey))
    with replacing(folder / JSON_NAME, FORMAT.encode(), text=True) as file:
        json.dump(_content(survey), file, indent=1, allow_nan=False)


def _finding_rows(survey: Survey) -> Iterator[list[object]]:
    for finding in map(finding_of, survey.findings):
        numbers = [getattr(finding, name) for name in _FINDINGS_NUMBERS]
        cells = [None if math.isnan(number) else number for number in numbers]
        yield [finding.class_name, finding.kind, *(finding.box or [None] * 4), *cells]


def _prediction_rows(survey: Survey) -> Iterator[list[object]]:
    names = survey.class_names
    for image in sorted(survey.seen, key=lambda image: image.item.name):
        label = names[image.label] if image.label >= 0 else None
        confidence = float(survey.results.confidences[image.place])
        yield [image.item.name, label, names[image.predicted], confidence]


def _content(survey: Survey) -> dict[str, Any]:
    rejected = [each for each in survey.of_origin("found") if not each.effect.is_confirmed]
    return {
        "format": FORMAT,
        "version": VERSION,
        "model": survey.results.settings["model"],
        "verdict": survey.verdict,
        "untested": [{"class": name, "reason": why} for name, why in survey.untested.items()],
        "findings": list(map(_entry, survey.findings)),
        "suspects": list(map(_entry, survey.of_origin("suspect"))),
        "retests": list(map(_entry, survey.of_origin("retest"))),
        "rejected": list(map(_entry, rejected)),
        "evidence": list(_evidence_entries(survey)),
    }


def _entry(outcome: Outcome) -> dict[str, Any]:
    details = outcome_as_json(outcome)
    earlier = outcome.earlier_effect
    return {
        "class": outcome.class_name,
        "kind": outcome.kind,
        "shift": outcome.effect.shift,
        "turned": outcome.effect.turned,
        "earlier_turned": None if earlier is None else earlier.turned,
        "confirmed": outcome.effect.is_confirmed,
        "origin": outcome.origin,
        "text": str(outcome),
        "files": outcome.files,
        **{key: details[key] for key in ("box", "removal", "effect", "cue")},
    }


def _evidence_entries(survey: Survey) -> Iterator[dict[str, Any]]:
    for index, groups in survey.tested.evidence.items():
        for group in groups:
            yield {
                "class": survey.class_names[index],
                "shift": group.effect.shift,
                "turned": group.effect.turned,
                "removal": group.removal,
                "crops": [{"file": crop.file, "box": crop.box} for crop in group.crops],
            }
