"""The classes of the warnings that any of the packages may issue."""

from captum_common.warnings import (
    CalibrationWarning,
    FaithfulWarning,
    IgnoredArgumentWarning,
    NoisyMapWarning,
    NoSignalWarning,
    RunWarning,
    TrainingModeWarning,
    UndefinedScoreWarning,
    UnfittedWarning,
)

__all__ = [
    "CalibrationWarning",
    "FaithfulWarning",
    "IgnoredArgumentWarning",
    "NoSignalWarning",
    "NoisyMapWarning",
    "RunWarning",
    "TrainingModeWarning",
    "UndefinedScoreWarning",
    "UnfittedWarning",
]
