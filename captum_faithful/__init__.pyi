from .datasets import Dataset, read_dataset
from .evaluation.results import Failure, Results, read_results
from .evaluation.run import evaluate
from .funnybirds import FunnyBirdsScores, evaluate_funnybirds
from .images import read_image, sample_photo
from .methods.table import method_names, register_method
from .models.loading import LoadedModel, load_model
from .reporting.report import write_report
from .tasks.answer import Answer
from .tasks.detections import Detections
from .tasks.region import Region
from .tasks.similarity import Similarity
from .tasks.zero_shot import ZeroShotClassifier

__all__ = [
    "Answer",
    "Dataset",
    "Detections",
    "Failure",
    "FunnyBirdsScores",
    "LoadedModel",
    "Region",
    "Results",
    "Similarity",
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
