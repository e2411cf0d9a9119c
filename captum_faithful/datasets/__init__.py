"""Data sets as they lie on disk, recognised by their layout."""

from .layouts import read_dataset
from .samples import Annotation, Box, Dataset, Sample

__all__ = ["Annotation", "Box", "Dataset", "Sample", "read_dataset"]
