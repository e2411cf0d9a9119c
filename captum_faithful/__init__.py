"""Models, methods and data sets by name, and their evaluation: what the command line is made of."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .datasets import Dataset, read_dataset
    from .evaluation.results import Failure, Results, read_results
    from .evaluation.run import evaluate
    from .funnybirds import FunnyBirdsScores, evaluate_funnybirds
    from .images import read_image, sample_photo
    from .methods import method_names, register_method
    from .models import LoadedModel, load_model
    from .reporting.report import write_report
    from .zero_shot import ZeroShotClassifier

__all__ = [
    "Dataset",
    "Failure",
    "FunnyBirdsScores",
    "LoadedModel",
    "Results",
    "ZeroShotClassifier",
    "evaluate",
    "evaluate_funnybirds",
    "load_model",
    "method_names",
    "read_dataset",
    "read_image",
    "read_results",
    "register_method",
    "sample_photo",
    "write_report",
]

# Imported on first use, so that `captum-faithful --help` does not wait for torch.
_HOMES = {
    "Dataset": "datasets",
    "Failure": "evaluation.results",
    "FunnyBirdsScores": "funnybirds",
    "LoadedModel": "models",
    "Results": "evaluation.results",
    "ZeroShotClassifier": "zero_shot",
    "evaluate": "evaluation.run",
    "evaluate_funnybirds": "funnybirds",
    "load_model": "models",
    "method_names": "methods",
    "read_dataset": "datasets",
    "read_image": "images",
    "read_results": "evaluation.results",
    "register_method": "methods",
    "sample_photo": "images",
    "write_report": "reporting.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
