"""The papers' experiments must score what the claims read."""

import pytest

from benchmarks.papers import FULL, SMALL, mhe_experiments


@pytest.mark.parametrize("scale", [SMALL, FULL], ids=["small", "full"])
def test_the_experiments_of_mhe_score_what_its_claims_read(scale):
    for experiment in mhe_experiments(scale).values():
        assert {"pnn", "dis", "average_drop", "energy_pointing_game"} <= set(experiment.metrics)
        # It would add the controls, which would then count in the means over all methods.
        assert "relevance_gain" not in experiment.metrics
