"""The papers' experiments are valid commands, and a claim's verdict follows from its intervals."""

from argparse import Namespace

import numpy as np
import pytest

from benchmarks.claims import Claim
from benchmarks.papers import COIBA, FULL, IBA, SMALL, coiba_experiments, commands, mhe_experiments
from captum_faithful.cli.parser import parse

# The mean of these is 0, and its 95% interval is 0.0377 wide on either side.
SPREAD = np.tile([-0.05, 0.05], 5)


def parsed_commands(scale, folder):
    arguments = Namespace(scale=scale, cache=folder, data=folder, model=None)
    experiments = mhe_experiments(scale) | coiba_experiments(scale)
    return {
        name: [(words[0], parse(words)) for words in commands(name, experiment, arguments, [])]
        for name, experiment in experiments.items()
    }


@pytest.mark.parametrize("scale", [SMALL, FULL], ids=["small", "full"])
def test_each_bottleneck_is_evaluated_with_the_statistics_that_were_just_measured(scale, tmp_path):
    steps = parsed_commands(scale, tmp_path)["coiba-imagenet"]
    names = [name for name, _ in steps]
    assert names == ["evaluate", "calibrate", "evaluate", "calibrate", "evaluate", "report"]
    rivals, coiba_calibration, coiba, iba_calibration, iba, _ = (parsed for _, parsed in steps)
    assert rivals.statistics is None
    assert [variant.label for variant in coiba.variants + iba.variants] == [COIBA, IBA]
    assert coiba.statistics == coiba_calibration.out
    assert iba.statistics == iba_calibration.out
    assert coiba.statistics != iba.statistics


@pytest.mark.parametrize(
    ("means", "verdict"),
    [
        ([0.04], "holds"),
        ([0.035], "undecided"),
        ([-0.035], "undecided"),
        ([-0.04], "does not hold"),
        ([0.5, 0.04], "holds"),
        ([0.5, 0.035], "undecided"),
        ([0.5, 0.0, -0.04], "does not hold"),
    ],
)
def test_a_lead_must_be_clear_against_every_rival(means, verdict):
    claim = Claim("It leads", {str(mean): mean + SPREAD for mean in means})
    assert claim.verdict() == verdict


@pytest.mark.parametrize(
    ("mean", "verdict"),
    [(0.01, "holds"), (-0.01, "holds"), (0.02, "undecided"), (-0.09, "does not hold")],
)
def test_likeness_needs_the_whole_interval_to_be_small(mean, verdict):
    claim = Claim("They are alike", {"rival": mean + SPREAD}, claims_likeness=True)
    assert claim.verdict() == verdict


def test_four_images_decide_nothing():
    differences = np.array([0.5, 0.51, 0.5, 0.51, np.nan, np.nan])
    assert Claim("It leads", {"rival": differences}).verdict() == "undecided"
