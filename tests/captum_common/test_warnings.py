"""Our warnings can be filtered by their class, and say which examples they concern."""

import pickle
import warnings

import pytest
import torch
from toys import Planted, TinyViT, images

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful import warnings as ours
from captum_mhe import MHE, fit_confidence

ONES = torch.ones(1, 3, 32, 32)


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        (ours.NoSignalWarning, lambda: MHE(Planted()).attribute(0 * ONES, n_samples=32)),
        (ours.UnfittedWarning, lambda: fit_confidence(Planted(), ONES, torch.eye(32)[None])),
        (
            ours.CalibrationWarning,
            lambda: CoIBA(TinyViT()).calibrate(0 * images()).attribute(images()),
        ),
        (ours.IgnoredArgumentWarning, lambda: MHE(Planted(), multiply_by_inputs=True)),
        (ours.TrainingModeWarning, lambda: metrics.pnn(TinyViT().train(), images(), images())),
        (ours.UndefinedScoreWarning, lambda: metrics.area(ONES)),
    ],
)
def test_a_class_filters_its_own_warnings_and_no_others(kind, work):
    with pytest.raises(kind):  # since every warning is an error here
        work()
    warnings.simplefilter("ignore", kind)
    work()


def test_a_warning_knows_its_examples_and_points_at_the_caller():
    maps = torch.cat([images(1), torch.ones(7, 3, 16, 16)])
    with pytest.warns(ours.UndefinedScoreWarning) as caught:
        metrics.area(maps)
    (record,) = caught
    warning = pickle.loads(pickle.dumps(record.message))
    assert warning.concerns == (False, *[True] * 7)
    assert str(warning) == f"{warning.text} (Examples: 1, 2, 3, 4, 5 and 2 more.)"
    assert record.filename == __file__
