"""This package reads image data sets from disk, and recognises them by their layout."""

from .layouts import read_dataset
from .samples import Annotation, Box, Dataset, Sample

__all__ = ["Annotation", "Box", "Dataset", "Sample", "read_dataset"]
