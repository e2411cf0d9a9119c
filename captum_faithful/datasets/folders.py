"""Folders of images: plain, or with a folder per class."""

from collections.abc import Sequence
from pathlib import Path

from .samples import Annotation, Dataset, DatasetClass, Sample, name_below

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")


def has_class_folders(folder: Path, paths: Sequence[Path]) -> bool:
    depth = len(folder.parts) + _class_depth(folder, paths)
    return all(len(path.parts) > depth + 1 for path in paths)


def _class_depth(folder: Path, paths: Sequence[Path]) -> int:
    """1 if the folders at the top are splits, and the classes lie below them."""
    return int({path.parts[len(folder.parts)].lower() for path in paths} <= {*TRAINING, *HELD_OUT})


def read_plain(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    return Dataset("folder", root, [Sample(name_below(folder, path), path) for path in paths])


def read_class_folders(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    if not has_class_folders(folder, paths):
        raise ValueError(f"{folder} has images outside any class's folder. Move them into one.")
    names = [name_below(folder, path) for path in paths]
    depth = _class_depth(folder, paths)
    labels = [name.split("/")[depth] for name in names]
    samples = [Sample(n, p, Annotation((c,))) for n, p, c in zip(names, paths, labels, strict=True)]
    # As torchvision's ImageFolder numbers them, which is how most models on such data were trained.
    classes = {label: DatasetClass(i, label) for i, label in enumerate(sorted(set(labels)))}
    return Dataset("class-folders", root, samples, classes)
