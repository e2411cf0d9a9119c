"""Folders of images: plain, or with a folder per class."""

from collections.abc import Sequence
from pathlib import Path

from .samples import Annotation, Dataset, DatasetClass, Sample, name_below


def has_class_folders(folder: Path, paths: Sequence[Path]) -> bool:
    return all(path.parent != folder for path in paths)


def read_plain(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    return Dataset("folder", root, [Sample(name_below(folder, path), path) for path in paths])


def read_class_folders(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    if not has_class_folders(folder, paths):
        raise ValueError(f"{folder} has images outside any class's folder. Move them into one.")
    names = [name_below(folder, path) for path in paths]
    labels = [name.partition("/")[0] for name in names]
    samples = [Sample(n, p, Annotation((c,))) for n, p, c in zip(names, paths, labels, strict=True)]
    # As torchvision's ImageFolder numbers them, which is how most models on such data were trained.
    classes = {label: DatasetClass(i, label) for i, label in enumerate(sorted(set(labels)))}
    return Dataset("class-folders", root, samples, classes)
