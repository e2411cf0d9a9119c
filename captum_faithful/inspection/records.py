"""This module turns the records of an inspection into JSON, and back."""

from collections.abc import Mapping
from typing import Any

from .cues import cue_from
from .evidence import Group, ShownCrop
from .findings import Example, Outcome
from .trials import Effect


def outcome_as_json(outcome: Outcome) -> dict[str, Any]:
    """Return what a job has found out about a cue. The search for its files comes later."""
    return {
        "class": outcome.class_name,
        "kind": outcome.kind,
        "cue": outcome.cue.description(),
        "effect": outcome.effect._asdict(),
        "box": outcome.box,
        "removal": outcome.removal,
        "examples": outcome.examples,
    }


def outcome_from(entry: Mapping[str, Any]) -> Outcome:
    """Undo `outcome_as_json`. An entry of inspection.json, which has no examples, will do too."""
    return Outcome(
        entry["class"],
        entry["kind"],
        "found",
        cue_from(entry["cue"]),
        Effect(**entry["effect"]),
        box=entry["box"] and tuple(entry["box"]),
        removal=entry["removal"] and tuple(entry["removal"]),
        examples=[Example(*example) for example in entry.get("examples", ())],
    )


def group_as_json(group: Group) -> dict[str, Any]:
    return {"effect": group.effect._asdict(), "removal": group.removal, "crops": group.crops}


def group_from(entry: Mapping[str, Any]) -> Group:
    crops = [ShownCrop(file, tuple(box), url) for file, box, url in entry["crops"]]
    return Group(Effect(**entry["effect"]), entry["removal"], crops)
