from .datasets import Dataset, read_dataset
from .evaluation.metric_table import register_metric
from .evaluation.results import Failure, Results, read_results
from .evaluation.run import evaluate
from .funnybirds import FunnyBirdsScores, evaluate_funnybirds
from .images import read_image, sample_photo
from .inspection.findings import Finding
from .inspection.run import Inspection, inspect_model
from .methods.table import method_names, register_method
from .models.loaded import LoadedModel
from .models.loading import load_model
from .reporting.pictures import plot_maps
from .reporting.report import write_report
from .tasks.answer import Answer
from .tasks.detections import Detections
from .tasks.encoders import Similarity, ZeroShotClassifier
from .tasks.region import Region

__version__: str
__all__ = [
    "Answer",
    "Dataset",
    "Detections",
    "Failure",
    "Finding",
    "FunnyBirdsScores",
    "Inspection",
    "LoadedModel",
    "Region",
    "Results",
    "Similarity",
    "ZeroShotClassifier",
    "evaluate",
    "evaluate_funnybirds",
    "inspect_model",
    "load_model",
    "method_names",
    "plot_maps",
    "read_dataset",
    "read_image",
    "read_results",
    "register_method",
    "register_metric",
    "sample_photo",
    "write_report",
]
