"""This module finds a report's winner, and judges whether its lead over the second is clear.

A *control* is a map that never asks the model, such as random noise. It cannot win, but a winner
that fails to beat one has shown little.
"""

from typing import Literal, NamedTuple

from ..methods.table import CONTROLS
from .tables import Cell, Column, Estimate, estimate

Outcome = Literal["alone", "too few images", "equal", "unclear", "clear"]


class Ranking(NamedTuple):
    """A ranking says which method is best by one score, and how far that can be trusted.

    Attributes:
        winner: The best method that is not a control.
        score: The winner's mean.
        outcome: What its lead shows. It is "alone" if no other method has a score.
        second: The next best method, if there is one.
        lead: By how much the winner is better than the second, on the images that both have.
        other_rivals: The methods after the second that the winner does not clearly beat.
        unbeaten_controls: The controls that the winner does not clearly beat.
    """

    winner: str
    score: Cell
    outcome: Outcome
    second: str | None
    lead: Cell | None
    other_rivals: list[str]
    unbeaten_controls: list[str]


def rank(column: Column) -> Ranking | None:
    """Return the ranking by a column, or None if only controls have scores."""
    scores = {method: estimate(values) for method, values in column.values.items()}
    methods = [method for method in scores if method not in CONTROLS and scores[method].n > 0]
    if not methods:
        return None
    methods.sort(key=lambda method: scores[method].mean, reverse=column.higher_is_better)

    # In an unfinished run, a method may owe its mean to easier images. So the best is the one that
    # leads on the images that it shares with the others.
    winner = methods[0]
    for challenger in methods[1:]:
        challenge = lead_of(column, challenger, winner)
        if challenge.has_enough_images and challenge.mean > 0:
            winner = challenger
    rivals = [method for method in methods if method != winner]
    second = rivals[0] if rivals else None
    lead = None if second is None else lead_of(column, winner, second)

    controls = [control for control in CONTROLS if control in scores]
    return Ranking(
        winner=winner,
        score=Cell(scores[winner]),
        outcome=_outcome(lead),
        second=second,
        lead=None if lead is None else Cell(lead),
        other_rivals=[rival for rival in rivals[1:] if fails_to_beat(column, winner, rival)],
        unbeaten_controls=[name for name in controls if fails_to_beat(column, winner, name)],
    )


def lead_of(column: Column, method: str, other: str) -> Estimate:
    """Return by how much a method is better than another, on the images that both have."""
    differences = column.values[method] - column.values[other]
    return estimate(differences if column.higher_is_better else -differences)


def fails_to_beat(column: Column, method: str, other: str) -> bool:
    """Tell whether a method has no clear lead over another, although they share some images."""
    lead = lead_of(column, method, other)
    return lead.n > 0 and _outcome(lead) != "clear"


def _outcome(lead: Estimate | None) -> Outcome:
    if lead is None:
        return "alone"
    if not lead.has_enough_images:
        return "too few images"
    if lead.mean == 0:
        return "equal"
    return "clear" if lead.excludes_zero and lead.mean > 0 else "unclear"
