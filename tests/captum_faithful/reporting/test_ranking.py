"""Which method a report calls its winner, and when it calls the lead clear."""

import numpy as np
import pytest

from captum_faithful.reporting.ranking import rank
from captum_faithful.reporting.tables import Column

BASE = np.arange(10.0)
WOBBLE = np.resize([1, -0.9], 10)


def ranked(higher_is_better=True, **values):
    return rank(Column("score", "", higher_is_better, values))


@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        (BASE - 0.1, "clear"),
        (BASE - WOBBLE, "unclear"),
        (BASE, "equal"),
        (np.where(BASE < 4, BASE - 1, np.nan), "too few images"),
        (np.full(10, np.nan), "alone"),
    ],
)
def test_the_lead_is_judged_image_by_image(second, outcome):
    ranking = ranked(first=BASE, second=second)
    assert (ranking.winner, ranking.outcome) == ("first", outcome)


def test_lower_may_be_better():
    ranking = ranked(higher_is_better=False, high=BASE + 2, middle=BASE + 1, low=BASE)
    assert (ranking.winner, ranking.second, ranking.lead.mean) == ("low", "middle", "1.000")


def test_a_control_never_wins_but_is_named():
    ranking = ranked(centre=BASE + 1, mine=BASE, random=BASE - 1)
    assert (ranking.winner, ranking.outcome) == ("mine", "alone")
    assert ranking.unbeaten_controls == ["centre"]
    assert ranked(random=BASE) is None


def test_easier_images_do_not_make_a_winner():
    ranking = ranked(unfinished=np.where(BASE >= 5, BASE - 1, np.nan), finished=BASE)
    assert (ranking.winner, ranking.outcome) == ("finished", "clear")


def test_a_noisy_third_is_named_beside_a_beaten_second():
    ranking = ranked(first=BASE, second=BASE - 0.01, third=BASE - WOBBLE)
    assert (ranking.outcome, ranking.other_rivals) == ("clear", ["third"])
